"""The client's side: its connection, its request's body, and the response."""
