"""A message as events, and events as a message."""

from collections.abc import Iterator
from typing import Any

import msgspec

from proxy.messages.wire.sse import each_data, encode_event
from proxy.messages.wire.text import read_object

Json = dict[str, Any]

PING = encode_event("ping")
MESSAGE_STOP = encode_event("message_stop")
_STREAMED_FIELDS = {"text": ("text",), "thinking": ("thinking", "signature")}
_ENDING_FIELDS = ("stop_reason", "stop_sequence", "stop_details")


def as_object(value: object) -> Json:
    """For reading upstream JSON, where any field may have any type."""
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def is_message(value: Json) -> bool:
    content = value.get("content")
    return isinstance(content, list) and all(isinstance(block, dict) for block in content)


def block_events(index: int, block: Json) -> bytes:
    """Text goes in deltas even when it is all there: Claude Code loses text that comes in the start event."""
    start = dict(block)
    deltas = []
    for name in _STREAMED_FIELDS.get(str(block.get("type")), ()):
        if isinstance(block.get(name), str):
            start[name] = ""
            deltas.append({"type": f"{name}_delta", name: block[name]})
    if "input" in block:
        start["input"] = {}
        partial = "" if block["input"] == {} else msgspec.json.encode(block["input"]).decode()
        deltas.append({"type": "input_json_delta", "partial_json": partial})
    return b"".join(
        (
            encode_event("content_block_start", index=index, content_block=start),
            *(encode_event("content_block_delta", index=index, delta=delta) for delta in deltas),
            encode_event("content_block_stop", index=index),
        )
    )


def message_events(message: Json) -> Iterator[bytes]:
    ending = {name: message[name] for name in _ENDING_FIELDS if name in message}
    yield encode_event("message_start", message=message | {"content": []} | dict.fromkeys(ending))
    for index, block in enumerate(message["content"]):
        yield block_events(index, block)
    yield encode_event("message_delta", delta=ending, usage=message.get("usage") or {})
    yield MESSAGE_STOP


def merge_usage(usage: Json, update: object) -> None:
    """A `message_delta`'s counts are cumulative, and a null leaves the earlier value."""
    if isinstance(update, dict):
        for name, value in update.items():
            if value is not None:
                usage[name] = value


def assemble(events: bytes) -> Json:
    """The message that a client builds from these events. Lines that are not SSE fields are skipped, as clients do."""
    message: Json = {}
    content: list[Json] = []
    open_blocks: dict[str, tuple[Json, dict[str, list[str]]]] = {}
    for event in filter(None, map(read_object, each_data(events))):
        kind, index = event.get("type"), str(event.get("index"))
        if kind == "message_start":
            message = as_object(event.get("message"))
        elif kind == "content_block_start":
            content.append(as_object(event.get("content_block")))
            open_blocks[index] = content[-1], {}
        elif kind == "content_block_delta" and index in open_blocks:
            _apply_delta(*open_blocks[index], as_object(event.get("delta")))
        elif kind == "content_block_stop" and index in open_blocks:
            _close(*open_blocks.pop(index))
            if event.get("incomplete"):
                content.pop()
        elif kind == "message_delta":
            message |= as_object(event.get("delta"))
            message |= {name: value for name, value in event.items() if name not in ("type", "delta", "usage")}
            message["usage"] = as_object(message.get("usage"))
            merge_usage(message["usage"], event.get("usage"))
    for block, pieces in open_blocks.values():
        _close(block, pieces)
    return message | {"content": content}


def _apply_delta(block: Json, pieces: dict[str, list[str]], delta: Json) -> None:
    for name, value in delta.items():
        if name == "citation":
            block["citations"] = [*(block.get("citations") or ()), value]
        elif name != "type" and isinstance(value, str):
            pieces.setdefault(name, []).append(value)


def _close(block: Json, pieces: dict[str, list[str]]) -> None:
    for name, parts in pieces.items():
        text = "".join(parts)
        if name != "partial_json":
            block[name] = f"{block.get(name) or ''}{text}"
        elif text.strip():
            wrapped = read_object(b'{"input":%b}' % text.encode())
            block["input"] = wrapped["input"] if wrapped else {"invalid_arguments": text}
