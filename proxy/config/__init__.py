"""A file becomes a checked `Config`."""
