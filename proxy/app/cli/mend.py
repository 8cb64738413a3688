"""`seamline mend`: makes a Claude Code session work without Seamline."""

import itertools
import os
import stat
from pathlib import Path
from typing import Annotated

import typer

from proxy.app.cli.app import app
from proxy.app.edits.store import replace_file
from proxy.messages.errors import ApiError
from proxy.messages.repairs.session_file import mend_session


@app.command("mend")
def mend_command(
    sessions: Annotated[list[Path], typer.Argument(metavar="SESSION.jsonl", hidden=True)],
) -> None:
    """Make a Claude Code session work without Seamline.

    Session files are in ~/.claude/projects. Close the session first. A backup is kept.
    """
    has_failed = False
    for path in sessions:
        try:
            typer.echo(f"{path}: {_mend(path)}")
        except (OSError, ApiError) as error:
            has_failed = True
            cause = f"{error.strerror}." if isinstance(error, OSError) else error
            typer.echo(f"seamline: {path}: {cause} It was not changed.", err=True)
    raise typer.Exit(2 if has_failed else 0)


def _mend(path: Path) -> str:
    before = path.stat()
    if not stat.S_ISREG(before.st_mode):
        raise ApiError(400, "It is not a file.")
    source = path.read_bytes()
    mended, removed = mend_session(source)
    if not removed:
        return "Nothing in it needs Seamline."
    path = path.resolve()  # so that a link to it stays a link
    backup = _reserve_backup(path)
    try:
        replace_file(backup, source, stat.S_IMODE(before.st_mode))
        if path.stat().st_size != len(source):
            raise ApiError(400, "Claude Code is still writing to it. Close the session, and try again.")
        replace_file(path, mended, stat.S_IMODE(before.st_mode))
    except (OSError, ApiError):
        backup.unlink()
        raise
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # `claude -c` resumes the newest
    counts = ", ".join(f"{count} of {kind}" for kind, count in removed.items())
    return f"Took out {removed.total()} block{'s' * (removed.total() > 1)}: {counts}. The original is {backup}."


def _reserve_backup(path: Path) -> Path:
    """A new name, which Claude Code will not take for a session."""
    for number in itertools.count(1):
        backup = path.with_name(f"{path.name}.bak{number if number > 1 else ''}")
        try:
            backup.touch(0o600, exist_ok=False)
        except FileExistsError:
            continue
        break
    return backup
