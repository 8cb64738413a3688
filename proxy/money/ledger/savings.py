"""Books what each turn saved, or could have, by comparing it with its conversation's last one.

Only a conversation with something at stake has a row, so a batch of small requests writes nothing here.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from operator import attrgetter

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_digest

from proxy.money.bills import CacheUse
from proxy.money.cache import warmth
from proxy.money.cache.fingerprint import Fingerprint
from proxy.money.cache.warmth import Note
from proxy.money.ledger.database import Database
from proxy.money.ledger.rows import Row
from proxy.money.ledger.savings_report import KEEP_WARM, MARKERS
from proxy.money.units import DAY, micros

_FEWEST_MARKED_TOKENS = 4096  # Every model caches a prompt of this size.
_LONGEST_TURN = micros(3600)  # A turn may reach the ledger this long after it began.
_ADD = """ON CONFLICT (day, lever, key, team)
    DO UPDATE SET saved = savings.saved + excluded.saved, could = savings.could + excluded.could"""
_REPLACE = "ON CONFLICT (name) DO UPDATE SET " + ", ".join(
    f"{name} = excluded.{name}" for name in ("team", "at", "due_at", "owed", "entry")
)


class _Entry(Struct, array_like=True, gc=False):
    """What a conversation's last answered turn left in the cache. It is stored, so new fields go at the end."""

    at: int = 0  # This is the time in the turn's row.
    start: int = 0  # This is when the turn went upstream.
    lifetime: int = 0
    interval: int = 0
    target: str = ""
    tokens: int = 0  # These are in the five-minute cache.
    hourly: int = 0  # These tokens come before them, and are cached for an hour.
    renewed_at: int = 0
    would_renew: int = 0  # An entry that is only observed would be renewed this many times.
    renewal_cost: int = 0
    unmarked_tokens: int = 0  # Markers would have cached a prompt of this size.
    unmarked_size: int = 0  # This is the length of that prompt's packed messages.
    unmarked_digest: bytes = b""


class _Conversation(Struct, gc=False):
    at: int  # when its last turn began, answered or not
    entry: _Entry


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_Entry).decode


