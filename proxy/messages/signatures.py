"""The ids and signatures that Seamline mints.

They live on in users' transcripts, so each carries a version, and every released version must stay readable.
docs/formats.md describes them.
"""

import base64
import secrets
from typing import Any

import msgspec

SIGNATURE_PREFIX = "seamline."
_SIGNATURE_V1 = SIGNATURE_PREFIX + "v1."
_CONSULTATION_V1 = "srvtoolu_seamline1_"


class Reasoning(msgspec.Struct, omit_defaults=True):
    """What a thinking block needs to return to the OpenAI-style provider that wrote it."""

    provider: str
    field: str = ""
    payload: Any = None
    # Clients drop fields that they do not know from calls and text, so these ride on the thinking block before.
    call_signature: str = ""
    phase: str = ""

    @property
    def labels_next(self) -> bool:
        return bool(self.call_signature or self.phase)


def mint_signature(reasoning: Reasoning) -> str:
    return _SIGNATURE_V1 + base64.urlsafe_b64encode(msgspec.json.encode(reasoning)).decode()


def read_signature(signature: object) -> Reasoning | None:
    if not isinstance(signature, str) or not signature.startswith(_SIGNATURE_V1):
        return None
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(signature.removeprefix(_SIGNATURE_V1)), type=Reasoning)
    except (ValueError, RecursionError):
        return None


def mint_consultation_id(*, resumes: bool) -> str:
    """An id for a call to the proxy's Advisor. `resumes`: the executor started a new leg after this call's result."""
    return f"{_CONSULTATION_V1}{secrets.token_hex(10)}{'r' if resumes else 'j'}"


def is_consultation_id(call_id: str) -> bool:
    return call_id.startswith(_CONSULTATION_V1)


def resumes_after(consultation_id: str) -> bool:
    return consultation_id.endswith("r")


def executor_id(consultation_id: str) -> str:
    """The id under which the executor sees the call, as a plain function call."""
    return consultation_id.removeprefix("srv")
