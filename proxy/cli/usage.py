"""`seamline usage` and `seamline session`."""
