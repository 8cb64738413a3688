"""The Messages API as values, with no I/O and no config."""
