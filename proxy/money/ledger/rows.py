"""A finished request on its way into the ledger."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from proxy.messages.stream.usage import Spend
from proxy.money.prices import Prices

LONGEST_NAME = 200
LONGEST_MODEL = 100


def clean(text: str, longest: int = LONGEST_NAME) -> str:
    """Text from outside, cut short, and without what a database, an encoder or a terminal would trip on."""
    text = text[:longest]
    return text if text.isprintable() else "".join(c if c.isprintable() else "\ufffd" for c in text)


class Charge(Struct, gc=False):
    """One pass of one model."""

    provider: str
    model: str
    role: str  # executor or advisor
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost: int = 0
    is_own: bool = False  # on the caller's own credential


class Miss(Struct, gc=False):
    cause: str
    by: str
    where: str
    lost_tokens: int
    lost: int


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
    charges: Sequence[Charge] = ()
    upstream_ids: Sequence[str] = ()
    events: Sequence[tuple[str, tuple[str, ...], int]] = ()  # the record's counts
    entry: bytes = b"{}"  # what `/api/requests` shows, but for the miss
    # What the diagnosis of a cache miss reads, and what it sets.
    turn: Any = None
    spends: Sequence[Spend] = ()
    first_byte: float | None = None
    prices: Prices | None = None
    can_wait: bool = False
    waits: bool = False  # for the next batch, since another process may still be writing the turn before it
    miss: Miss | None = None
