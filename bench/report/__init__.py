"""Results for a reader: a summary in sentences, tables for the terminal, and one HTML page with plots."""
