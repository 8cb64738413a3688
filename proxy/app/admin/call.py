"""One call to the management API, as its handlers see it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from proxy.app.edits.store import Edit
from proxy.messages.errors import ApiError
from proxy.messages.wire.headers import JSON, Headers
from proxy.messages.wire.text import read_object
from proxy.money.ledger.database import Database, LedgerError
from proxy.serve.body import read_body
from proxy.serve.exchange import Exchange

Role = Literal["admin", "viewer", "key"]
_Shown = TypeVar("_Shown")
_LEDGER_SECONDS = 3


class EditConfig(Protocol):
    async def __call__(self, edit: Edit, key: str | None = None) -> None:
        """`key` names the client key that the edit changes, if it changes one."""


class Page(NamedTuple):
    """An answer that is not a 200 of JSON."""

    body: bytes
    headers: Headers = JSON
    status: int = 200


class Call:
    def __init__(self, exchange: Exchange, name: str, edit_config: EditConfig, role: Role) -> None:
        """`name` is the key or provider that the path names, if any."""
        self.exchange, self.runtime, self.name, self.edit_config = exchange, exchange.runtime, name, edit_config
        self.method, self.headers = exchange.request.method, exchange.request.headers
        self.query, self.role = dict(exchange.request.query), role
        if role == "key":  # whatever a client key asks, it is shown its own rows alone
            self.query["key"] = exchange.scope.name

    def refuse_query(self) -> None:
        for name in filter(self._is_callers, self.query):
            raise ApiError(400, f"{name[:100]}: unknown parameter. This route takes none.")

    def refuse_repeats(self) -> None:
        """Refuse a parameter that is given twice, since using one of the two would give a wrong figure."""
        for name, times in Counter(name for name, _ in self.exchange.request.query.items()).items():
            if times > 1 and self._is_callers(name):
                raise ApiError(400, f"{name[:100]}: is given {times} times. Give it once.")

    async def body(self) -> dict[str, Any]:
        body = read_object(await read_body(self.exchange))
        if body is None:
            raise ApiError(400, "The body must be a JSON object.")
        return body

    async def read_ledger(self, report: Callable[[Database], _Shown]) -> _Shown:
        recorder = self.runtime.recorder
        recorder.flush()
        try:
            return await recorder.ledger.read(report)
        except LedgerError as error:
            raise ApiError(503, f"The ledger cannot be read: {error}") from None

    async def with_spend(self, show: Callable[[Database | None], _Shown]) -> _Shown:
        """`show` gets no ledger if that is down, so that keys can still be seen and managed."""
        recorder = self.runtime.recorder
        recorder.flush()
        try:
            async with asyncio.timeout(_LEDGER_SECONDS):
                return await recorder.ledger.read(show)
        except (LedgerError, TimeoutError):
            return show(None)

    def _is_callers(self, parameter: str) -> bool:
        """Whether the parameter is as the caller sent it. A client key's `key` is set here instead."""
        return parameter != "key" or self.role != "key"


Handler = Callable[[Call], Awaitable[Any]]
"""Gives a `Page`, or a value to send as JSON."""
