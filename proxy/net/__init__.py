"""Sockets, TLS and HTTP framing, towards clients and providers."""
