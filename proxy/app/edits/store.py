"""Edits to the config file, which is the only store. They are atomic, and keep comments and `${VAR}` forms."""

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import tomlkit

from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.config.schema import Config
from proxy.messages.errors import ApiError

Edit = Callable[[tomlkit.TOMLDocument, Config], str]
"""Given the file, parsed and loaded, gives its new text."""


def edit_config(source: Source, edit: Edit, check: Callable[[Config], None] = lambda _: None) -> Config:
    """Apply `edit` to the file as it is on disk, and save the result if it loads and passes `check`. This blocks."""
    if source.path is None:
        raise ApiError(409, "There is no config file to write to. Start Seamline with --config.")
    path = source.path.resolve()
    try:
        with _locked(path.parent):
            try:
                text = source.read()
                current = source.load(text)
            except ConfigError as error:
                raise ApiError(409, f"Fix the config file first: {error}") from None
            mode = path.stat().st_mode
            if not mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH) or not os.access(path, os.W_OK):
                raise ApiError(409, "The config file is read-only.")
            document = tomlkit.parse(text.replace("\r\n", "\n"))
            edited = edit(document, current).replace("\n", "\r\n" if "\r\n" in text else "\n")
            try:
                config = source.load(edited)
                check(config)
            except ConfigError as error:
                raise ApiError(400, str(error).removeprefix(f"{source.path}: ")) from None
            replace_file(path, edited.encode(), stat.S_IMODE(mode))
    except OSError as error:
        raise ApiError(409, f"The config file cannot be written: {error.strerror}.") from None
    return config


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Shuts out other threads and workers. The lock is on the folder, because each write replaces the file."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: bytes, mode: int) -> None:
    descriptor, scratch = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            owner = path.stat()
            with contextlib.suppress(PermissionError):
                os.fchown(descriptor, owner.st_uid, owner.st_gid)
            os.fchmod(descriptor, mode)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(scratch, path)
    except BaseException:
        os.unlink(scratch)
        raise
