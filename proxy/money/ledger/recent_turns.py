"""The last few turns of each thread, as digests, from which any process can tell whether the next one missed.

A healthy turn is only stored. It is never compared, because its counts already show that it lost nothing.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter

import msgspec
from msgspec import Struct

from proxy.config.schema import MB
from proxy.money.bills import CacheUse
from proxy.money.cache import predecessor
from proxy.money.cache.diagnose import UNEXPLAINED, diagnose
from proxy.money.cache.fingerprint import Fingerprint
from proxy.money.ledger.database import Database
from proxy.money.ledger.rows import Miss, Row
from proxy.money.units import DAY, clean, micros

TABLES = (
    """CREATE TABLE turns (thread BIGINT NOT NULL, slot BIGINT NOT NULL, id TEXT NOT NULL, at BIGINT NOT NULL,
        answered_at BIGINT NOT NULL, cached BIGINT NOT NULL, has_tools BIGINT NOT NULL, size BIGINT NOT NULL,
        digests BLOB NOT NULL, PRIMARY KEY (thread, slot))""",
    "CREATE INDEX turns_by_time ON turns (at, size)",
    # This lists the providers that report only reads, once they have reported one.
    "CREATE TABLE caching_providers (provider TEXT PRIMARY KEY) WITHOUT ROWID",
)
_COLUMNS = ("id", "at", "answered_at", "cached", "has_tools")
_REPLACE = "ON CONFLICT (thread, slot) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in (*_COLUMNS, "size", "digests")
)
_SLOTS = 8  # room for the side calls and retries between two turns
_RECENT_THREADS = f"""SELECT thread FROM turns JOIN (SELECT at, id FROM requests
    WHERE session = ? AND session <> '' AND key = ? AND agent = ? AND at < ? ORDER BY at DESC LIMIT {_SLOTS})
    AS recent ON turns.at = recent.at AND turns.id = recent.id"""
_LAST_RENEWAL = """SELECT MAX(at) FROM requests WHERE session = ? AND session <> '' AND key = ? AND agent = ?
    AND at > ? AND at < ? AND requests = 0 AND entry IS NOT NULL AND outcome = 'ok'"""
_ALL_SLOTS = frozenset(range(_SLOTS))
_LIFETIME = 7 * DAY
_MOST_BYTES = 64 * MB
_LONGEST_WHERE = 300
_ANOTHER_WRITERS_DELAY = micros(0.7)  # a batch's interval, and time to write it

_SLOT, _ID, _AT = map(attrgetter, ("slot", "id", "at"))
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Fingerprint).decode


class _Kept(Struct, gc=False):
    thread: int
    slot: int
    id: str
    at: int
    answered_at: int
    cached: int  # the tokens that it left in the cache
    has_tools: int
    turn: Fingerprint | None = None  # once it has been loaded, or if it is new
    is_new: bool = False


class _Sessions:
    """Finds a session's recent turns in other threads, for a turn whose first message no thread starts with.

    It finds the session's renewals too.
    """

    def __init__(self, db: Database, batch: Sequence[Row], threads: defaultdict[int, list[_Kept]]) -> None:
        self._db, self._batch, self._threads = db, batch, threads

    def turns_of(self, row: Row) -> list[_Kept]:
        names = row.session, row.key, row.agent
        found = {thread for (thread,) in self._db.query(_RECENT_THREADS, (*names, row.at))} | self._in_batch[names]
        self._threads.update(_load(self._db, found.difference(self._threads)))
        return [old for thread in found for old in self._threads[thread]]

    def last_renewal(self, row: Row, since: int) -> int:
        """When the conversation's entry was last renewed, between that time and this turn; or 0."""
        names = row.session, row.key, row.agent
        ((stored,),) = self._db.query(_LAST_RENEWAL, (*names, since, row.at))
        waiting = [one.at for one in self._renewals if (one.session, one.key, one.agent) == names]
        return max([stored or 0, *(at for at in waiting if since < at < row.at)])

    @cached_property
    def _renewals(self) -> list[Row]:
        return [row for row in self._batch if row.is_renewal and row.outcome == "ok"]

    @cached_property
    def _in_batch(self) -> dict[tuple[str, str, str], set[int]]:
        found = defaultdict(set)
        for row in self._batch:
            if row.fingerprint is not None:
                found[row.session, row.key, row.agent].add(row.fingerprint.thread)
        return found


