"""Takes out of a Claude Code session file whatever needs Seamline.

The file is JSON lines. Claude Code writes each block of an answer as a line of its own, and links lines by `uuid`.
"""

import re
from codecs import BOM_UTF8
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from proxy.messages import signatures
from proxy.messages.errors import ApiError
from proxy.messages.repairs.removal import STAND_IN
from proxy.messages.wire.splice import edit_array, edit_object, encode, field, items
from proxy.messages.wire.text import read_object, replace_lone_surrogates

SEARCH, ADVICE, MINTED, BOUND = "tool search", "Advisor", "translated thinking", "bound thinking"

_LINKS = ("parentUuid", "logicalParentUuid", "leafUuid", "sourceToolAssistantUUID")
_MODEL = re.compile(r"claude-(opus|sonnet|haiku|fable|mythos)-(\d+)(?:-(\d)(?!\d))?")


class NotASessionError(ApiError):
    pass


@dataclass(slots=True)
class _Block:
    raw: bytes  # empty once the block is removed
    is_thinking: bool
    fault: str


@dataclass(slots=True)
class _Line:
    raw: bytes
    fields: dict[str, Any]
    blocks: list[_Block]  # empty unless the line is part of an answer
    is_unread: bool = False

    @property
    def is_gone(self) -> bool:
        return bool(self.blocks) and not any(block.raw for block in self.blocks)


class Mended(NamedTuple):
    content: bytes
    removed: Counter[str]  # how many blocks of each kind were taken out
    unread: list[int]  # the numbers of the lines that are not JSON objects, which stay as they are


def mend_session(source: bytes) -> Mended:
    body = source.removeprefix(BOM_UTF8)
    lines = list(map(_read_line, body.splitlines(keepends=True)))
    if not any({"uuid", "parentUuid", "message"} <= line.fields.keys() for line in lines):
        raise NotASessionError(400, "It is not a Claude Code session: no line of it is a message, as JSON in UTF-8.")
    unread = [number for number, line in enumerate(lines, 1) if line.is_unread]
    removed = _remove_blocks(lines)
    if not removed:
        return Mended(source, removed, unread)
    chain = _Chain(lines)
    kept = (_rewrite(line, chain) for line in lines if not line.is_gone)
    return Mended(b"".join((source[: len(source) - len(body)], *kept)), removed, unread)


def _read_line(raw: bytes) -> _Line:
    fields = read_object(raw)
    if fields is None:
        return _Line(raw, {}, [], is_unread=bool(raw.strip()))
    message = fields.get("message")
    if (
        fields.get("type") != "assistant"
        or not isinstance(message, dict)
        or not isinstance(message.get("content"), list)
    ):
        return _Line(raw, fields, [])
    raws = items(field(field(_well_formed(raw), "message"), "content"))
    blocks = [block if isinstance(block, dict) else {} for block in message["content"]]
    model = str(message.get("model"))
    return _Line(raw, fields, [_read_block(*pair, model) for pair in zip(raws, blocks, strict=True)])


def _well_formed(line: bytes) -> bytes:
    """The line with bad characters replaced, as `read_object` does. Only a changed line is written back so."""
    return replace_lone_surrogates(line)[0].decode(errors="replace").encode()


def _read_block(raw: bytes, block: dict[str, Any], model: str) -> _Block:
    kind = block.get("type")
    if kind in ("thinking", "redacted_thinking"):
        is_minted = str(block.get("signature")).startswith(signatures.SIGNATURE_PREFIX)
        return _Block(raw, True, MINTED if is_minted else BOUND if _binds_thinking(model) else "")
    # Claude Code declares no search tool of the API's, so every such search was injected.
    if kind == "tool_search_tool_result" or (kind == "server_tool_use" and "tool_search" in str(block.get("name"))):
        return _Block(raw, False, SEARCH)
    is_ours = signatures.is_consultation_id(str(block.get("id") or block.get("tool_use_id")))
    return _Block(raw, False, ADVICE if is_ours else "")


