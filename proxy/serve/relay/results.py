"""How an upstream request can end. Whatever the result, what it used is in the request's record already."""

from collections.abc import Mapping

from msgspec import Struct

from proxy.messages.errors import ApiError, read_error
from proxy.messages.wire.headers import JSON, Headers
from proxy.net.upstream import UpstreamError

_OUT_OF_MONEY = ("Your credit balance is too low", "You have reached your specified")
_SPEND_CAPS = ("spend_limit_reached", "insufficient_quota")


class Completed(Struct, frozen=True, gc=False):
    """The client has been given a whole answer."""


class Paused(Struct, frozen=True, gc=False):
    """The upstream paused the turn, and its ending is held back."""


class WantsAdvice(Struct, frozen=True, gc=False):
    """The model called the proxy's Advisor, and its ending is held back."""


class Failure(Struct, gc=False):
    provider: str
    status: int
    headers: Headers
    body: bytes  # in the API's envelope, unless the upstream chose otherwise
    cause: str = ""  # connect, timeout, cut, auth or error-event; nothing if the status says it
    event: bytes = b""  # the `error` event as it came
    reasons: list[str] | None = None  # what was changed in the request that met it

    @property
    def usefulness(self) -> tuple[bool, bool]:
        """An error that a client retries only delays its work. Then the upstream's own words beat ours."""
        return self.status in (408, 409, 429) or self.status >= 500, isinstance(self, Refused)


class Refused(Failure, gc=False):
    """The upstream's own error, as a status or as an event."""

    is_queued: bool = False  # a queue has taken it in, so it may be waited out

    def will_pass(self, headers: Mapping[bytes, bytes]) -> bool:
        """Whether it is a rate limit, and not a cap on spend. `headers` are as the upstream sent them."""
        if self.status != 429 or headers.get(b"x-should-retry", b"").lower() == b"false":
            return False
        error = read_error(self.body)
        is_cap = error.kind == "billing_error" or (error.code or "").endswith(_SPEND_CAPS)
        return not is_cap and not error.message.startswith(_OUT_OF_MONEY)

    @property
    def is_out_of_money(self) -> bool:
        """Anthropic says so with a 400. Only the start counts, since the rest of an error may quote the request."""
        return self.status == 400 and read_error(self.body).message.startswith(_OUT_OF_MONEY)


class Broken(Failure, gc=False):
    """The upstream could not be reached, fell silent or broke off. The error is in Seamline's words."""

    @classmethod
    def by(cls, provider: str, problem: UpstreamError) -> "Broken":
        error = ApiError(504 if problem.cause == "timeout" else 502, f'The provider "{provider}" {problem}.')
        return cls(provider, error.status, JSON, error.body, problem.cause)


Result = Completed | Paused | WantsAdvice | Refused | Broken
COMPLETED, PAUSED, WANTS_ADVICE = Completed(), Paused(), WantsAdvice()
