"""To and from the OpenAI-style formats."""