def find_misses(db: Database, rows: Sequence[Row]) -> None:
    """Set `miss` on each row that missed, and keep its turn for the next."""
    if not (turns := [(row, row.fingerprint) for row in rows if row.fingerprint is not None]):
        return
    threads = _load(db, {turn.thread for _, turn in turns})
    sessions = _Sessions(db, rows, threads)
    reading: set[str] = set()
    recently = micros(time.time()) - _ANOTHER_WRITERS_DELAY
    for row, turn in turns:
        kept, use = threads[turn.thread], row.bill.cache
        if use is None or (not turn.has_tools and any(old.has_tools for old in kept)):
            continue  # never answered, or a hook or another call on the side
        first, last = use.first, use.last
        if turn.is_automatic and first.cache_read and turn.provider not in reading:
            reading.add(turn.provider)
            db.insert("caching_providers", [(turn.provider,)], "ON CONFLICT DO NOTHING")
        if first.may_have_missed:
            row.waits = row.can_wait and row.at > recently
            row.miss = None if row.waits else _find_miss(db, row, turn, use, kept, sessions)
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
    threads: defaultdict[int, list[_Kept]] = defaultdict(list)
    for found in db.query_in(f"SELECT thread, slot, {', '.join(_COLUMNS)} FROM turns WHERE thread", names):
        threads[found[0]].append(_Kept(*found))
    return threads


def _find_miss(
    db: Database, row: Row, turn: Fingerprint, use: CacheUse, kept: list[_Kept], sessions: _Sessions
) -> Miss | None:
    first, price = use.first, use.price
    if any(old.id != row.id for old in kept):
        earlier = _candidates(row, turn, use, kept)
        turns = _read_turns(db, earlier)
        chosen = predecessor.choose(turns, turn, is_whole_thread=len(kept) < _SLOTS) if turns else None
    elif row.session and predecessor.has_history(turn):
        earlier = _candidates(row, turn, use, sessions.turns_of(row))
        turns = _read_turns(db, earlier)
        chosen = predecessor.choose_trimmed(turns, turn)
    else:
        return None
    if chosen is None or not (tokens := first.lost(earlier[chosen].cached)):
        return None
    before = turns[chosen]
    if before.is_automatic and not db.query("SELECT 1 FROM caching_providers WHERE provider = ?", (before.provider,)):
        return None
    # A heal that only withholds an edit leaves no reason code in the plan.
    heals = [f"healed-{labels[0]}" for counter, labels, _ in row.events if counter == "heals" and labels[1] == "healed"]
    turn = msgspec.structs.replace(turn, reasons=(*heals, *turn.reasons))
    since, outlived = earlier[chosen].at, 0
    found = diagnose(before, turn, (row.at - since) / 1e6 + turn.queued - before.queued)
    if found.cause == "expired":
        if renewed_at := sessions.last_renewal(row, since):
            found = diagnose(before, turn, (row.at - renewed_at) / 1e6 + turn.queued, since="renewal")
        elif row.note is not None and diagnose(before, turn) is UNEXPLAINED:  # an expiry hides any edit
            outlived = since
    return Miss(found.cause, found.by, clean(found.where, _LONGEST_WHERE), tokens, price.lost(tokens, first), outlived)


def _candidates(row: Row, turn: Fingerprint, use: CacheUse, kept: Sequence[_Kept]) -> list[_Kept]:
    """The turns that this one may continue, newest first. There are none if it would be a miss after none of them."""
    lost = use.first.lost
    if not any(lost(old.cached) for old in kept) or (not turn.has_tools and any(old.has_tools for old in kept)):
        return []
    # An entry can be read only once its writer's answer has begun.
    earlier = [
        old for old in kept if old.answered_at <= row.at and old.has_tools == turn.has_tools and old.id != row.id
    ]
    return sorted(earlier, key=_AT, reverse=True)[:_SLOTS]


def _read_turns(db: Database, kept: Sequence[_Kept]) -> list[Fingerprint]:
    for thread in {old.thread for old in kept if old.turn is None}:
        stored = dict(db.query("SELECT slot, digests FROM turns WHERE thread = ?", (thread,)))
        for old in kept:
            if old.thread == thread and old.turn is None:
                old.turn = _decode(stored[old.slot])
    return [old.turn for old in kept if old.turn]


def _keep(row: Row, turn: Fingerprint, kept: list[_Kept], cached: int) -> None:
    """Store the turn. One that cached nothing is stored only to keep the next from being compared with an older one."""
    if not (cached or kept) or row.id in map(_ID, kept):
        return
    if len(kept) < _SLOTS:
        slot = min(_ALL_SLOTS.difference(map(_SLOT, kept)))
    else:
        kept.sort(key=_AT, reverse=True)
        slot = kept.pop().slot
    answered_at = row.at + micros(row.first_byte or 0)
    kept.append(_Kept(turn.thread, slot, row.id, row.at, answered_at, cached, int(turn.has_tools), turn, is_new=True))


def _save(db: Database, threads: dict[int, list[_Kept]]) -> None:
    new = [(thread, one, _encode(one.turn)) for thread, kept in threads.items() for one in kept if one.is_new]
    values = [
        (thread, one.slot, one.id, one.at, one.answered_at, one.cached, one.has_tools, len(digests), digests)
        for thread, one, digests in new
    ]
    db.insert("turns", values, _REPLACE)
