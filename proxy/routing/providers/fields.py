"""Takes a field out of a request, wherever it stands.

A field is named by its place, without indexes: `speed`, `thinking.display`, `tools.strict`, `messages.output_config`,
`blocks.caller`, `cache_control.ttl`.
"""

import re
from collections.abc import Callable

from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import read_block, read_message
from proxy.messages.outline.draft import Draft, edit_block, marker_of
from proxy.messages.repairs.removal import edit_blocks, edit_definitions
from proxy.messages.wire.splice import edit_array, edit_object, encode, field, items

_PLACES = {
    "cache_control": re.compile(r"(?:.*\.)?cache_control(?:\.ephemeral)?\.(\w+)"),
    "tools": re.compile(r"tools\.\d+(?:\.\w+)?\.(\w+)"),
    "blocks": re.compile(r"messages\.\d+\.content\.\d+\.\w+\.(\w+)"),
    "messages": re.compile(r"messages\.\d+(?:\.(?:user|assistant|system))?\.(\w+)"),
}
_SETTING = re.compile(r"(\w+)(?:(?:\.[a-z_]+)?(\.[a-z_]\w*))?")


def field_at(path: str) -> str | None:
    """The field that the path in an error names."""
    for place, pattern in _PLACES.items():
        if found := pattern.fullmatch(path):
            return f"{place}.{found[1]}"
    found = _SETTING.fullmatch(path)
    return found[1] + (found[2] or "") if found else path if "." not in path else None


def remove_field(draft: Draft, name: str) -> bool:
    """Remove the field, and say whether it was there."""
    place, _, key = name.partition(".")
    if not key:
        is_there = bool(draft.member(place))
        if is_there and place == "cache_control":
            _mark_last_block(draft)
        if is_there:
            draft.set_member(place, None)
        return is_there
    if place == "cache_control":
        return _edit_markers(draft, key)
    if place == "tools":
        is_declared = _edit_list(draft, "tools", lambda raw: _without(raw, key))
        return edit_definitions(draft, m.DEFINITION, lambda raw: _without(raw, key)) > 0 or is_declared
    if place == "blocks":
        return _edit_blocks(draft, key, lambda raw: _without(raw, key))
    if place == "messages":
        return _edit_messages(draft, key)
    return _edit_member(draft, place, lambda raw: _without(raw, key))


def _without(raw: bytes, key: str) -> bytes:
    return edit_object(raw, **{key: None}) if raw.startswith(b"{") and field(raw, key) else raw


def _edit_member(draft: Draft, name: str, edit: Callable[[bytes], bytes]) -> bool:
    if (edited := edit(old := draft.member(name))) != old:
        draft.set_member(name, edited)
    return edited != old


def _each(raw: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    return edit_array(raw, [edit(item) for item in items(raw)]) if raw.startswith(b"[") and items(raw) else raw


def _edit_list(draft: Draft, name: str, edit: Callable[[bytes], bytes]) -> bool:
    return _edit_member(draft, name, lambda raw: _each(raw, edit))


def _edit_blocks(draft: Draft, key: str, edit: Callable[[bytes], bytes]) -> bool:
    quoted = encode(key)
    edits = {
        (index, number): [read_block(edited)]
        for index, message in enumerate(draft.messages)
        if quoted in draft.raw(message)
        for number, block in enumerate(draft.open(message))
        if (edited := edit(block.raw)) != block.raw
    }
    edit_blocks(draft, edits)
    return bool(edits)


def _edit_markers(draft: Draft, key: str) -> bool:
    def edit(raw: bytes) -> bytes:
        if not raw.startswith(b"{"):
            return raw
        if (content := field(raw, "content")) and (edited := _each(content, edit)) != content:
            raw = edit_object(raw, content=edited)
        marker = marker_of(raw)
        return edit_object(raw, cache_control=_without(marker, key)) if marker else raw

    changes = _edit_list(draft, "tools", edit), _edit_list(draft, "system", edit), _edit_blocks(draft, key, edit)
    return _edit_member(draft, "cache_control", lambda raw: _without(raw, key)) or any(changes)


def _edit_messages(draft: Draft, key: str) -> bool:
    """A system message that held only a setting goes with it."""
    kept, is_changed = [], False
    for message in draft.messages:
        is_candidate = message.has_output_config or key != "output_config"
        if not is_candidate or (raw := _without(old := draft.raw(message), key)) == old:
            kept.append(message)
            continue
        is_changed, edited = True, read_message(raw)
        edited.raw, edited.origin, edited.lead = raw, message.origin, message.lead
        edited.start, edited.end = message.start, message.end
        if edited.is_setting or not message.is_setting:
            kept.append(edited)
    if is_changed:
        draft.set_messages(kept)
    return is_changed


def _mark_last_block(draft: Draft) -> None:
    """Put the whole request's marker on the last block, which it stands for, so that the cache goes on working."""
    marker = draft.member("cache_control")
    for index in reversed(range(len(draft.messages)) if marker.startswith(b"{") else ()):
        message = draft.messages[index]
        if message.blocks and not message.is_transient and not message.blocks[-1].traits & m.THINKING:
            if not (last := draft.open(message)[-1]).ttl:
                edit_blocks(draft, {(index, len(message.blocks) - 1): [edit_block(last, cache_control=marker)]})
            return
