"""Seamline, a streaming proxy for Anthropic's Messages API. Every module is internal; see docs/architecture.md."""

__version__ = "0.3.0"
