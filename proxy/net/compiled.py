"""Finds the compiled form of `pump.py`, which an install lacks if it had no C compiler."""

import contextlib
import importlib
import os
from types import ModuleType

pump: ModuleType | None = None
if not os.environ.get("SEAMLINE_NO_EXTENSIONS"):
    with contextlib.suppress(ImportError):
        pump = importlib.import_module("proxy.net._pump")

RELAY = "python" if pump is None else "compiled"
"""Which code relays a stream's deltas."""
