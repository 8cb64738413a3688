"""Where a request goes, and which bytes go there."""