class _Account:
    def __init__(self) -> None:
        self.sums: defaultdict[tuple[int, str, str, str], list[int]] = defaultdict(lambda: [0, 0])

    def add(self, row: Row, lever: str, *, saved: int = 0, could: int = 0, at: int = 0) -> None:
        if saved or could:
            sums = self.sums[(at or row.at) // DAY, lever, row.key, row.team]
            sums[0] += saved
            sums[1] += could


def conversation_name(key: str, session: str, agent: str) -> str:
    return f"{key}\n{session}\n{agent}"


def book(db: Database, rows: Sequence[Row]) -> None:
    """Call this once the rows' misses are known."""
    rows = sorted(rows, key=attrgetter("at"))
    names = [conversation_name(row.key, row.session, row.agent) for row in rows]
    found = db.query_in("SELECT name, at, entry FROM conversations WHERE name", set(names))
    known = {name: _Conversation(at, _decode(entry)) for name, at, entry in found}
    account, changed, waiting = _Account(), {}, set()
    for name, row in zip(names, rows, strict=True):
        if row.waits or name in waiting:  # a conversation's turns are booked in their order
            row.waits = row.waits or row.can_wait
            waiting.add(name)
        if row.note is not None and not row.waits:
            step = _book_renewal if row.is_renewal else _book_side_call if row.is_side_call else _book_turn
            if conversation := step(account, row, row.note, known.get(name)):
                known[name], changed[name] = conversation, row
    db.insert("conversations", [_stored(name, row, known[name]) for name, row in changed.items()], _REPLACE)
    db.insert("savings", [(*labels, *sums) for labels, sums in account.sums.items()], _ADD)


def last_turns(db: Database, names: Collection[str]) -> dict[str, int]:
    """When each of these conversations last began a turn."""
    return dict(db.query_in("SELECT name, at FROM conversations WHERE name", names))


def prune(db: Database, now: int) -> None:
    """Forget the conversations that never came back. What they owed stays in the account."""
    before = (now - _LONGEST_TURN,)
    owed = f"""SELECT due_at / {DAY}, '{KEEP_WARM}', key, team, 0, -SUM(owed) FROM conversations
        WHERE owed <> 0 AND due_at < ? GROUP BY 1, key, team"""
    db.insert("savings", db.query(owed, before), _ADD)
    db.execute("DELETE FROM conversations WHERE due_at < ?", before)


def _stored(name: str, row: Row, one: _Conversation) -> tuple[str, str, str, int, int, int, bytes]:
    entry = one.entry
    due_at = _reach(entry) if entry.would_renew else (entry.renewed_at or one.at) + entry.lifetime
    return name, row.key, row.team, one.at, due_at, entry.would_renew * entry.renewal_cost, _encode(entry)


def _reach(entry: _Entry) -> int:
    """When the last observed renewal would run out."""
    return entry.start + entry.would_renew * entry.interval + entry.lifetime


def _book_renewal(account: _Account, row: Row, note: Note, last: _Conversation | None) -> _Conversation | None:
    account.add(row, KEEP_WARM, saved=-row.bill.cost)
    if last is None or last.entry.at != note.renews or row.outcome != "ok":
        return None
    last.entry.renewed_at = row.at
    return last


def _book_side_call(account: _Account, row: Row, note: Note, last: _Conversation | None) -> _Conversation | None:
    """A side call has a note only if markers were added to it, and it does not change its session's conversation."""
    if (use := row.bill.cache) is not None and not use.price.is_unknown:
        _credit_markers(account, row, use, 0)
    return None


def _book_turn(account: _Account, row: Row, note: Note, last: _Conversation | None) -> _Conversation | None:
    """Returns the conversation if its row must change."""
    use, at = row.bill.cache, row.at
    is_latest = last is None or last.at <= at
    entry = before = last.entry if last is not None and is_latest else _Entry()
    if before.would_renew:
        if at >= before.start + before.interval:
            sent = min(before.would_renew, (at - before.start) // before.interval)
            account.add(row, KEEP_WARM, could=-sent * before.renewal_cost, at=min(at, _reach(before)))
        else:
            sent = 0
        # A turn that gets no answer ends the renewals too, and leaves the entry to its retry.
        before.would_renew, before.renewal_cost = sent, 0
    if use is not None and not use.price.is_unknown:
        first, (lifetime, interval) = use.first, _timing(note.lifetime)
        entry = _Entry(at, at + int(note.delay * 1e6), lifetime, interval, f"{first.provider}/{first.model}")
        is_late = entry.start > before.start + before.lifetime and before.tokens
        kept = _credit_warmth(account, row, use, before, entry) if is_late else 0
        if note.markers == "on":
            _credit_markers(account, row, use, kept)
        elif note.markers == "observe" and row.fingerprint is not None:
            _estimate_markers(account, row, use, row.fingerprint, before, entry)
        renewals, cost, tokens = warmth.outlook(note, use)
        if renewals:
            entry.tokens, entry.hourly = tokens, first.cache_read + first.cache_write - tokens
            if note.keep_warm == "observe":
                entry.would_renew, entry.renewal_cost = renewals, cost
    is_needed = last is not None or entry.tokens or entry.unmarked_tokens or note.may_end_renewals
    return _Conversation(at, entry) if is_latest and is_needed else None


@lru_cache(maxsize=64)
def _timing(lifetime: float) -> tuple[int, int]:
    return micros(lifetime), max(micros(warmth.interval(lifetime)), 1)


def _credit_warmth(account: _Account, row: Row, use: CacheUse, before: _Entry, entry: _Entry) -> int:
    """Credit a turn that came after its entry would have run out. Returns the tokens that a renewal kept for it."""
    price, miss = use.price, row.miss
    if before.target != entry.target:
        return 0
    if entry.start <= before.renewed_at + before.lifetime:
        kept = min(max(use.first.cache_read - before.hourly, 0), before.tokens)
        row.saved_by_renewals = kept * (price.cache_write - price.cache_read) // 1000
        account.add(row, KEEP_WARM, saved=row.saved_by_renewals)
        return kept
    if miss is not None and miss.outlived == before.at and entry.start <= _reach(before):
        account.add(row, KEEP_WARM, could=miss.lost)
    return 0


def _credit_markers(account: _Account, row: Row, use: CacheUse, kept: int) -> None:
    """What a renewal kept is credited to that, and counts here as written."""
    passes, price = [one for one in row.bill.passes if one.role == "executor" and one.is_billed], use.price
    if passes:
        read, written = sum(one.cache_read for one in passes) - kept, sum(one.cache_write for one in passes) + kept
        row.saved_by_markers = max(read * (price.input - price.cache_read) // 1000, 0)
        account.add(row, MARKERS, saved=row.saved_by_markers - written * (price.cache_write - price.input) // 1000)


def _estimate_markers(
    account: _Account, row: Row, use: CacheUse, turn: Fingerprint, before: _Entry, entry: _Entry
) -> None:
    first, price = use.first, use.price
    if first.input < _FEWEST_MARKED_TOKENS or first.cache_read or first.cache_write:  # A gateway may add markers.
        return
    head, messages = _encode((entry.target, turn.sent.head)), turn.sent.messages
    entry.unmarked_tokens, entry.unmarked_size = first.input, len(messages)
    entry.unmarked_digest = xxh3_64_digest(head + messages)
    extends = before.unmarked_digest == xxh3_64_digest(head + messages[: before.unmarked_size])
    read = min(before.unmarked_tokens, first.input) if extends and entry.start <= before.start + before.lifetime else 0
    net = read * (price.input - price.cache_read) - (first.input - read) * (price.cache_write - price.input)
    account.add(row, MARKERS, could=net // 1000)
