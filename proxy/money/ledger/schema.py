"""The ledger's tables, and the steps that bring an older ledger up to date. docs/formats.md has the promise."""

from proxy.money.ledger import recent_turns, reservations
from proxy.money.ledger.database import Database, RefusedError

AMOUNTS = ("requests", "errors", "misses", "input", "output", "cache_read", "cache_write", "cost", "lost")
_AMOUNTS = ", ".join(f"{name} BIGINT NOT NULL" for name in AMOUNTS)
_NAMES = ", ".join(f"{name} TEXT NOT NULL" for name in ("key", "team", "provider", "model", "cause"))

_FIRST = (
    # A row for each model that a request used. Only the one that answered has `entry`, and counts as a request.
    f"""CREATE TABLE requests (at BIGINT NOT NULL, id TEXT NOT NULL, session TEXT NOT NULL, agent TEXT NOT NULL,
        outcome TEXT NOT NULL, {_NAMES}, {_AMOUNTS}, upstream_id TEXT, other_ids TEXT, entry TEXT)""",
    "CREATE INDEX requests_by_time ON requests (at, key, outcome)",
    "CREATE INDEX requests_by_session ON requests (session, at) WHERE session <> ''",
    "CREATE INDEX requests_by_upstream_id ON requests (upstream_id) WHERE upstream_id IS NOT NULL",
    "CREATE INDEX requests_retried ON requests (other_ids, at) WHERE other_ids IS NOT NULL",
    f"""CREATE TABLE days (day BIGINT NOT NULL, {_NAMES}, own BIGINT NOT NULL, {_AMOUNTS},
        PRIMARY KEY (day, key, team, provider, model, cause, own)) WITHOUT ROWID""",
    f"""CREATE TABLE sessions (session TEXT NOT NULL, key TEXT NOT NULL, team TEXT NOT NULL, model TEXT NOT NULL,
        outcome TEXT NOT NULL, status BIGINT NOT NULL, first_at BIGINT NOT NULL, last_at BIGINT NOT NULL,
        own_cost BIGINT NOT NULL, {_AMOUNTS}, PRIMARY KEY (session, key)) WITHOUT ROWID""",
    "CREATE INDEX sessions_by_time ON sessions (last_at)",
    """CREATE TABLE events (day BIGINT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, detail TEXT NOT NULL,
        amount BIGINT NOT NULL, PRIMARY KEY (day, kind, name, detail)) WITHOUT ROWID""",
    # Each process's last batch, so that one whose commit went unanswered is not written again.
    "CREATE TABLE writers (writer TEXT PRIMARY KEY, batch BIGINT NOT NULL, at BIGINT NOT NULL) WITHOUT ROWID",
)
# This step only adds tables, so that a process of the release before can go on writing while it hands over.
_SECOND = (
    # What requests to models with no price may have cost. It counts against budgets, and stands apart in reports.
    f"""CREATE TABLE unpriced_requests (at BIGINT NOT NULL, session TEXT NOT NULL, agent TEXT NOT NULL, {_NAMES},
        own BIGINT NOT NULL, unpriced BIGINT NOT NULL)""",
    "CREATE INDEX unpriced_by_time ON unpriced_requests (at)",
    "CREATE INDEX unpriced_by_session ON unpriced_requests (session)",
    f"""CREATE TABLE unpriced_days (day BIGINT NOT NULL, {_NAMES}, own BIGINT NOT NULL, unpriced BIGINT NOT NULL,
        PRIMARY KEY (day, key, team, provider, model, cause, own)) WITHOUT ROWID""",
    # What counts against a session's budget and is no longer in the tables above, since its rows have aged out.
    """CREATE TABLE earlier_spend (session TEXT NOT NULL, key TEXT NOT NULL, spent BIGINT NOT NULL,
        PRIMARY KEY (session, key)) WITHOUT ROWID""",
    # The estimated part of the cost of deleted requests. For the others, their entries tell.
    f"""CREATE TABLE estimated_days (day BIGINT NOT NULL, {_NAMES}, estimated BIGINT NOT NULL,
        PRIMARY KEY (day, key, team, provider, model, cause)) WITHOUT ROWID""",
    # This has one row once requests have been deleted: the time from which none has been.
    "CREATE TABLE retention (whole_from BIGINT NOT NULL)",
    # What each lever saved where it was on, and could have where it was observed. Both are net.
    """CREATE TABLE savings (day BIGINT NOT NULL, lever TEXT NOT NULL, key TEXT NOT NULL, team TEXT NOT NULL,
        saved BIGINT NOT NULL, could BIGINT NOT NULL, PRIMARY KEY (day, lever, key, team)) WITHOUT ROWID""",
    # Each recent conversation's last turn, and what its observed renewals cost if no turn follows by `due_at`.
    """CREATE TABLE conversations (name TEXT PRIMARY KEY, key TEXT NOT NULL, team TEXT NOT NULL, at BIGINT NOT NULL,
        due_at BIGINT NOT NULL, owed BIGINT NOT NULL, entry BLOB NOT NULL) WITHOUT ROWID""",
)
# A released step is never edited. A change is a new step.
_STEPS: tuple[tuple[str, ...], ...] = ((*_FIRST, *reservations.TABLES, *recent_turns.TABLES), _SECOND)
VERSION = len(_STEPS)
_MARK = "seamline_ledger"


def version_of(db: Database) -> int:
    """0 for an empty store. Reads only."""
    tables = db.tables()
    if not tables:
        return 0
    found = db.query(f"SELECT version FROM {_MARK}") if _MARK in tables else []
    if not found:
        raise RefusedError(f"{db.name}: holds other data, and is not a Seamline ledger. It was left as it is.")
    if (version := int(found[0][0])) > VERSION:
        raise RefusedError(
            f"{db.name}: was written by a newer Seamline (ledger version {version}; this one reads up to {VERSION})."
        )
    return version


def migrate(db: Database) -> None:
    version = version_of(db)
    db.prepare()
    if version == VERSION:
        return
    with db.transaction():
        version = version_of(db)  # another process may have had the lock first
        if not version:
            db.define(f"CREATE TABLE {_MARK} (version BIGINT NOT NULL)")
            db.execute(f"INSERT INTO {_MARK} VALUES (0)")
        for step in _STEPS[version:]:
            for statement in step:
                db.define(statement)
        db.execute(f"UPDATE {_MARK} SET version = ?", (VERSION,))
