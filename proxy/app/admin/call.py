"""One call to the management API, as its handlers see it."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from proxy.app.edits.store import Edit
from proxy.messages.errors import ApiError
from proxy.messages.wire.headers import JSON, Headers
from proxy.messages.wire.splice import encode
from proxy.messages.wire.text import read_object
from proxy.serve.body import read_body
from proxy.serve.exchange import Exchange


class EditConfig(Protocol):
    async def __call__(self, edit: Edit, key: str | None = None) -> None:
        """`key` names the client key that the edit changes, if it changes one."""


class Page(NamedTuple):
    """An answer that is not a 200 of JSON."""

    body: bytes
    headers: Headers = JSON
    status: int = 200

    @classmethod
    def created(cls, value: Any) -> "Page":
        return cls(encode(value), JSON, 201)


class Call:
    def __init__(self, exchange: Exchange, name: str, edit_config: EditConfig) -> None:
        """`name` is the last part of the path, where the route has one."""
        self.exchange, self.runtime, self.name, self.edit_config = exchange, exchange.runtime, name, edit_config
        self.method, self.headers = exchange.request.method, exchange.request.headers
        self.query = dict(exchange.request.query)

    def refuse_query(self) -> None:
        if self.query:
            raise ApiError(400, f"{next(iter(self.query))[:100]}: unknown parameter. This route takes none.")

    def refuse_repeats(self) -> None:
        """Refuse a parameter that is given twice, since using one of the two would give a wrong figure."""
        for name, times in Counter(name for name, _ in self.exchange.request.query.items()).items():
            if times > 1:
                raise ApiError(400, f"{name[:100]}: is given {times} times. Give it once.")

    async def body(self) -> dict[str, Any]:
        body = read_object(await read_body(self.exchange))
        if body is None:
            raise ApiError(400, "The body must be a JSON object.")
        return body


Handler = Callable[[Call], Awaitable[Any]]
"""Gives a `Page`, or a value to send as JSON."""
