"""Edits to the config file, which is the only store. They are atomic, and keep comments and `${VAR}` forms."""

import contextlib
import dataclasses
import fcntl
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import tomlkit

from proxy.app.edits.folding import Folded
from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.config.schema import Config, Provider
from proxy.config.urls import parse_url
from proxy.messages.errors import ApiError

Edit = Callable[[tomlkit.TOMLDocument, Config], str]
"""Takes the file, parsed and loaded, and returns its new text. It runs again if the file changes meanwhile."""

_TRIES = 5
_SAVE_SECONDS = 0.5  # the time that an editor gets between emptying the file and filling it


class FileChangedError(Exception):
    """Another program wrote to a file while its replacement was being made."""


def edit_config(
    source: Source, edit: Edit, check: Callable[[Config], None] = lambda _: None, *, key: str | None = None
) -> Config:
    """Apply `edit` to the file as it is on disk, and save the result if it loads and passes `check`. This blocks.

    Of the client keys, the document that `edit` gets may hold only the one that `key` names.
    """
    if source.path is None:
        raise ApiError(409, "There is no config file to write to. Start Seamline with --config.")
    try:
        for _ in range(_TRIES):
            path = source.path.resolve()
            with contextlib.suppress(FileChangedError), _locked(path.parent):
                return _edit_once(source, path, edit, check, key)
    except OSError as error:
        raise ApiError(409, f"The config file cannot be written: {error.strerror}.") from None
    raise ApiError(409, "Another program keeps changing the config file, so nothing was written. Try again.")


def _edit_once(source: Source, path: Path, edit: Edit, check: Callable[[Config], None], key: str | None) -> Config:
    real = dataclasses.replace(source, simulator=None)  # the simulator's address must not be written down
    try:
        source.read()  # a file that cannot be read is reported as at the start
        state = path.stat()
        if not state.st_size and 0 <= (age := time.time() - state.st_mtime) < _SAVE_SECONDS:
            time.sleep(_SAVE_SECONDS - age)
        original = path.read_bytes()
        text = source.decode(original)
        current = real.load(text)
    except ConfigError as error:
        raise ApiError(409, f"Fix the config file first: {error}") from None
    mode = stat.S_IMODE(state.st_mode)
    if not mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH) or not os.access(path, os.W_OK):
        raise ApiError(409, "The config file is read-only.")
    folded = Folded(text.replace("\r\n", "\n"), key)
    edited = folded.unfold(edit(tomlkit.parse(folded.text), current))
    edited = edited.replace("\n", "\r\n") if "\r\n" in text else edited
    if source.simulator and edited.count(source.simulator) > text.count(source.simulator):
        raise ApiError(400, "baseUrl: is the stand-in that --simulate started, which must not replace the real one.")
    try:
        config = real.load(edited)
        check(config)
    except ConfigError as error:
        raise ApiError(400, str(error).removeprefix(f"{source.path}: ")) from None
    if mode & stat.S_IROTH and _stores_secret(current, config):
        mode = 0o600
    replace_file(path, edited.encode(), mode, original)
    return config


def _stores_secret(old: Config, new: Config) -> bool:
    def secrets(provider: Provider | None) -> set[str | tuple[str, str] | None]:
        if provider is None:
            return set()
        key = None if provider.api_key_file else provider.api_key
        return {key, parse_url(provider.base_url).userinfo, *(provider.headers or {}).items()} - {None}

    return any(secrets(provider) - secrets(old.providers.get(name)) for name, provider in new.providers.items())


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


def replace_file(path: Path, content: bytes, mode: int, original: bytes) -> None:
    """Replace the file in one step. If it no longer holds `original`, keep it and raise `FileChangedError`."""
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
        # Other programs take no lock, so the comparison comes after all that is slow.
        with path.open("rb") as old:
            if old.read() != original or not os.path.samestat(os.fstat(old.fileno()), path.stat()):
                raise FileChangedError
            os.replace(scratch, path)
            old.seek(0)
            late = old.read()
    finally:
        Path(scratch).unlink(missing_ok=True)
    if late and late != original:  # a save reached the old file between the comparison and the rename
        replace_file(path, late, stat.S_IMODE(owner.st_mode), content)
        raise FileChangedError
