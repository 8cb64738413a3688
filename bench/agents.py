"""Transcripts shaped like a coding agent's: a large preamble, then tool rounds that pile up."""

import bisect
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
BYTES_PER_TOKEN = 4
CACHE_SECONDS = 300.0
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
    mode: str = "sound"  # or: stamped, primer, billed, faulty, bulky, endless
    tokens: int = 0  # in the prompt
    shared: int = 0  # how many of those the turn before had too
    cache_seconds: float = CACHE_SECONDS
    stop: str = "end_turn"

    @property
    def usage(self) -> dict[str, int]:
        """What the upstream reports without its cache. Under faults it differs by request, so a mix-up is noticed."""
        spread = zlib.crc32(self.nonce.encode()) % 1000 if self.mode == "faulty" else 0
        return {"input_tokens": 12 + spread, "cache_read_input_tokens": 90_000 + spread, "output_tokens": self.events}

    def __str__(self) -> str:
        return f"<<{' '.join(map(str, self))}>>"

    @classmethod
    def found_in(cls, body: bytes) -> "Order":
        start = body.rindex(b"<<nonce") + 2
        words = body[start : body.index(b">>", start)].decode().split()
        return cls(*(kind(word) for kind, word in zip(cls.__annotations__.values(), words, strict=True)))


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
        self._rounds = self._orders = self._restarts = self._sent = 0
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
        self._ends = [len(self._history)]  # where each round ends
        self.fit(size, size)
        self._first_size = self.size

    @property
    def size(self) -> int:
        return len(self._history) + len(self._tail)

    @property
    def session(self) -> str:
        return f"bench-{self._seed}-{self._restarts}"

    def fit(self, kept: int, size: int) -> None:
        """Drops the rounds past `kept` bytes, as an edit does, and adds rounds until one more would make `size`."""
        del self._ends[max(bisect.bisect(self._ends, kept - len(self._tail)), 1) :]
        del self._history[self._ends[-1] :]
        self._sent = min(self._sent, self.size)
        while self.size < size - 6000:
            self._extend(*self._round())

    def restart_if_long(self) -> None:
        """Go back to the first size once it has doubled, or a long run would measure ever larger transcripts."""
        if self.size > self._first_size + max(self._first_size, 100_000):
            self.fit(self._first_size, 0)
            self._restarts, self._sent = self._restarts + 1, 0

    def request(
        self, events: int, gap_ms: float, mode: str = "sound", *, result_bytes: int = 2800, **details: Any
    ) -> tuple[bytes, Order]:
        """Add a round, and return the request with its order. `details` replace fields of that order."""
        call, result = self._round(result_bytes)
        tokens, shared = (self.size + result_bytes) // BYTES_PER_TOKEN, self._sent // BYTES_PER_TOKEN
        order = Order(self._nonce(), events, gap_ms, mode, tokens, shared)._replace(**details)
        text = {"type": "text", "text": str(order)}
        marked = result | {"content": [*result["content"], text | _MARKER]}
        body = b"".join((self._history, b",%b,%b" % (_dump(call), _dump(marked)), self._tail))
        # Only the marker moves. If the order left the history too, every turn would miss the cache.
        self._extend(call, result | {"content": [*result["content"], text]})
        self._sent = self.size
        return body, order

    def small_request(self, events: int, gap_ms: float, mode: str = "sound") -> tuple[bytes, Order]:
        """A request of about 1 KB, with no tools or history."""
        order = Order(self._nonce(), events, gap_ms, mode)
        question = {"role": "user", "content": f"{self._text(800)} {order}"}
        return _dump({"model": self._model, "messages": [question], "max_tokens": 32, "stream": True}), order

    def _nonce(self) -> str:
        self._orders += 1
        return f"nonce{self._seed}x{self._orders}z"

    def _extend(self, call: dict[str, Any], result: dict[str, Any]) -> None:
        self._history += b",%b,%b" % (_dump(call), _dump(result))
        self._ends.append(len(self._history))

    def _text(self, length: int) -> str:
        start = self._random.randrange(len(_corpus()) - length)
        return "# " + _corpus()[start : start + length]

    def _round(self, result_bytes: int = 2800) -> tuple[dict[str, Any], dict[str, Any]]:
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
        result = {"type": "tool_result", "tool_use_id": call_id, "content": self._text(result_bytes)}
        self._rounds += 1
        return {"role": "assistant", "content": content}, {"role": "user", "content": [result]}
