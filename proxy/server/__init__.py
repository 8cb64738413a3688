"""The I/O shell around the protocol logic."""
