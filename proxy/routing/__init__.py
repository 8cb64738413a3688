"""A model name becomes an ordered list of targets."""
