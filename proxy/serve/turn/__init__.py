"""What each kind of API request goes through. Start with `story.py`."""
