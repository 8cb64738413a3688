"""A finished request on its way into the ledger."""

from collections.abc import Sequence

from msgspec import Struct, field

from proxy.money.bills import Bill
from proxy.money.cache.fingerprint import Fingerprint
from proxy.money.cache.warmth import Note


class Miss(Struct, gc=False):
    cause: str
    by: str
    where: str
    lost_tokens: int
    lost: int
    outlived: int = 0  # when the turn before began, if its entry ran out and nothing else had changed


class Row(Struct, gc=False):
    at: int  # when the request began
    id: str
    key: str = ""
    team: str = ""
    session: str = ""
    agent: str = ""
    outcome: str = "ok"
    status: int = 200
    provider: str = ""  # with `model` and `is_own`, the one that answered
    model: str = ""
    is_own: bool = False
    bill: Bill = field(default_factory=Bill)
    upstream_ids: Sequence[str] = ()
    events: Sequence[tuple[str, tuple[str, ...], int]] = ()  # the record's counts
    entry: bytes = b"{}"  # what `/api/requests` shows, but for the miss
    # What the diagnosis of a cache miss reads, and what it sets.
    fingerprint: Fingerprint | None = None
    first_byte: float | None = None
    reasons: Sequence[str] = ()
    path: str = "/v1/messages"
    is_renewal: bool = False
    is_side_call: bool = False
    note: Note | None = None
    can_wait: bool = False
    # The row waits for the next batch, since another process may still be writing the turn before it.
    waits: bool = False
    miss: Miss | None = None
    saved_by_renewals: int = 0  # both are gross
    saved_by_markers: int = 0
