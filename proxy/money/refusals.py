"""What a caller is told when a budget is spent or reserved."""

from datetime import datetime

from proxy.messages.errors import Limited, whole_seconds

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


def budget_spent(owner: str, usd: float, period: str, resets: datetime, now: float) -> Limited:
    """`owner` is a key or a team in words, such as `team "search"`."""
    reset = str(int(resets.timestamp()))
    headers = {
        "retry-after": whole_seconds(resets.timestamp() - now),
        _UNIFIED + "reset": reset,
        _UNIFIED + "overage-reset": reset,
        _UNIFIED + "overage-period": _ADJECTIVES[period],
    }
    message = (
        f"The {owner} has spent its {_ADJECTIVES[period]} budget of {_money(usd)}. "
        f"It resets on {resets:%Y-%m-%d} at 00:00 UTC; the gateway's operator can raise it sooner."
    )
    return Limited("budget", message, _SPENT | headers, "billing_error")


def session_spent(key: str, usd: float) -> Limited:
    message = (
        f'This session has spent the session budget of {_money(usd)} that the key "{key}" allows. '
        "It does not reset: start a new session, or ask the gateway's operator to raise it."
    )
    return Limited("session-budget", message, _SPENT, "billing_error")


def budget_reserved(owner: str, usd: float, *, is_session: bool) -> Limited:
    message = (
        f"The rest of the {'session ' if is_session else ''}budget of {_money(usd)} for the {owner} is reserved "
        "by requests that are still running. Try again when they end."
    )
    return Limited("reserved", message, {"retry-after": whole_seconds(_RESERVED_SECONDS)})


def _money(usd: float) -> str:
    return f"${usd:,.2f}" if round(usd, 2) == usd else f"${usd:,.9f}".rstrip("0")
