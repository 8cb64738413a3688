"""Soft state: what is remembered between requests, in memory and mirrored to Redis. Losing it costs one retry."""
