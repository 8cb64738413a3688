"""What each request cost, kept in SQLite or PostgreSQL."""
