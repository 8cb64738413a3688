"""`seamline mend`: makes a Claude Code session work without Seamline."""

import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from proxy.app.cli.app import app
from proxy.app.edits.store import FileChangedError, replace_file
from proxy.messages.errors import ApiError
from proxy.messages.repairs.session_file import NotASessionError, mend_session

_MOST_LINES_NAMED = 10


@app.command("mend")
def mend_command(
    sessions: Annotated[list[Path], typer.Argument(metavar="SESSION.jsonl", hidden=True)],
) -> None:
    """Make a Claude Code session work without Seamline.

    Session files are in ~/.claude/projects. A session's subagents are mended with it, and a folder stands for every
    session below it. Close the session first. A backup is kept.
    """
    has_failed, seen = False, set()
    for named in sessions:
        for path in _files_of(named):
            if os.path.realpath(path) in seen:
                continue
            seen.add(os.path.realpath(path))
            try:
                typer.echo(f"{path}: {_mend(path)}")
            except (OSError, ApiError) as error:
                # A project's folder also holds files with no message, such as a session that was never used.
                has_failed |= path == named or not isinstance(error, NotASessionError)
                cause = f"{error.strerror}." if isinstance(error, OSError) else error
                typer.echo(f"seamline: {path}: {cause} It was not changed.", err=True)
    raise typer.Exit(2 if has_failed else 0)


def _files_of(path: Path) -> Iterator[Path]:
    if os.path.isdir(path):
        yield from sorted(path.rglob("*.jsonl")) or [path]
        return
    yield path
    if os.path.isfile(path):  # Claude Code keeps the subagents of ID.jsonl in ID/subagents
        yield from sorted(path.resolve().with_suffix("").glob("subagents/**/agent-*.jsonl"))


def _mend(path: Path) -> str:
    before = path.stat()
    if not stat.S_ISREG(before.st_mode):
        raise ApiError(400, "It holds no session file, *.jsonl." if path.is_dir() else "It is not a file.")
    source = path.read_bytes()
    mended, removed, unread = mend_session(source)
    if unread:
        typer.echo(f"seamline: {path}: {_warning(unread)}", err=True)
    if not removed:
        return "Nothing else in it needs Seamline." if unread else "Nothing in it needs Seamline."
    path = path.resolve()  # A symbolic link to the file must stay a link.
    backup = _reserve_backup(path)
    try:
        replace_file(backup, source, stat.S_IMODE(before.st_mode), b"")
        replace_file(path, mended, stat.S_IMODE(before.st_mode), source)
    except FileChangedError:
        backup.unlink()
        raise ApiError(400, "Claude Code is still writing to it. Close the session, and try again.") from None
    except OSError:
        backup.unlink()
        raise
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # `claude -c` resumes the newest
    counts = ", ".join(f"{count} of {kind}" for kind, count in removed.items())
    return f"Took out {removed.total()} block{'s' * (removed.total() > 1)}: {counts}. The original is {backup}."


def _warning(unread: list[int]) -> str:
    numbers = ", ".join(map(str, unread[:_MOST_LINES_NAMED]))
    more = f" and {len(unread) - _MOST_LINES_NAMED} more" if len(unread) > _MOST_LINES_NAMED else ""
    lines = f"line{'s' * (len(unread) > 1)} {numbers}{more}"
    return f"warning: cannot parse {lines} as a JSON object. Such a line stays as it is, and may still need Seamline."


def _reserve_backup(path: Path) -> Path:
    """Create an empty file, under a new name that Claude Code will not take for a session."""
    for number in itertools.count(1):
        backup = path.with_name(f"{path.name}.bak{number if number > 1 else ''}")
        try:
            backup.touch(0o600, exist_ok=False)
        except FileExistsError:
            continue
        break
    return backup
