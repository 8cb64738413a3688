"""What providers and keys share as tables that the management API changes: JSON fields, and edits to the file."""

import contextlib
import re
import secrets
import tomllib
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from difflib import SequenceMatcher
from typing import Any

import msgspec
import tomlkit
from tomlkit.items import Array, InlineTable, Table

from proxy.config.problems import ConfigError, check_value, nearest
from proxy.messages.errors import ApiError


def camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))


def read_fields(body: Mapping[str, Any], section: type[msgspec.Struct], ignored: Collection[str]) -> dict[str, Any]:
    """A request's fields under their config keys. `None` clears one."""
    keys = {camel(name): name for name in section.__struct_fields__ if camel(name) not in ignored}
    try:
        changes = {}
        for field, value in body.items():
            if field in ignored:
                continue
            if field not in keys:
                raise ConfigError(f"{field[:100]}: unknown field. {nearest(field[:100], keys)}")
            changes[keys[field]] = None if value is None else writable(value, section, keys[field], field)
    except ConfigError as error:
        raise ApiError(400, str(error)) from None
    return changes


def writable(value: Any, section: type[msgspec.Struct], name: str, label: str) -> Any:
    """The value as the type of that key, if it means the same once it is in the file."""
    checked = check_value(value, section, name, label, strict=True)
    try:
        text = msgspec.json.encode(checked)
    except UnicodeEncodeError:
        raise ConfigError(f"{label}: is not UTF-8 text. Check the terminal's locale.") from None
    if b"${" in text:
        raise ConfigError(f"{label}: a written value may not contain ${{, which would read the environment.")
    return checked


def write_table(
    document: tomlkit.TOMLDocument, group: str, name: str, values: Mapping[str, Any], loaded: Mapping[str, Any]
) -> str:
    """The file's text with `values` set in `[group.name]`. `loaded` is what that table's settings mean now."""
    tables = document.get(group, {})
    if name in tables:
        _update(tables[name], values, loaded)
        return document.as_string()
    if isinstance(tables, InlineTable):
        tables[name] = _item({key: value for key, value in values.items() if value is not None})
        return document.as_string()
    # The table is appended as text. tomlkit would put it right after a dotted key, where it swallows later keys.
    return f"{document.as_string().rstrip()}\n\n{stanza(group, name, values)}".lstrip()


def write_server(text: str, values: Mapping[str, Any]) -> str:
    document = tomlkit.parse(text)
    if "server" not in document:
        return f"{text.rstrip()}\n\n{tomlkit.dumps({'server': values})}"
    _update(document["server"], values, {})
    return document.as_string()


def _update(table: Any, values: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
    """Change only what differs, down to a list's items, so that comments and `${VAR}` forms stay."""
    # tomlkit counts the comments above the next table as the end of this one, and would add keys below them.
    body, below = table.value.body if isinstance(table, Table) else [], []
    while body and body[-1][0] is None:
        below.append(body.pop())
    for key, value in values.items():
        written, old = table.get(key), loaded.get(key)
        if value is None:
            table.pop(key, None)
        elif written is not None and old == value:
            continue
        elif isinstance(written, Array) and isinstance(old, tuple) and len(old) == len(written):
            _update_list(written, old, value)
        elif isinstance(written, MutableMapping) and isinstance(old, Mapping) and isinstance(value, Mapping) and value:
            _update(written, dict.fromkeys(old) | dict(value), old)
        else:
            table[key] = _item(value)
    body += reversed(below)


def _update_list(written: Array, old: Sequence[str], new: Sequence[str]) -> None:
    forms = dict(zip(old, written.unwrap(), strict=True))
    for change, start, end, first, last in reversed(SequenceMatcher(None, old, new, autojunk=False).get_opcodes()):
        if change != "equal":
            for item in reversed(new[first:last]):
                written.insert(end, forms.get(item, item))
            del written[start:end]
    # tomlkit puts a new item on the line of the one before, even behind a comment. One item a line is always safe.
    with contextlib.suppress(tomllib.TOMLDecodeError):
        if tomllib.loads(f"items = {written.as_string()}")["items"] == written.unwrap():
            return
    written.multiline(True)


def delete_table(document: tomlkit.TOMLDocument, group: str, name: str) -> str:
    """The file's text without `[group.name]`. Comment lines stay, since they may be about what follows."""
    table, mark = document[group][name], secrets.token_hex(16)
    if isinstance(table, Table) and not table.is_super_table():
        table.clear()
        table.comment(mark)
    else:
        del document[group][name]
    text = re.sub(rf"(?m)^.*{mark}.*\n*", "", document.as_string()).rstrip()
    # An empty file is taken for one that an editor is half-way through saving, and is not reloaded.
    return (text or f"[{group}]") + "\n"


def stanza(group: str, name: str, values: Mapping[str, Any]) -> str:
    table = {key: _item(value) for key, value in values.items() if value is not None}
    return tomlkit.dumps({group: {name: table}})


def _item(value: Any) -> Any:
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({key: _item(item) for key, item in value.items()})
        return table
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
