"""`seamline session`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Annotated

import msgspec
import typer

from proxy.app.cli.app import ConfigFile, app
from proxy.app.cli.reports import (
    AsCsv,
    AsJson,
    LedgerFlag,
    ask_ledger,
    cell,
    one_format,
    print_csv,
    print_json,
    print_table,
)
from proxy.messages.errors import ApiError
from proxy.messages.reasons import WHY
from proxy.messages.stream.message import Json
from proxy.money.cache import causes
from proxy.money.ledger import reports
from proxy.money.ledger.database import Database
from proxy.money.ledger.sessions import sessions
from proxy.money.units import clean

_SMALLEST_CACHED = 4096  # every model caches a prompt of this many tokens
_TOKENS = {
    "input": "inputTokens",
    "output": "outputTokens",
    "cache_read": "cacheReadTokens",
    "cache_write": "cacheWriteTokens",
}
_TURN_COLUMNS = (
    "time", "id", "session", "agent", "key", "team", "model", "provider", "status", "outcome", *_TOKENS.values(),
    "costUsd", "estimated", "lostUsd", "unpricedUsd", "cause", "reasons", "upstreamRequestId", "error", "renewal",
    "ownCostUsd",
)  # fmt: skip


@app.command()
def session(
    name: Annotated[str, typer.Argument(metavar="ID", hidden=True)],
    config: ConfigFile = None,
    ledger: LedgerFlag = None,
    as_json: AsJson = False,
    csv: AsCsv = False,
) -> None:
    """Show one session, turn by turn, with what went wrong.

    ID is a session's id, or a request's: Seamline's or the provider's.
    """
    one_format(as_json, csv)
    found = ask_ledger(config, ledger, lambda db: reports.story(db, name.strip()))
    if not found:
        raise ask_ledger(config, ledger, lambda db: _not_found(db, name.strip()))
    if as_json:
        print_json({"requests": found})
        return
    turns = _numbered([_turn(msgspec.json.decode(entry)) for entry in found])
    if csv:
        print_csv(_TURN_COLUMNS, turns)
        return
    query = {"session": turns[0].get("session", "")}
    _print_story(turns, ask_ledger(config, ledger, lambda db: sessions(db, query))["sessions"])


def _not_found(db: Database, name: str) -> ApiError:
    near = [one["session"] for one in sessions(db, {"prefix": name, "limit": "5"})["sessions"]] if name else []
    hint = f"These begin so: {', '.join(near)}." if near else "Rows are kept for server.ledger_days."
    return ApiError(404, f'No session or request has the id "{clean(name)}". {hint}')


def _numbered(rows: Sequence[Json]) -> list[Json]:
    """Number the turns. A renewal or a count of tokens is none, and gets a word."""
    numbers = count(1)
    for row in rows:
        if row["renewal"] or row["path"] != "/v1/messages":
            row["turn"] = row["title"] = "renewal" if row["renewal"] else row["path"].rpartition("/")[2]
        else:
            row["turn"] = next(numbers)
            row["title"] = f"turn {row['turn']}"
    return list(rows)


def _turn(entry: Json) -> Json:
    """Flatten a row of `/api/requests` into the columns of a turn."""
    miss, error = entry.get("cacheMiss", {}), entry.get("upstreamError", {})
    tokens = {name: sum(used["counts"].get(kind, 0) for used in entry["usage"]) for kind, name in _TOKENS.items()}
    return (
        entry
        | tokens
        | {
            "estimated": entry.get("estimated", False),
            "renewal": entry.get("renewal", False),
            "ownCostUsd": entry.get("ownCostUsd", entry["costUsd"] if entry.get("ownCredential") else 0.0),
            "unpricedUsd": entry.get("unpricedUsd", 0.0),
            "lostUsd": miss.get("lostUsd", 0.0),
            "cause": miss.get("cause"),
            "reasons": " ".join(entry["reasons"]),
            "upstreamRequestId": " ".join(filter(None, (attempt.get("requestId") for attempt in entry["attempts"]))),
            "error": ": ".join(filter(None, (error.get("type"), error.get("message")))) or entry.get("error"),
        }
    )


def _print_story(turns: Sequence[Json], summaries: Sequence[Json]) -> None:
    last = next((turn for turn in reversed(turns) if not turn["renewal"]), turns[-1])
    print(", ".join(f"{name} {last[name]}" for name in ("session", "key", "team", "userAgent") if last.get(name)))
    agent = ["agent"] if any(turn.get("agent") for turn in turns) else []
    totals = (*_TOKENS.values(), "costUsd")
    shown = [turn | {"time (UTC)": turn["time"][:19].replace("T", " ")} for turn in turns]
    print_table(("turn", "time (UTC)", *agent, "model", "status", "outcome", *totals), shown, totals)
    for line in (*_findings(turns, summaries), *_reasons(turns)):
        print(line)
    for turn in turns:
        if notes := _notes(turn):
            whose = f", by subagent {turn['agent']}" if turn.get("agent") else ""
            print(f"\n{turn['title'].capitalize()}{whose}: {turn['id']} {turn['upstreamRequestId']}".rstrip(" "))
            print("\n".join(f"  {note}" for note in notes))


def _findings(turns: Sequence[Json], summaries: Sequence[Json]) -> list[str]:
    """What holds for the session as a whole."""
    lines = []
    if own := sum(one["ownCostUsd"] for one in summaries):
        lines.append(f"{cell('costUsd', own)} of the cost ran on the caller's own credential.")
    if unpriced := sum(turn["unpricedUsd"] for turn in turns):
        lines.append(f"About {cell('unpricedUsd', unpriced)} more ran on models with no price. Add them to [prices].")
    failed = {one["lastId"] for one in summaries if one["lastOutcome"] not in ("ok", "cancelled")}
    lines += [f"It ended on an error, in {turn['title']}." for turn in turns if turn["id"] in failed]
    large = [turn for turn in turns if turn["inputTokens"] >= _SMALLEST_CACHED and turn["costUsd"]]
    if len(large) > 1 and not any(turn["cacheReadTokens"] or turn["cacheWriteTokens"] for turn in turns):
        tokens, cost = (cell(name, sum(turn[name] for turn in large)) for name in ("inputTokens", "costUsd"))
        lines.append(f"Nothing is cached: {tokens} input tokens were paid at full price, in turns that cost {cost}.")
    return lines


def _reasons(turns: Sequence[Json]) -> list[str]:
    """Each reason code once, since a repair recurs on every later turn."""
    where: dict[str, list[str]] = defaultdict(list)
    for turn in turns:
        for code in turn["reasons"].split():
            where[code].append(turn["title"])
    lines = ["\nReasons:"] if where else []
    for code, (first, *later) in where.items():
        more = f" and {len(later):,} more" if later else ""
        lines.append(f"  {code}, in {first}{more}. {WHY.get(code.removeprefix('observed:'), '')}".rstrip())
    return lines


def _notes(turn: Json) -> list[str]:
    notes = [f"Error: {turn['error']}"] if turn["error"] else []
    if len(turn["attempts"]) > 1:
        steps = (
            f"{a['purpose']} to {a['provider']}, {a.get('failure') or a.get('status', 'no answer')}"
            for a in turn["attempts"]
        )
        notes.append(f"Attempts: {'; '.join(steps)}")
    if miss := turn.get("cacheMiss"):
        cause, author = miss["cause"], causes.author_of(miss["by"], turn.get("userAgent", ""))
        verdict = causes.verdict(cause, author, miss["where"], cell("lostUsd", miss["lostUsd"]))
        notes.append(f"Cache miss: {cause}, {miss['lostTokens']:,} tokens. {verdict}")
        notes.append(f"What to do: {causes.advice(cause, author).remedy}")
    advisers = (f"{used['provider']}/{used['model']}" for used in turn["usage"] if used["role"] == "advisor")
    if advised_by := turn.get("advisedBy") or dict.fromkeys(advisers):
        notes.append(f"Advised by {', '.join(advised_by)}")
    if queued := turn.get("queuedMs"):
        notes.append(f"Waited {queued / 1000:.1f} s for the provider's rate limit.")
    if turn["estimated"] and turn["costUsd"]:
        notes.append("The cost is an estimate.")
    if capture := turn.get("capture"):
        notes.append(f"Captured: {capture}")
    if notes and turn["reasons"]:
        notes.append(f"Reasons: {turn['reasons']}")
    return notes
