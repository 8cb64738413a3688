"""The management API and the console."""
