"""Transcripts shaped like a coding agent's: a large preamble, then tool rounds that pile up."""

import json
import random
import re
import sysconfig
import time
import zlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

MODEL = "claude-sonnet-4-6"
_MARKER = {"cache_control": {"type": "ephemeral"}}
_ROUNDS_BETWEEN_ADVICE = 25
STAMP = re.compile(rb"@(\d{16})")


def stamp() -> bytes:
    """Now, in microseconds, on a clock that all processes share."""
    return b"@%016d" % (time.monotonic_ns() // 1000)


class Order(NamedTuple):
    """What the bench's upstream is to answer. It travels as text in the last message, so it survives translation."""

    nonce: str
    events: int
    gap_ms: float
    mode: str = "sound"  # or: stamped, faulty, bulky, endless

    @property
    def usage(self) -> dict[str, int]:
        """What the upstream reports. Under faults it differs by request, so that a row with another's is noticed."""
        spread = zlib.crc32(self.nonce.encode()) % 1000 if self.mode == "faulty" else 0
        return {"input_tokens": 12 + spread, "cache_read_input_tokens": 90_000 + spread, "output_tokens": self.events}

    def __str__(self) -> str:
        return f"<<{self.nonce} {self.events} {self.gap_ms} {self.mode}>>"

    @classmethod
    def found_in(cls, body: bytes) -> "Order":
        start = body.rindex(b"<<nonce") + 2
        nonce, events, gap_ms, mode = body[start : body.index(b">>", start)].decode().split()
        return cls(nonce, int(events), float(gap_ms), mode)


@cache
def _corpus() -> str:
    """Real source code, for its escapes and its few non-ASCII characters."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[p-t]*.py"))
    return "".join(file.read_text("utf-8", "ignore") for file in files)


def _dump(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


class Agent:
    """Each request replays the transcript, one round longer, with the cache marker moved to its end."""

    def __init__(self, seed: int, size: int, model: str = MODEL, *, damaged: bool = False, thinks: bool = True) -> None:
        self._random, self._seed, self._damaged, self._thinks = random.Random(seed), seed, damaged, thinks
        self._model = model
        self._rounds = self._orders = 0
        tools: list[dict[str, Any]] = [
            {"name": f"Tool{n}", "description": self._text(1800), "input_schema": {"type": "object", "properties": {}}}
            for n in range(max(min(size // 16_000, 24), 2))
        ]
        tools[-1]["defer_loading"] = True  # as Claude Code does, so that nothing is injected
        tools.append({"type": "advisor_20260301", "name": "advisor", "model": "claude-opus-4-8"})
        system = [{"type": "text", "text": self._text(min(size // 20, 20_000)), **_MARKER}]
        self._tail = b"]," + _dump({"system": system, "tools": tools, "max_tokens": 256, "stream": True})[1:]
        opening = {"role": "user", "content": f"Task {seed}. {self._text(min(size // 10, 5000))}"}
        self._history = bytearray(_dump({"model": model, "messages": [opening]})[:-2])
        while len(self._history) + len(self._tail) < size - 4000:
            self._history += b",%b,%b" % tuple(map(_dump, self._round()))

    @property
    def size(self) -> int:
        return len(self._history) + len(self._tail)

    def request(self, events: int, gap_ms: float, mode: str = "sound", *, grows: bool = True) -> tuple[bytes, Order]:
        self._orders += 1
        order = Order(f"nonce{self._seed}x{self._orders}z", events, gap_ms, mode)
        call, result = self._round()
        plain = b",%b,%b" % (_dump(call), _dump(result))
        result["content"].append({"type": "text", "text": str(order), **_MARKER})
        body = b"".join((self._history, b",%b,%b" % (_dump(call), _dump(result)), self._tail))
        if grows:
            self._history += plain
        return body, order

    def small_request(self, events: int, gap_ms: float) -> tuple[bytes, Order]:
        """About 1 KB, with no tools or history."""
        self._orders += 1
        order = Order(f"nonce{self._seed}x{self._orders}z", events, gap_ms)
        question = {"role": "user", "content": f"{self._text(800)} {order}"}
        return _dump({"model": self._model, "messages": [question], "max_tokens": 256, "stream": True}), order

    def _text(self, length: int) -> str:
        start = self._random.randrange(len(_corpus()) - length)
        return "# " + _corpus()[start : start + length]

    def _round(self) -> tuple[dict[str, Any], dict[str, Any]]:
        call_id = f"toolu_{self._seed:010}{self._rounds:012}"
        content: list[dict[str, Any]] = [{"type": "text", "text": self._text(150)}]
        if self._thinks:
            content.insert(0, {"type": "thinking", "thinking": self._text(300), "signature": "Er" * 200})
        if self._rounds % _ROUNDS_BETWEEN_ADVICE == 0:
            advice = {"type": "advisor_result", "text": self._text(1000)}
            if self._rounds or not self._damaged:  # the damage: the first advice has lost its call
                content.append({"type": "server_tool_use", "id": f"srv{call_id}", "name": "advisor", "input": {}})
            content.append({"type": "advisor_tool_result", "tool_use_id": f"srv{call_id}", "content": advice})
        content.append({"type": "tool_use", "id": call_id, "name": "Tool0", "input": {"path": self._text(80)}})
        result = {"type": "tool_result", "tool_use_id": call_id, "content": self._text(2800)}
        self._rounds += 1
        return {"role": "assistant", "content": content}, {"role": "user", "content": [result]}
