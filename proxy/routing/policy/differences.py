"""Where two drafts differ, and short previews of those places that show no secret."""

from difflib import SequenceMatcher
from typing import Any

import msgspec

from proxy.messages.outline.draft import Draft
from proxy.messages.outline.model import Message
from proxy.messages.wire.splice import items
from proxy.messages.wire.text import read_object

Difference = tuple[str, list[bytes], list[bytes]]  # a path, what stood there, and what does now

_LONGEST_STRING = 60
_LONGEST_PREVIEW = 300
_HIDDEN_FIELDS = ("encrypted_content", "signature", "data", "input_schema", "description")


def differences(original: Draft, before: Draft, after: Draft) -> list[Difference]:
    """What one mend changed. Its paths count as in the client's request, whatever earlier mends have moved."""
    found = []
    if before.betas != after.betas:
        found.append(("anthropic-beta", [",".join(before.betas).encode()], [",".join(after.betas).encode()]))
    for key in original.outline.members.keys() - {"messages"} | {"tools"}:
        old, new = before.member(key), after.member(key)
        if old.startswith(b"[") and new.startswith(b"["):
            found += [(f"{key}.{index}", gone, come) for index, gone, come in _changes(items(old), items(new))]
        elif old != new:
            found.append((key, [old] if old else [], [new] if new else []))
    found.sort()
    ids = ([id(message) for message in draft.messages] for draft in (before, after))
    for _, old_start, old_end, new_start, new_end in _changed_ranges(*ids):
        olds, news = before.messages[old_start:old_end], after.messages[new_start:new_end]
        found += _message_differences(original, olds or before.messages[max(old_start - 1, 0) : old_start], olds, news)
    return found


def _message_differences(
    original: Draft, nearby: list[Message], olds: list[Message], news: list[Message]
) -> list[Difference]:
    def blocks(messages: list[Message]) -> list[tuple[Message, bytes]]:
        return [(m, raw) for m in messages for raw in [b.raw for b in original.open(m)] or [original.raw(m)]]

    old_blocks = blocks(olds)
    changes = _changes([raw for _, raw in old_blocks], [raw for _, raw in blocks(news)])
    if not changes:  # the same blocks in other messages
        changes = [(0, list(map(original.raw, olds)), list(map(original.raw, news)))]
    found = []
    for index, old, new in changes:
        message, raw = (
            old_blocks[min(index, len(old_blocks) - 1)] if old_blocks else (nearby[0] if nearby else None, b"")
        )
        path = "messages"
        if message is not None and message.origin >= 0:
            raws = [block.raw for block in original.open(original.messages[message.origin])]
            path += f".{message.origin}" + (f".content.{raws.index(raw)}" if raw in raws else "")
        found.append((path, old, new))
    return found


def _changed_ranges(old: list[Any], new: list[Any]) -> list[tuple[str, int, int, int, int]]:
    return [code for code in SequenceMatcher(None, old, new, autojunk=False).get_opcodes() if code[0] != "equal"]


def _changes(old: list[bytes], new: list[bytes]) -> list[tuple[int, list[bytes], list[bytes]]]:
    return [(start, old[start:end], new[first:last]) for _, start, end, first, last in _changed_ranges(old, new)]


def preview(raws: list[bytes]) -> str:
    values = [read_object(raw) or raw.decode() for raw in raws[:3]]
    text = ", ".join(
        value if isinstance(value, str) else msgspec.json.encode(_abridged(value)).decode() for value in values
    )
    text = text if len(text) <= _LONGEST_PREVIEW else text[:_LONGEST_PREVIEW] + "..."
    return text + (f" and {len(raws) - 3} more" if len(raws) > 3 else "")


def _abridged(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: "..." if key in _HIDDEN_FIELDS and item else _abridged(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_abridged, value))
    return value[:_LONGEST_STRING] + "..." if isinstance(value, str) and len(value) > _LONGEST_STRING else value
