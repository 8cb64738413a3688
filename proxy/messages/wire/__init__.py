"""Byte-level JSON and SSE, with no knowledge of transcripts."""
