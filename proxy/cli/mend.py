"""`seamline mend`."""
