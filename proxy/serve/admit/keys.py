"""Who is calling, on whose credential, and which other paths they may reach."""

import hashlib
import re
import time
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote

from msgspec import Struct

from proxy.config.people import settings_of
from proxy.messages.errors import DO_NOT_RETRY, ApiError
from proxy.messages.outline.model import Outline
from proxy.messages.wire.headers import Caller
from proxy.money.units import clean
from proxy.routing.policy.precedent import Precedent
from proxy.routing.providers.base import COUNT_TOKENS, MESSAGES
from proxy.routing.table import UNLIMITED, RoutingTable, Scope
from proxy.serve.admit.issuers import Issuers
from proxy.serve.admit.tokens import BadTokenError, Token, read_token

CREDENTIAL_REPLACED = "caller-credential-replaced"
_NO_KEY = "This proxy needs one of its own client keys, in x-api-key, Authorization: Bearer or seamline-key."
_NO_ISSUER = "A JWT counts as one if its issuer (iss) and audience (aud) are those in the proxy's config."
# This allows one for each header, so that a stranger cannot make a request cost many signature checks.
_MOST_TOKENS = 3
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
    address: str
    may_inject: bool  # neither the key nor the client has declined tool search
    tokens: "Tokens | None" = None
    refusal: str = _NO_KEY  # why it has no scope
    lapsed: Scope | None = None  # whose revoked key or expired token it gave, to record the refusal under
    toolless_precedent: Precedent | None = None  # requests with tools keep theirs with their outline
    small_outline: Outline | None = None  # of the connection's last small request


class Tokens(NamedTuple):
    """The JWTs among a caller's credentials. The first that is good counts, and else the key that follows them."""

    given: list[Token]
    key: Scope | None


def identify(table: RoutingTable, caller: Caller, address: str, dropped: Mapping[bytes, Scope]) -> Identity:
    """A caller who gave tokens has no scope before `judge_tokens`. `dropped` has former keys, by their digests."""
    session, agent, user_agent, parent, state = [caller.named.get(name, b"").decode(errors="replace") for name in _KEPT]
    session, agent, user_agent = clean(session), clean(agent), clean(user_agent)
    who = Identity(table, caller, None, 0, session, agent, user_agent, parent, state, address, True)
    _give_scope(who, _take_key(who, dropped) if table.needs_key else UNLIMITED)
    return who


def _give_scope(who: Identity, scope: Scope | None) -> None:
    who.scope, who.owner = scope, hash((scope and scope.name) or tuple(who.caller.credentials))
    has_declined = who.caller.named.get(b"seamline-tool-search", b"").lower() == b"off"
    who.may_inject = (scope or UNLIMITED).key.tool_search and not has_declined


def _take_key(who: Identity, dropped: Mapping[bytes, Scope]) -> Scope | None:
    """Take all that is ours out of the caller's headers. Only digests are compared, so timing tells nothing."""
    table, caller = who.table, who.caller
    named = caller.named.get(b"seamline-key")
    found, tokens = None, []
    for credential in dict.fromkeys((named, *caller.credentials) if named else caller.credentials):
        digest = hashlib.sha256(credential).digest()
        if (scope := table.scopes.get(digest)) is not None:
            found = found or scope
        elif (former := dropped.get(digest)) is not None:
            who.lapsed, who.refusal = former, f'The key "{former.name}" was revoked or rotated. Ask for a new one.'
        elif table.config.issuers and (token := read_token(table.config, credential)) is not None:
            tokens += [] if found else [token]
        else:
            continue
        caller.withhold(credential)
    if tokens:
        who.tokens = Tokens(tokens[:_MOST_TOKENS], found)
        return None
    return found


async def judge_tokens(who: Identity, tokens: Tokens, issuers: Issuers) -> None:
    """Give the caller the scope that its tokens earn at this moment, or else the reason for none."""
    for token in tokens.given:
        try:
            person = await issuers.holder_of(token, who.table.config.issuers[token.issuer])
        except BadTokenError as error:
            who.lapsed, who.refusal = None, f'The token from "{token.issuer}" {error}.'
        except ApiError:
            if tokens.key is None:
                raise
        else:
            scope = who.table.person(person.name, person.team)
            if time.time() < person.expires_at:
                return _give_scope(who, scope)
            who.lapsed, who.refusal = scope, f'The token from "{token.issuer}" has expired. Sign in again.'
    return _give_scope(who, tokens.key)


def check_key(who: Identity, is_traffic: bool = True) -> None:
    """Raise unless the caller's key is good now. Only traffic needs a credential beside `own_credential`."""
    scope = who.scope
    if scope is None:
        is_unknown = who.refusal is _NO_KEY and who.table.config.issuers
        raise _refusal(f"{_NO_KEY} {_NO_ISSUER}" if is_unknown else who.refusal)
    key = scope.key
    if key.disabled:
        raise _refusal(f"{_called(scope)} is disabled. Ask the gateway's operator.")
    if key.expires is not None and time.time() >= scope.expires_at:
        raise _refusal(f"{_called(scope)} expired on {key.expires}. Ask for a new one.")
    if key.own_credential and is_traffic and not who.caller.credentials:
        raise _refusal(
            f"{_called(scope)} works beside your own Claude login or API key, and none came. Set "
            'ANTHROPIC_CUSTOM_HEADERS="seamline-key: KEY", and take the key out of ANTHROPIC_API_KEY and '
            "ANTHROPIC_AUTH_TOKEN."
        )


def _called(scope: Scope) -> str:
    """What a 401 calls this scope. It leaves out a person's name, which is a claim of their token."""
    return f'Your access through "{scope.issuer}"' if scope.issuer else f'The key "{scope.name}"'


def check_path(method: str, path: str, scope: Scope, table: RoutingTable, *, on_own_credential: bool) -> None:
    """Raise unless the key may reach this relayed path, read as the most forgiving server would read it."""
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
    config = table.config
    names = [name for name in config.keys if name != scope.name] + [f"{issuer}:" for issuer in config.issuers]
    others = [key for name in names if (key := settings_of(config, name)) and not key.own_credential]
    return any(fnmatchcase(path, glob) or glob.startswith(path) for key in others for glob in key.paths or ())


def not_served(path: str, globs: tuple[str, ...] | None = None) -> ApiError:
    hint = _BASE_URL_HINTS.get(path) or (f" This key may reach {', '.join(globs)}." if globs else "")
    return ApiError(404, f"Seamline does not serve {path[:100]} with this config.{hint}")


def _refusal(message: str) -> ApiError:
    return ApiError(401, message, headers=DO_NOT_RETRY)
