"""JWTs from a company's identity provider: whose they are, and whether they let their holder in. No I/O."""

import base64
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from proxy.config.schema import Config, Issuer
from proxy.messages.wire.text import read_object
from proxy.money.units import LONGEST_NAME

if TYPE_CHECKING:
    from jwt import PyJWK

_SHAPE = re.compile(rb"([\w=-]*)\.([\w=-]+)\..*")
_CLOCK_SECONDS = 60  # how far ahead the issuer's clock may be


class BadTokenError(Exception):
    """Says why, as the end of a sentence about the token. It quotes no claim's value."""


class Person(NamedTuple):
    name: str  # ISSUER:NAME
    team: str | None
    expires_at: float


@dataclass(slots=True)
class Token:
    """A JWT that names a configured issuer and its audience. Nothing in it is believed before `verify`."""

    issuer: str
    kid: str | None
    text: bytes = field(repr=False)
    # The result is kept, so that a connection's next request skips the signature check.
    verified: "tuple[PyJWK, Person] | None" = None


def read_token(config: Config, credential: bytes) -> Token | None:
    """It is read leniently, since even a damaged token of ours must be kept from going upstream."""
    if (parts := _SHAPE.fullmatch(credential)) is None:
        return None
    claims = _segment(parts[2])
    for name, issuer in config.issuers.items():
        if claims.get("iss") == issuer.issuer and _holds(claims.get("aud"), issuer.audience):
            kid = _segment(parts[1]).get("kid")
            return Token(name, kid if isinstance(kid, str) else None, credential)
    return None


def verify(token: Token, issuer: Issuer, key: "PyJWK") -> Person:
    """The token's holder, or `BadTokenError`. The caller judges the expiry, at each request."""
    if token.verified is None or token.verified[0] is not key:
        token.verified = key, _holder(token.issuer, issuer, _signed_claims(token, issuer, key))
    return token.verified[1]


def _signed_claims(token: Token, issuer: Issuer, key: "PyJWK") -> dict[str, Any]:
    import jwt

    try:
        return jwt.decode(
            token.text,
            key.key,
            [key.algorithm_name],
            {"verify_exp": False, "verify_sub": False, "verify_jti": False},
            issuer=issuer.issuer,
            audience=issuer.audience,
            leeway=_CLOCK_SECONDS,
        )
    except jwt.ImmatureSignatureError:
        raise BadTokenError("is not valid yet. Check the clocks") from None
    except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError):
        raise BadTokenError("does not have the issuer's signature") from None
    except (jwt.PyJWTError, TypeError, ValueError, OverflowError):
        raise BadTokenError("is malformed") from None


def _holder(prefix: str, issuer: Issuer, claims: dict[str, Any]) -> Person:
    expires_at = claims.get("exp")
    if isinstance(expires_at, bool) or not isinstance(expires_at, int | float):
        raise BadTokenError("has no expiry, as a number in exp")
    for claim, wanted in (issuer.require or {}).items():
        if not _holds(claims.get(claim), wanted):
            raise BadTokenError(f'lacks the value that is required of the claim "{claim}"')
    name = claims.get(issuer.name_claim)
    if not _is_name(name) or len(f"{prefix}:{name}") > LONGEST_NAME:
        raise BadTokenError(f'has no short, printable name in the claim "{issuer.name_claim}"')
    # Some issuers write the boolean as text.
    if issuer.name_claim == "email" and claims.get("email_verified") in (False, "false", "False"):
        raise BadTokenError("has an email address that is not verified")
    team = claims.get(issuer.team_claim) if issuer.team_claim else None
    return Person(f"{prefix}:{name}", team if _is_name(team) else None, expires_at)


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value.isprintable() and bool(value.strip()) and len(value) <= LONGEST_NAME


def _holds(claim: object, wanted: str | bool) -> bool:
    """Types are compared too, since Python takes 1 for true."""
    values = claim if isinstance(claim, list) else [claim]
    return any(type(value) is type(wanted) and value == wanted for value in values)


def _segment(text: bytes) -> dict[str, Any]:
    try:
        return read_object(base64.urlsafe_b64decode(text + b"==")) or {}
    except ValueError:
        return {}