def _binds_thinking(model: str) -> bool:
    """Whether the API checks that model's thinking against the tools and history that it was made with."""
    found = _MODEL.search(model)
    if found is None:
        return False
    return (int(found[2]), int(found[3] or 0)) >= ((5, 1) if found[1] in ("fable", "mythos") else (5, 5))


def _remove_blocks(lines: list[_Line]) -> Counter[str]:
    answers: dict[str, list[_Block]] = defaultdict(list)
    for number, line in enumerate(lines):
        if line.blocks:
            answers[str(line.fields["message"].get("id") or number)] += line.blocks
    removed = Counter(block.fault for blocks in answers.values() for block in blocks if block.fault)
    # A search or a consultation shows that Seamline added to `tools`, to which even the earliest thinking is bound.
    if not removed[SEARCH] and not removed[ADVICE]:
        del removed[BOUND]
    for blocks in answers.values():
        _remove_from_answer(blocks, removed)
    return removed


def _remove_from_answer(blocks: list[_Block], faults: Counter[str]) -> None:
    """A short text stands in where two thinking blocks would touch, or the answer would be empty or end on one."""
    last_kept = gap = None
    for block in blocks:
        if block.fault in faults:
            gap, block.raw = block, b""
            continue
        if gap and last_kept and last_kept.is_thinking and block.is_thinking:
            gap.raw = STAND_IN.raw
        last_kept, gap, block.fault = block, None, ""
    if gap and (last_kept is None or last_kept.is_thinking):
        gap.raw = STAND_IN.raw


class _Chain:
    """The links between lines, and where they lead once some lines are gone."""

    def __init__(self, lines: list[_Line]) -> None:
        linked = [line for line in lines if isinstance(line.fields.get("uuid"), str)]
        self._parents = {line.fields["uuid"]: line.fields.get("parentUuid") for line in linked}
        self._gone = self._parents.keys() - {line.fields["uuid"] for line in linked if not line.is_gone}

    def is_gone(self, uuid: object) -> bool:
        return isinstance(uuid, str) and uuid in self._gone

    def nearest(self, uuid: object) -> str | None:
        """That line, or its nearest ancestor that stays."""
        return next((each for each in self._ancestry(uuid) if each not in self._gone), None)

    def earliest(self, head: object, tail: object) -> str | None:
        """The first line that stays in the stretch from `head` to `tail`."""
        found = None
        for each in self._ancestry(tail):
            found = found if each in self._gone else each
            if each == head:
                break
        return found

    def _ancestry(self, uuid: object) -> Iterator[str]:
        seen: set[str] = set()
        while isinstance(uuid, str) and uuid not in seen:
            yield uuid
            seen.add(uuid)
            uuid = self._parents.get(uuid)


def _rewrite(line: _Line, chain: _Chain) -> bytes:
    fields = line.fields
    changes = {key: encode(chain.nearest(fields[key])) for key in _LINKS if chain.is_gone(fields.get(key))}
    if (compaction := _relink(fields.get("compactMetadata"), chain)) != fields.get("compactMetadata"):
        changes["compactMetadata"] = encode(compaction)
    loses_blocks = any(block.fault for block in line.blocks)
    if not changes and not loses_blocks:
        return line.raw
    source = _well_formed(line.raw)
    if loses_blocks:
        message = field(source, "message")
        content = edit_array(field(message, "content"), [block.raw for block in line.blocks if block.raw])
        changes["message"] = edit_object(message, content=content)
    return edit_object(source, **changes)


def _relink(compaction: Any, chain: _Chain) -> Any:
    """A compaction names the lines that it keeps: in lists, and as the two ends of a stretch."""
    if isinstance(compaction, list):
        return [item for item in compaction if not chain.is_gone(item)]
    if not isinstance(compaction, dict):
        return chain.nearest(compaction) if chain.is_gone(compaction) else compaction
    relinked = {key: _relink(value, chain) for key, value in compaction.items()}
    if chain.is_gone(head := compaction.get("headUuid")):
        relinked["headUuid"] = chain.earliest(head, compaction.get("tailUuid")) or relinked["headUuid"]
    return relinked
