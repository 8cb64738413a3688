"""The prompt cache: entries are written at markers, and found again by an exact match of the prefix."""

import hashlib
import json
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from proxy.simulator.models import Model
from proxy.simulator.seals import canonical
from proxy.simulator.transcript import Json, Transcript, content_blocks

_LOOK_BACK = 20
_RUNS = ("tool_use", "tool_result")  # neighbours of one of these types share a position
_HOUR = 3600.0
_MOST_ENTRIES = 100_000
_CHARACTERS_PER_TOKEN = 4


class Prefix(NamedTuple):
    """The prompt up to the end of one block."""

    key: bytes
    tokens: int
    position: int
    marker: Json | None


def count_tokens(text: str) -> int:
    return len(text) // _CHARACTERS_PER_TOKEN + 1


def prefixes(transcript: Transcript, account: str) -> list[Prefix]:
    state = hashlib.sha256(f"{account} {transcript.model}".encode())
    found: list[Prefix] = []
    tokens, position, last_type = 0, 0, None
    for settings, role, block in _prompt(transcript):
        text = role + canonical(_plain(block))
        state.update((settings + text).encode())
        tokens += count_tokens(text)
        position += block.get("type") != last_type or last_type not in _RUNS
        last_type = block.get("type")
        markers = (part["cache_control"] for part in (block, *_parts(block)) if part.get("cache_control"))
        found.append(Prefix(state.digest(), tokens, position, next(markers, None)))
    if found and (marker := transcript.request.get("cache_control")):
        found[-1] = found[-1]._replace(marker=marker)
    return found


def _prompt(transcript: Transcript) -> Iterator[tuple[str, str, Json]]:
    """Each block, with its role and the settings that are part of the key from there on."""
    request, model = transcript.request, Model(transcript.model)
    thinking, output = request.get("thinking") or {}, request.get("output_config") or {}
    speed = request.get("speed") or "standard"
    blocks = [(turn.role, block) for turn in transcript.turns for block in turn.blocks]
    switches = (part.get("citations") for _, block in blocks for part in (block, *_parts(block)))
    cites = any(isinstance(switch, dict) and switch.get("enabled") for switch in switches)
    for block in transcript.preamble():
        yield (f"{speed} {cites}" if block.get("type") == "text" else ""), "", block
    has_images = any(block.get("type") == "image" for _, block in blocks)  # one in a tool's result changes nothing
    settings = (
        speed,
        cites,
        request.get("tool_choice") or {"type": "auto"},
        thinking.get("type") or model.usual_thinking,
        thinking.get("budget_tokens"),
        output.get("effort") or model.usual_effort,
        has_images,
    )
    key = json.dumps(settings, sort_keys=True)
    for role, block in blocks:
        yield key, role, block


def _parts(block: Json) -> list[Json]:
    return content_blocks(block.get("content")) if block.get("type") == "tool_result" else []


def _plain(block: Json) -> Json:
    parts = _parts(block)
    return (
        block | {"content": [sorted(item for item in part.items() if item[0] != "cache_control") for part in parts]}
        if parts
        else block
    )


class PromptCache:
    def __init__(self, clock: Callable[[], float] = time.monotonic, lifetime: float = 300.0) -> None:
        """`lifetime` is that of an entry whose marker does not ask for an hour, in seconds."""
        self.clock, self.lifetime = clock, lifetime
        self._entries: OrderedDict[bytes, tuple[float, float]] = OrderedDict()  # when each ends, and its lifetime

    def charge(self, transcript: Transcript, account: str) -> dict[str, int]:
        """The three counts that add up to the prompt."""
        return {name: count for name, count in self.usage(transcript, account).items() if name != "cache_creation"}

    def usage(self, transcript: Transcript, account: str) -> Json:
        """The input side of a response's usage."""
        now, prompt = self.clock(), prefixes(transcript, account)
        fewest = Model(transcript.model).fewest_cached_tokens
        marked = [prefix for prefix in prompt if prefix.marker and prefix.tokens >= fewest]
        read = 0
        if hit := self._longest_hit(prompt, marked, now):
            read = hit.tokens
            self._keep(hit, now, self._entries[hit.key][1])
        cached = for_an_hour = read
        for prefix in marked:
            cached = max(cached, prefix.tokens)
            if prefix.marker and prefix.marker.get("ttl") == "1h":
                for_an_hour = cached
                self._keep(prefix, now, _HOUR)
            else:
                self._keep(prefix, now, self.lifetime)
        while len(self._entries) > _MOST_ENTRIES:
            self._entries.popitem(last=False)
        split = {"ephemeral_5m_input_tokens": cached - for_an_hour, "ephemeral_1h_input_tokens": for_an_hour - read}
        return {
            "input_tokens": (prompt[-1].tokens if prompt else 0) - cached,
            "cache_creation_input_tokens": cached - read,
            "cache_read_input_tokens": read,
            "cache_creation": split,
        }

    def _longest_hit(self, prompt: list[Prefix], marked: list[Prefix], now: float) -> Prefix | None:
        for prefix in reversed(prompt):
            if prefix.key in self._entries and self._entries[prefix.key][0] > now:
                for marker in marked:
                    if marker.tokens >= prefix.tokens and marker.position - prefix.position < _LOOK_BACK:
                        return prefix
        return None

    def _keep(self, prefix: Prefix, now: float, lifetime: float) -> None:
        self._entries[prefix.key] = now + lifetime, lifetime
        self._entries.move_to_end(prefix.key)
