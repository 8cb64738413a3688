"""Why a turn missed the prompt cache: what is kept of each request, and how two of them are compared.

Usage alone decides whether a turn missed. Digests then say why, and hold no text.
"""
