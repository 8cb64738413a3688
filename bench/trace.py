"""Reads a trace: conversations as times and token counts."""

import gzip
import itertools
import operator
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from bench.subjects import BenchError

_Tokens = Annotated[int, Meta(ge=0, le=10_000_000)]


class Turn(Struct, array_like=True, forbid_unknown_fields=True):
    start: Annotated[float, Meta(ge=0, le=1e11)]  # in seconds, so a Unix time in milliseconds is refused
    input: _Tokens
    shared: _Tokens  # with the start of the turn before
    output: _Tokens
    stop: str | None = None


class Conversation(Struct, forbid_unknown_fields=True):
    turns: Annotated[list[Turn], Meta(min_length=1)]
    subagent: bool = False


def _from_hashes(requests: list[dict[str, Any]], block: int, subagent: bool = False) -> Iterator[dict[str, Any]]:
    """kv-cache-tester's form, which names each block of a prompt by a hash and nests a subagent's requests."""
    turns, before = [], list[int]()
    for request in requests:
        if request["type"] == "subagent":
            yield from _from_hashes(request.get("requests", []), block, True)
        else:
            shared = block * sum(itertools.takewhile(bool, map(operator.eq, before, before := request["hash_ids"])))
            turns.append([request["t"], request["in"], min(shared, request["in"]), request["out"], request.get("stop")])
    if turns:
        yield {"turns": turns, "subagent": subagent}


def read_trace(path: Path) -> list[Conversation]:
    """A file with a conversation on each line, or a folder of kv-cache-tester's JSON files."""
    found: list[Conversation] = []
    place = str(path)
    try:
        for file in sorted(path.glob("*.json")) if path.is_dir() else [path]:
            with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8-sig") as text:
                for number, line in enumerate([text.read()] if path.is_dir() else text, 1):
                    place = f"{file}, line {number}"
                    for value in [msgspec.json.decode(line)] if line.strip() else ():
                        is_hashed = isinstance(value, dict) and "block_size" in value
                        for each in _from_hashes(value["requests"], value["block_size"]) if is_hashed else [value]:
                            found.append(_checked(msgspec.convert(each, Conversation, strict=False)))
    except OSError as error:
        raise BenchError(f"{place}: {error.strerror or error}.") from None
    except (EOFError, ValueError, KeyError, TypeError, zlib.error, msgspec.DecodeError) as error:
        shape = 'Each line is {"turns": [[start, input, shared, output], ...]}, in UTF-8'
        raise BenchError(f"{place}: {'it lacks ' * isinstance(error, KeyError)}{error}. {shape}.") from None
    if not found:
        raise BenchError(f"{path}: holds no conversation.")
    return found


def _checked(conversation: Conversation) -> Conversation:
    if any(turn.shared > turn.input for turn in conversation.turns):
        raise ValueError("a turn shares more tokens than its input, which must include the cached ones")
    if any(later.start < turn.start for turn, later in itertools.pairwise(conversation.turns)):
        raise ValueError("the turns are not in the order of their times")
    return conversation
