"""Who is calling, on whose credential, and which other paths they may reach."""

import hashlib
import re
import time
from fnmatch import fnmatchcase
from urllib.parse import unquote

from msgspec import Struct

from proxy.messages.errors import DO_NOT_RETRY, ApiError
from proxy.messages.outline.model import Outline
from proxy.messages.wire.headers import Caller
from proxy.money.units import clean
from proxy.routing.policy.precedent import Precedent
from proxy.routing.providers.base import COUNT_TOKENS, MESSAGES
from proxy.routing.table import UNLIMITED, RoutingTable, Scope

CREDENTIAL_REPLACED = "caller-credential-replaced"
_BASE_URL_HINTS = {"/messages": " Add /v1 to the base URL.", "/v1/v1/messages": " Take /v1 off the base URL."}
_KEPT = (b"x-claude-code-session-id", b"x-claude-code-agent-id", b"user-agent", b"traceparent", b"tracestate")
_LISTINGS = ("/v1/files", f"{MESSAGES}/batches")
_SEGMENT_END = re.compile(r"[/\\]|;[^/]*")


class Identity(Struct, gc=False):
    """All that follows from a request's headers under one config. A connection's next request mostly repeats them."""

    table: RoutingTable
    caller: Caller
    scope: Scope | None  # none if a key is needed, and it gave none that is known
    owner: int  # tells callers apart within this process, also where there are no keys
    session: str
    agent: str
    user_agent: str
    traceparent: str
    tracestate: str
    may_inject: bool  # neither the key nor the client has declined tool search
    toolless_precedent: Precedent | None = None  # requests with tools keep theirs with their outline
    small_outline: Outline | None = None  # of the connection's last small request


def identify(table: RoutingTable, caller: Caller) -> Identity:
    scope = _take_key(table, caller) if table.needs_key else UNLIMITED
    owner = hash((scope and scope.name) or tuple(caller.credentials))
    session, agent, user_agent, parent, state = [caller.named.get(name, b"").decode(errors="replace") for name in _KEPT]
    may_inject = (scope or UNLIMITED).key.tool_search and caller.named.get(
        b"seamline-tool-search", b""
    ).lower() != b"off"
    session, agent, user_agent = clean(session), clean(agent), clean(user_agent)
    return Identity(table, caller, scope, owner, session, agent, user_agent, parent, state, may_inject)


def _take_key(table: RoutingTable, caller: Caller) -> Scope | None:
    """The caller's key, which is taken out of its headers. Only digests are compared, so timing tells nothing."""
    named = caller.named.get(b"seamline-key")
    found = None
    for credential in (named, *caller.credentials) if named else tuple(caller.credentials):
        if (scope := table.scopes.get(hashlib.sha256(credential).digest())) is not None:
            caller.withhold(credential)
            found = found or scope
    return found


def check_key(scope: Scope | None, caller: Caller) -> None:
    if scope is None:
        raise _refusal(
            "This proxy needs one of its own client keys, in x-api-key, Authorization: Bearer or seamline-key."
        )
    if scope.key.expires is not None and time.time() >= scope.expires_at:
        raise _refusal(f'The key "{scope.name}" expired on {scope.key.expires}. Ask for a new one.')
    if scope.key.own_credential and not caller.credentials:
        raise _refusal(
            f'The key "{scope.name}" works beside your own Claude login or API key, and none came. Set '
            'ANTHROPIC_CUSTOM_HEADERS="seamline-key: KEY", and take the key out of ANTHROPIC_API_KEY and '
            "ANTHROPIC_AUTH_TOKEN."
        )


def check_path(method: str, path: str, scope: Scope, table: RoutingTable, *, on_own_credential: bool) -> None:
    """For a path that is relayed unread. It is judged as the most forgiving server would read it."""
    segments = [segment for segment in _SEGMENT_END.split(unquote(unquote(path))) if segment]
    if not {".", ".."}.isdisjoint(segments):
        raise ApiError(400, "A path may not have a dot segment.")
    globs = scope.key.paths
    is_listed = any(fnmatchcase(path, glob) for glob in globs or ())
    is_allowed = is_listed or (on_own_credential and globs is None and not scope.limits_models)
    plain = "/" + "/".join(segments).lower()
    is_guarded = plain in (MESSAGES, COUNT_TOKENS) or (
        plain.startswith(f"{MESSAGES}/") and (scope.limits_models or (scope.key.has_budget and not on_own_credential))
    )
    if not is_allowed or (scope is not UNLIMITED and is_guarded):
        raise not_served(path, globs)
    if method != "POST" and plain in _LISTINGS and not on_own_credential and _is_shared(plain, scope, table):
        message = f"Other keys use {plain} on the same account, so it cannot be listed. Keep the ids that you create."
        raise ApiError(403, message)


def _is_shared(path: str, scope: Scope, table: RoutingTable) -> bool:
    others = [key for name, key in table.config.keys.items() if name != scope.name and not key.own_credential]
    return any(fnmatchcase(path, glob) or glob.startswith(path) for key in others for glob in key.paths or ())


def not_served(path: str, globs: tuple[str, ...] | None = None) -> ApiError:
    hint = _BASE_URL_HINTS.get(path) or (f" This key may reach {', '.join(globs)}." if globs else "")
    return ApiError(404, f"Seamline does not serve {path[:100]} with this config.{hint}")


def _refusal(message: str) -> ApiError:
    return ApiError(401, message, headers=DO_NOT_RETRY)
