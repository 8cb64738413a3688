"""`seamline key`."""

import hashlib
import secrets
from typing import Annotated

import tomlkit
import typer

from proxy.cli.app import app
from proxy.config.problems import ConfigError


@app.command()
def key(name: Annotated[str, typer.Argument(help="Who the key is for. It appears in the request log.")]) -> None:
    """Make a client key, and print it once with its config stanza."""
    if not name.strip() or not name.isprintable():
        raise ConfigError("NAME: give the key a printable name, such as ci.")
    secret = f"sk-seamline-{secrets.token_urlsafe(32)}"
    stanza = tomlkit.dumps({"keys": {name: {"key_sha256": hashlib.sha256(secret.encode()).hexdigest()}}})
    print(f"The key, which is shown only now:\n\n{secret}\n\nAdd this to the config:\n\n{stanza}", end="")
    print('# models = ["claude-sonnet-*"]')
