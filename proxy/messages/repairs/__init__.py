"""The mends for damaged transcripts. `rules.py` lists them in order."""
