"""What a request used, cost and may cost."""
