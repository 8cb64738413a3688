"""One upstream request: sending it, and making its bytes the client's."""
