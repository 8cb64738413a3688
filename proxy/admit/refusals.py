"""What a caller is told at a limit. Claude Code prints the message, and retries or not as the headers say."""

import math
from datetime import datetime

from proxy.errors import ApiError

_ADJECTIVES = {"day": "daily", "week": "weekly", "month": "monthly"}
_UNIFIED = "anthropic-ratelimit-unified-"
# With these, a subscriber sees our message alone. `representative-claim` would replace it with Claude Code's own.
_SPENT = {
    "x-should-retry": "false",
    _UNIFIED + "status": "rejected",
    _UNIFIED + "overage-utilization": "1",
    _UNIFIED + "overage-surpassed-threshold": "1",
    _UNIFIED + "overage-disabled-reason": "org_spend_cap_reached",
}
_RESERVED_SECONDS = 2


class Limited(ApiError):
    def __init__(self, limit: str, message: str, headers: dict[str, str], kind: str | None = None) -> None:
        super().__init__(
            429, message, kind=kind, headers=[(name.encode(), text.encode()) for name, text in headers.items()]
        )
        self.limit = limit


def budget_spent(key: str, usd: float, period: str, resets: datetime, now: float) -> Limited:
    reset = str(int(resets.timestamp()))
    headers = {
        "retry-after": _whole(resets.timestamp() - now),
        _UNIFIED + "reset": reset,
        _UNIFIED + "overage-reset": reset,
        _UNIFIED + "overage-period": _ADJECTIVES[period],
    }
    message = (
        f'The key "{key}" has spent its {_ADJECTIVES[period]} budget of {_money(usd)}. '
        f"It resets on {resets:%Y-%m-%d} at 00:00 UTC; the gateway's operator can raise it sooner."
    )
    return Limited("budget", message, _SPENT | headers, "billing_error")


def session_spent(key: str, usd: float) -> Limited:
    message = (
        f'This session has spent the session budget of {_money(usd)} that the key "{key}" allows. '
        "It does not reset: start a new session, or ask the gateway's operator to raise it."
    )
    return Limited("session-budget", message, _SPENT, "billing_error")


def budget_reserved(key: str, usd: float, *, is_session: bool) -> Limited:
    message = (
        f'The rest of the {"session " if is_session else ""}budget of {_money(usd)} for the key "{key}" is reserved '
        "by requests that are still running. Try again when they end."
    )
    return Limited("reserved", message, {"retry-after": _whole(_RESERVED_SECONDS)})


def too_fast(key: str, limit: str, amount: int, seconds: float) -> Limited:
    what = "requests at once" if limit == "streams" else f"{limit} a minute"
    message = f'The key "{key}" has reached its limit of {amount:,} {what}. Try again in {_whole(seconds)} s.'
    return Limited(limit, message, {"retry-after": _whole(seconds)})


def _whole(seconds: float) -> str:
    return str(max(math.ceil(seconds), 1))


def _money(usd: float) -> str:
    return f"${usd:,.2f}" if round(usd, 2) == usd else f"${usd:,.9f}".rstrip("0")
