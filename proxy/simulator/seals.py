"""Thinking signatures bound to their prefix, and encrypted advice bound to its account.

Only what a simulator issued can be verified. Anything else that looks like base64 is taken to be the real API's.
"""

import base64
import hashlib
import json
import re

from proxy.simulator.models import Model
from proxy.simulator.transcript import THINKING, Json, Transcript, need

_OURS = "Sim1"
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]+=*")
_THINKING, _ACCOUNT, _PREFIX, _LINK = (slice(start, start + 16) for start in range(len(_OURS), 68, 16))
_NO_THINKING = "0" * 16
ANY_ACCOUNT = "*"  # for a saved request, which does not show its key
BINDING_BETA = "thinking-binding-controls-2026-08-01"


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def canonical(block: Json) -> str:
    """Neither formatting, the order of a block's own keys nor a cache marker is part of the prompt."""
    return json.dumps(sorted((key, value) for key, value in block.items() if key != "cache_control"))


class Chain:
    """The fingerprint of everything before a block. Earlier thinking is left out of it, and linked instead.

    A signature is `Sim1` and four hashes: of the thinking, the account, that fingerprint, and the last signature.
    """

    def __init__(self, transcript: Transcript, account: str) -> None:
        self._account = _short_hash(account)
        self._state = hashlib.sha256("".join(map(canonical, transcript.preamble())).encode())
        self._last_thinking = _NO_THINKING

    def add(self, role: str, block: Json) -> None:
        if block["type"] in THINKING:
            self._last_thinking = _short_hash(block.get("signature") or block.get("data") or "")
        else:
            self._state.update(f"{role}{canonical(block)}".encode())

    def sign(self, thinking: str) -> str:
        return _OURS + _short_hash(thinking) + self._account + self._state.hexdigest()[:16] + self._last_thinking

    def is_authentic(self, block: Json) -> bool:
        signature = block.get("signature") or ""
        return self._agrees(block, _THINKING) if signature.startswith(_OURS) else bool(_BASE64.fullmatch(signature))

    def is_verifiable(self, block: Json) -> bool:
        """The API drops another account's thinking without an error."""
        return bool(block["signature"].startswith(_OURS)) and self._agrees(block, _ACCOUNT)

    def is_in_place(self, block: Json) -> bool:
        """Leaving out the oldest thinking is fine, so the first block present may link to anything."""
        return self._agrees(block, _PREFIX) and (self._last_thinking == _NO_THINKING or self._agrees(block, _LINK))

    def _agrees(self, block: Json, part: slice) -> bool:
        return bool(block["signature"][part] == self.sign(block["thinking"])[part])


def check_seals(transcript: Transcript, betas: list[str], account: str) -> Chain:
    """Returns the chain at the end of the transcript, from which new thinking is signed."""
    chain = Chain(transcript, account)
    binding = (transcript.request.get("thinking") or {}).get("block_binding")
    need(not binding or BINDING_BETA in betas, "thinking.block_binding: Extra inputs are not permitted")
    drops = (binding or {}).get("prefix_mismatch_behavior") == "drop_block"
    is_strict = Model(transcript.model).binds_thinking and not drops and not transcript.is_partial
    for turn in transcript.turns:
        for path, block in turn.located():
            if block["type"] == "thinking":
                invalid = f"{path}: Invalid `signature` in `thinking` block"
                need(chain.is_authentic(block), invalid)
                if not chain.is_verifiable(block):
                    continue
                need(
                    not is_strict or chain.is_in_place(block),
                    f"{invalid}. The block is bound to a different conversation. Remove the block, or set "
                    '`thinking.block_binding.prefix_mismatch_behavior` to "drop_block".',
                )
            elif block["type"] == "redacted_thinking":
                need(_BASE64.fullmatch(block["data"]), f"{path}: Invalid `data` in `redacted_thinking` block")
            elif block["type"] == "advisor_tool_result":
                sealed = block["content"].get("encrypted_content", "")
                is_readable = not sealed.startswith(_OURS) or sealed.startswith(_OURS + _short_hash(account))
                need(
                    is_readable or account == ANY_ACCOUNT,
                    f"{path}: Advisor tool result content could not be processed.",
                )
            chain.add(turn.role, block)
    return chain


def encrypt(text: str, account: str) -> str:
    return _OURS + _short_hash(account) + base64.b64encode(text.encode()).decode()
