"""Who may use a provider's rate limit next. Nothing here does I/O or reads a clock."""
