"""What the client gets back: upstream legs checked and joined into one message."""
