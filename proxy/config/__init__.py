"""The config file: its shape, reading it, and editing it."""
