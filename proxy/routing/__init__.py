"""Who is calling, where the request may go, and what is remembered between requests."""
