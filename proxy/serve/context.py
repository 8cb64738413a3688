"""What an upstream request is made on behalf of. It has no socket, so it need not be a client's request."""

from typing import Protocol

from proxy.messages.wire.headers import Caller
from proxy.money.prices import Prices
from proxy.net.pool import Pool
from proxy.observe.record import Record
from proxy.routing.table import RoutingTable, Scope
from proxy.serve.admit.capacity import Capacity, Lease
from proxy.serve.admit.limits import Ticket
from proxy.serve.relay.place import Place
from proxy.serve.relay.queues import Queues


class Timed(Protocol):
    def tick(self, now: float) -> None: ...


class Services(Protocol):
    """The parts of a worker that its upstream requests use."""

    table: RoutingTable
    prices: Prices
    pool: Pool
    in_flight: Capacity
    queues: Queues


class Context:
    """Who is calling, the config in force, the record and the claim on the key's limits."""

    __slots__ = (
        "_answer_room",
        "caller",
        "has_begun",
        "place",
        "record",
        "scope",
        "services",
        "table",
        "ticket",
        "timed",
    )

    def __init__(self, services: Services, caller: Caller, scope: Scope, record: Record) -> None:
        self.services, self.table, self.caller, self.scope, self.record = (
            services,
            services.table,
            caller,
            scope,
            record,
        )
        self.ticket: Ticket | None = None
        self.place: Place | None = None  # It has a place only if one of its targets has a queue.
        self.timed: list[Timed] = []  # These also get the ticks of the worker's clock.
        self.has_begun = False  # the client has part of its answer, which no budget cuts
        self._answer_room: Lease | None = None

    def hold_answer(self, size: int) -> bool:
        """Count so many bytes of the answer as being in memory. False if there is no room for them."""
        room = self._answer_room = self._answer_room or Lease(self.services.in_flight, self.record.owner)
        room.resize(size, by_force=True)
        return not room.is_crowding
