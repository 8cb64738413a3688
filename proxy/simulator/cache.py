"""The prompt cache: entries are written at markers, and found again by an exact match of the prefix."""

import hashlib
import time
from collections import OrderedDict

from proxy.simulator.models import Model
from proxy.simulator.seals import canonical
from proxy.simulator.transcript import Transcript

_LOOK_BACK = 20
_MOST_ENTRIES = 100_000
_CHARACTERS_PER_TOKEN = 4


def count_tokens(text: str) -> int:
    return len(text) // _CHARACTERS_PER_TOKEN + 1


class PromptCache:
    def __init__(self) -> None:
        self._expiry: OrderedDict[bytes, float] = OrderedDict()

    def charge(self, transcript: Transcript, account: str) -> dict[str, int]:
        """The input side of a response's usage."""
        blocks = [("", block) for block in transcript.preamble()]
        blocks += [(turn.role, block) for turn in transcript.turns for block in turn.blocks]
        state = hashlib.sha256(f"{account} {transcript.model}".encode())
        prefixes: list[tuple[bytes, int]] = []
        markers: dict[int, dict[str, str]] = {}
        total = 0
        for role, block in blocks:
            text = role + canonical(block)
            state.update(text.encode())
            total += count_tokens(text)
            if block.get("cache_control"):
                markers[len(prefixes)] = block["cache_control"]
            prefixes.append((state.digest(), total))
        if transcript.request.get("cache_control") and prefixes:
            markers[len(prefixes) - 1] = transcript.request["cache_control"]
        now = time.monotonic()
        reachable = (prefix for at in markers for prefix in prefixes[max(at - _LOOK_BACK + 1, 0) : at + 1])
        read = max((tokens for key, tokens in reachable if self._expiry.get(key, 0) > now), default=0)
        cached = read
        for at, marker in markers.items():
            key, tokens = prefixes[at]
            if tokens >= Model(transcript.model).fewest_cached_tokens:
                self._expiry[key] = now + (3600 if marker.get("ttl") == "1h" else 300)
                self._expiry.move_to_end(key)
                cached = max(cached, tokens)
        while len(self._expiry) > _MOST_ENTRIES:
            self._expiry.popitem(last=False)
        return {
            "input_tokens": total - cached,
            "cache_creation_input_tokens": cached - read,
            "cache_read_input_tokens": read,
        }
