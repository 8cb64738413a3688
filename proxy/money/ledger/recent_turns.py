"""The last few turns of each thread, as digests, from which any process can tell whether the next one missed.

A healthy turn is stored and never compared: no stored count would make it a miss.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

import msgspec
from msgspec import Struct

from proxy.config.schema import MB
from proxy.money.cache import predecessor
from proxy.money.cache.diagnose import diagnose
from proxy.money.cache.fingerprint import Fingerprint
from proxy.money.ledger.database import Database
from proxy.money.ledger.rows import Miss, Row, clean
from proxy.money.prices import Price
from proxy.money.units import DAY, micros

TABLES = (
    """CREATE TABLE turns (thread BIGINT NOT NULL, slot BIGINT NOT NULL, id TEXT NOT NULL, at BIGINT NOT NULL,
        answered_at BIGINT NOT NULL, cached BIGINT NOT NULL, has_tools BIGINT NOT NULL, size BIGINT NOT NULL,
        digests BLOB NOT NULL, PRIMARY KEY (thread, slot))""",
    "CREATE INDEX turns_by_time ON turns (at, size)",
    # Providers that report reads alone, and have reported one.
    "CREATE TABLE caching_providers (provider TEXT PRIMARY KEY) WITHOUT ROWID",
)
_COLUMNS = ("id", "at", "answered_at", "cached", "has_tools")
_REPLACE = "ON CONFLICT (thread, slot) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in (*_COLUMNS, "size", "digests")
)
_SLOTS = 8  # room for the side calls and retries between two turns
_ALL_SLOTS = frozenset(range(_SLOTS))
_LIFETIME = 7 * DAY
_MOST_BYTES = 64 * MB
_LONGEST_WHERE = 300
_ANOTHER_WRITERS_DELAY = micros(0.7)  # a batch's interval, and time to write it

_SLOT, _ID, _AT = map(attrgetter, ("slot", "id", "at"))
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Fingerprint).decode


class _Kept(Struct, gc=False):
    slot: int
    id: str
    at: int
    answered_at: int
    cached: int  # the tokens that it left in the cache
    has_tools: int
    turn: Fingerprint | None = None  # once it has been loaded, or if it is new
    is_new: bool = False


def find_misses(db: Database, rows: Sequence[Row]) -> None:
    """Set `miss` on each row that missed, and keep its turn for the next."""
    if not (turns := [(row, row.fingerprint) for row in rows if row.fingerprint is not None]):
        return
    threads = _load(db, {turn.thread for _, turn in turns})
    reading: set[str] = set()
    recently = micros(time.time()) - _ANOTHER_WRITERS_DELAY
    for row, turn in turns:
        kept, first, last = threads[turn.thread], row.bill.first, row.bill.last
        if row.bill.price is None or (not turn.has_tools and any(old.has_tools for old in kept)):
            continue  # never answered, or a hook or another call on the side
        if turn.is_automatic and first.cache_read and turn.provider not in reading:
            reading.add(turn.provider)
            db.insert("caching_providers", [(turn.provider,)], "ON CONFLICT DO NOTHING")
        if first.may_have_missed:
            row.waits = row.can_wait and row.at > recently
            row.miss = None if row.waits else _find_miss(db, row, turn, kept, row.bill.price)
        _keep(row, turn, kept, last.prompt if turn.is_automatic else last.cache_read + last.cache_write)
    _save(db, threads)


def prune(db: Database, before: int) -> None:
    ((newest, size),) = db.query("SELECT MAX(at), SUM(size) FROM turns")
    if newest is None:
        return
    before = max(before, newest - _LIFETIME)
    if size > _MOST_BYTES:
        newer = "SELECT at, SUM(size) OVER (ORDER BY at DESC) AS size FROM turns"
        ((last_to_go,),) = db.query(f"SELECT MAX(at) FROM ({newer}) AS newer WHERE size > ?", (_MOST_BYTES,))
        before = max(before, last_to_go + 1)
    db.execute("DELETE FROM turns WHERE at < ?", (before,))


def _load(db: Database, names: set[int]) -> defaultdict[int, list[_Kept]]:
    # Padded to a power of two, so that few statements need preparing.
    padded = [*names, *[0] * ((1 << (len(names) - 1).bit_length()) - len(names))]
    sql = f"SELECT thread, slot, {', '.join(_COLUMNS)} FROM turns WHERE thread IN ({','.join('?' * len(padded))})"
    threads: defaultdict[int, list[_Kept]] = defaultdict(list)
    for found in db.query(sql, padded):
        threads[found[0]].append(_Kept(*found[1:]))
    return threads


def _find_miss(db: Database, row: Row, turn: Fingerprint, kept: list[_Kept], price: Price) -> Miss | None:
    first = row.bill.first
    if not any(first.lost(old.cached) for old in kept):
        return None
    # An entry can be read only once its writer's answer has begun.
    earlier = [
        old for old in kept if old.answered_at <= row.at and old.has_tools == turn.has_tools and old.id != row.id
    ]
    if not earlier:
        return None
    earlier.sort(key=_AT, reverse=True)
    turns = _read_turns(db, turn.thread, earlier)
    chosen = predecessor.choose(turns, turn, is_whole_thread=len(kept) < _SLOTS)
    if chosen is None or not (tokens := first.lost(earlier[chosen].cached)):
        return None
    before = turns[chosen]
    if before.is_automatic and not db.query("SELECT 1 FROM caching_providers WHERE provider = ?", (before.provider,)):
        return None
    # A heal that only withholds an edit leaves no reason code in the plan.
    heals = [f"healed-{labels[0]}" for counter, labels, _ in row.events if counter == "heals" and labels[1] == "healed"]
    turn = msgspec.structs.replace(turn, reasons=(*heals, *turn.reasons))
    cause, by, where = diagnose(before, turn, (row.at - earlier[chosen].at) / 1e6)
    return Miss(cause, by, clean(where, _LONGEST_WHERE), tokens, price.lost(tokens, first))


def _read_turns(db: Database, thread: int, kept: Sequence[_Kept]) -> list[Fingerprint]:
    if any(old.turn is None for old in kept):
        stored = dict(db.query("SELECT slot, digests FROM turns WHERE thread = ?", (thread,)))
        for old in kept:
            old.turn = old.turn or _decode(stored[old.slot])
    return [old.turn for old in kept if old.turn]


def _keep(row: Row, turn: Fingerprint, kept: list[_Kept], cached: int) -> None:
    """A turn that left nothing is kept only to stop the next from being held to an older one."""
    if not (cached or kept) or row.id in map(_ID, kept):
        return
    if len(kept) < _SLOTS:
        slot = min(_ALL_SLOTS.difference(map(_SLOT, kept)))
    else:
        kept.sort(key=_AT, reverse=True)
        slot = kept.pop().slot
    answered_at = row.at + micros(row.first_byte or 0)
    kept.append(_Kept(slot, row.id, row.at, answered_at, cached, int(turn.has_tools), turn, is_new=True))


def _save(db: Database, threads: dict[int, list[_Kept]]) -> None:
    new = [(thread, one, _encode(one.turn)) for thread, kept in threads.items() for one in kept if one.is_new]
    values = [
        (thread, one.slot, one.id, one.at, one.answered_at, one.cached, one.has_tools, len(digests), digests)
        for thread, one, digests in new
    ]
    db.insert("turns", values, _REPLACE)
