"""Which of a route's targets a request may use, and in what order."""

import contextlib
import hashlib
import math
import time
from collections.abc import Sequence
from email.utils import parsedate_to_datetime
from enum import Enum

from proxy.messages.errors import ApiError
from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft
from proxy.messages.outline.model import Outline, Tool
from proxy.routing.table import Route, Scope, Target

_FAILOVER_CAUSES = {
    401: "auth",
    402: "auth",
    403: "auth",
    404: "not-found",
    408: "timeout",
    429: "rate-limit",
    529: "overloaded",
}
# These fields say where a request runs, what kind of answer it gets and who pays. A translation would lose them.
_CLAUDES_FIELDS = ("inference_geo", "compaction", "billing_policy")


class Reach(Enum):
    """Whose next request a failure says something about."""

    EVERYONE = "everyone"
    CREDENTIAL = "whoever is served with the credential that failed"
    CALLER = "that caller"


def reach_of(status: int) -> Reach:
    """Whom a failure with this status concerns. A connection that failed counts as a 502."""
    if status >= 500:
        return Reach.EVERYONE
    return Reach.CREDENTIAL if status in (401, 402, 429) else Reach.CALLER


def failover_cause(status: int, failure: str) -> str:
    """Why this answer calls for the next target; nothing if it does not."""
    return failure or _FAILOVER_CAUSES.get(status) or ("server-error" if status >= 500 else "")


def retry_after(headers: Sequence[tuple[bytes, bytes]], default: float) -> float:
    """The seconds that `retry-after` asks for. The header may also be a date."""
    text = dict(headers).get(b"retry-after", b"").decode("latin-1")
    with contextlib.suppress(ValueError):
        return float(text) if math.isfinite(float(text)) else default
    with contextlib.suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return default


def allowed_targets(route: Route, scope: Scope, outline: Outline) -> Sequence[Target]:
    """The targets inside the key's scope that can run every required tool and honour every essential field."""
    targets = [target for target in route.targets if scope.allows(target)] if scope.is_limited else route.targets
    if not targets:
        raise scope.refusal(f'the model "{route.name[:100]}"')
    for model in outline.envelope.fallback_models:
        if not scope.allows_model(model):
            named = f'the fallback model "{model[:100]}"' if model else "a fallback that does not name its model"
            raise scope.refusal(named)
    if route.lane == "native":
        return targets
    required = [tool for tool in Draft(outline).declared_tools() if tool.traits & m.TYPED]
    if outline.envelope.has_mcp_servers:
        required.append(Tool("mcp_servers", "", m.TYPED, ""))
    for tool in required:
        targets = [target for target in targets if target.provider.capabilities.can_run(tool)]
        if not targets:
            raise ApiError(
                400, f'No target of "{route.name[:100]}" can run the tool {tool.name or tool.type} ({tool.type}).'
            )
    for name in _CLAUDES_FIELDS:
        if name in outline.members and outline.member(name) not in (b"null", b'"global"'):
            targets = [target for target in targets if target.provider.capabilities.runs_claude]
            if not targets:
                problem = f'no target of "{route.name[:100]}" can honour this field, since each is OpenAI-style'
                raise ApiError(400, f"{name}: {problem}. Omit it, or ask for another model.")
    return targets


def by_rendezvous(targets: Sequence[Target], conversation: bytes) -> list[Target]:
    """Weighted rendezvous hashing: every process gets the same order, and losing a target moves only its own share."""

    def score(target: Target) -> float:
        digest = hashlib.blake2b(target.name.encode(), digest_size=6, key=conversation).digest()
        return target.weight / math.log((int.from_bytes(digest) + 0.5) / 2**48)

    return sorted(targets, key=score)


def is_in_tool_loop(outline: Outline) -> bool:
    for message in reversed(outline.messages):
        if message.role == "assistant":
            return message is outline.messages[-1]
        if message.traits & m.RESULT:
            return True
    return False
