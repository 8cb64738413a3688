"""Hides the client keys that an edit does not touch, since tomlkit needs many seconds for thousands of them."""

import re
import secrets
from collections.abc import Iterator

_STRING = r"""\"{3}(?:\\.|[^\\])*?\"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^"\\])*+"|'[^']*+'"""
_PLAIN = rf"""[^][{{}}"'#\n]++|{_STRING}|#[^\n]*+"""
# One statement of a valid config, whose brackets nest at most this deep: keys = { a = { models = [...] } }.
_NESTED = _PLAIN
for _ in range(4):
    _NESTED = rf"{_PLAIN}|[\[{{](?:\n|{_NESTED})*+[\]}}]"
_STATEMENT = re.compile(rf"(?:{_NESTED})++", re.DOTALL)
# A name with an escape in it is not matched, and so is never hidden.
_NAME = r"""[ \t]*(?:([\w-]+)|"([^"\\]*)"|'([^']*)')[ \t]*"""
_KEY_TABLE = re.compile(rf"[ \t]*\[[ \t]*keys[ \t]*\.{_NAME}\]")
_KEYS_TABLE = re.compile(r"[ \t]*\[[ \t]*keys[ \t]*\]")
_IN_KEYS_TABLE = re.compile(rf"{_NAME}[.=]")
_AT_TOP = re.compile(rf"[ \t]*keys[ \t]*\.{_NAME}[.=]")
_AS_TABLE, _AS_ENTRY, _AS_DOTTED = "[keys.{}]", "{} = 0", "keys.{} = 0"


class Folded:
    """A config's text in which each run of other keys is one placeholder, written in the same form as they are."""

    def __init__(self, text: str, shown_key: str | None) -> None:
        self._hidden: dict[str, str] = {}
        self._mark = secrets.token_hex(16)
        pieces: list[str] = []
        copied = 0
        for start, end, form in _runs(text, shown_key):
            placeholder = form.format(f"{self._mark}-{len(self._hidden)}")
            self._hidden[placeholder] = text[start:end]
            pieces += text[copied:start], placeholder
            copied = end
        self.text = "".join((*pieces, text[copied:]))

    def unfold(self, edited: str) -> str:
        return re.sub(rf"(?m)^.*{self._mark}.*$", lambda line: self._hidden[line[0]], edited)


def _runs(text: str, shown_key: str | None) -> Iterator[tuple[int, int, str]]:
    """The start, end and form of each stretch that holds only other keys, and the comments between them."""
    start = end = 0
    run = None
    for statement, form in _statements(text, shown_key):
        if form != run:
            if run:
                yield start, end, run
            start, run = statement.start(), form
        end = statement.end()
    if run:
        yield start, end, run


def _statements(text: str, shown_key: str | None) -> Iterator[tuple[re.Match[str], str | None]]:
    """Each header and setting, with a placeholder's form if it belongs to another key."""

    def is_other(found: re.Match[str] | None) -> bool:
        return found is not None and found[found.lastindex or 0] != shown_key

    naming: re.Pattern[str] | None = _AT_TOP  # how a setting in the present table names a key
    form: str | None = None
    for statement in _STATEMENT.finditer(text):
        line = statement[0]
        first = line.lstrip()[:1]
        if first == "[":
            naming = _IN_KEYS_TABLE if _KEYS_TABLE.match(line) else None
            form = _AS_TABLE if is_other(_KEY_TABLE.match(line)) else None
        elif first in ("", "#"):
            continue
        elif naming is not None:
            form = (_AS_DOTTED if naming is _AT_TOP else _AS_ENTRY) if is_other(naming.match(line)) else None
        yield statement, form
