"""The command, and the flags that its subcommands share."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from proxy import __version__
from proxy.config.load import Source
from proxy.config.problems import ConfigError

app = typer.Typer(
    help="A proxy for Anthropic's Messages API that keeps agents' sessions alive, and says what they cost.",
    epilog="To see it work offline, run: seamline demo",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich's help would show each switch as taking a value
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[
    Path | None, typer.Option("--config", "-c", envvar="SEAMLINE_CONFIG", metavar="FILE", help="The TOML config file.")
]
Upstream = Annotated[
    str | None, typer.Option(envvar="SEAMLINE_UPSTREAM", metavar="URL", help="Replace the default provider's URL.")
]
FirstParty = Annotated[
    bool, typer.Option("--first-party", envvar="SEAMLINE_FIRST_PARTY", help="Treat --upstream as Anthropic itself.")
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"seamline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def source_of(config: Path | None, upstream: str | None, first_party: bool, **flags: object) -> Source:
    if first_party and upstream is None:
        raise ConfigError("--first-party: describes --upstream, so give that too.")
    return Source(config, dict(os.environ), flags, upstream, first_party)


def source_without_secrets(config: Path | None, ledger: str | None = None) -> Source:
    """A source for commands that manage keys or read the ledger, whose user may not hold the file's secrets."""
    return Source(config, dict(os.environ), {"ledger": ledger}, needs_secrets=False)


@contextlib.contextmanager
def temporary_ledger() -> Iterator[str]:
    """A ledger's path for invented spend, which is deleted afterwards."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="seamline-simulated-", ignore_cleanup_errors=True)
    except OSError as error:
        raise ConfigError(f"Cannot make a temporary directory: {error.strerror}. Set TMPDIR.") from None
    with folder:
        yield os.path.join(folder.name, "ledger.db")
