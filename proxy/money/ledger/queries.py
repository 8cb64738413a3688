"""A report's parameters, as a user wrote them: checked, and turned into conditions whose values are all bound."""

from collections.abc import Mapping
from datetime import UTC, date, datetime
from typing import Any

from proxy.messages.errors import ApiError
from proxy.money.units import DAY, clean, micros

Query = Mapping[str, str]
SPAN = ("since", "until")
NEVER = 100_000_000 * DAY
LARGEST_PAGE = 1000
_USUAL_PAGE = 100


class Where:
    def __init__(self, *fixed: str) -> None:
        self._tests = list(fixed)
        self.values: list[Any] = []

    def add(self, test: str, *values: Any) -> None:
        self._tests.append(test)
        self.values += values

    def match(self, query: Query, *names: str) -> None:
        for name in names:
            if name in query:
                self.add(f"{name} = ?", clean(query[name]))

    def match_in_requests(self, query: Query, *names: str) -> None:
        self.match(query, *names)
        if query.get("session"):
            self.add("session <> ''")  # SQLite uses a partial index only if its condition is spelled out

    def __str__(self) -> str:
        return " AND ".join(self._tests)


def allow(query: Query, *names: str) -> None:
    for name in query:
        if name not in names:
            raise ApiError(400, f'Unknown parameter "{clean(name, 40)}". Use {", ".join(names)}.')


def grouped_by(query: Query, *allowed: str) -> list[str]:
    by = list(dict.fromkeys(filter(None, map(str.strip, query.get("by", "").split(",")))))
    for name in by:
        if name not in allowed:
            raise ApiError(400, f'by: "{clean(name, 40)}" is not one of {", ".join(allowed)}.')
    return by


def flag(query: Query, name: str) -> bool:
    if query.get(name, "false") not in ("true", "false"):
        raise ApiError(400, f"{name}: must be true or false.")
    return query.get(name) == "true"


def page_size(query: Query) -> int:
    limit = query.get("limit", str(_USUAL_PAGE))
    if not (limit.isdecimal() and len(limit) < 10):
        raise ApiError(400, f"limit: must be a whole number. A page has at most {LARGEST_PAGE} rows.")
    return min(int(limit), LARGEST_PAGE)


def span(query: Query) -> tuple[int, int]:
    since = _time("since", query["since"]) if query.get("since") else 0
    until = _time("until", query["until"]) if query.get("until") else NEVER
    if since > until:
        raise ApiError(400, "since: is later than until.")
    return since, until


def _time(name: str, text: str) -> int:
    """Read a bound of a span. A date includes its whole day, and a time without an offset is in UTC."""
    problem = f"{name}: must be a date or a time, such as 2026-12-01 or 2026-12-01T15:00:00Z."
    if len(text) <= len("2026-12-01"):
        return start_of_day(text, problem) + (DAY if name == "until" else 0)
    try:
        # In a query string, an offset's unescaped plus sign arrives as a space.
        parsed = datetime.fromisoformat(text[:11] + text[11:].replace(" ", "+"))
    except ValueError:
        raise ApiError(400, problem) from None
    return max(micros(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()), 0)


def start_of_day(text: str, problem: str) -> int:
    try:
        return (date.fromisoformat(text) - date(1970, 1, 1)).days * DAY
    except ValueError:
        raise ApiError(400, problem) from None
