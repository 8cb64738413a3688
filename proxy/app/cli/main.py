"""Runs a command. Only its own module is imported, so that `serve` loads no more than it uses."""

import importlib
import io
import sys

from proxy.app.cli.app import app
from proxy.config.problems import ConfigError
from proxy.messages.errors import ApiError

_MODULES = {
    "serve": "serve",
    "simulate": "serve",
    "demo": "demo",
    "check": "check",
    "key": "keys",
    "keys": "keys",
    "usage": "usage",
    "savings": "savings",
    "session": "session",
    "explain": "explain",
    "mend": "mend",
}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may have letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    chosen = _MODULES.get("".join(sys.argv[1:2]))
    for module in [chosen] if chosen else _MODULES.values():
        importlib.import_module(f"proxy.app.cli.{module}")
    try:
        app(prog_name="seamline")
    except (ConfigError, ApiError) as error:
        print(f"seamline: {error}", file=sys.stderr)
        sys.exit(2)
