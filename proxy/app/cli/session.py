"""`seamline session`."""

from collections.abc import Sequence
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
from proxy.messages.stream.message import Json
from proxy.money.ledger import reports
from proxy.money.units import clean

_TOKENS = {
    "input": "inputTokens",
    "output": "outputTokens",
    "cache_read": "cacheReadTokens",
    "cache_write": "cacheWriteTokens",
}
_TURN_COLUMNS = (
    "time", "id", "session", "agent", "key", "team", "model", "provider", "status", "outcome", *_TOKENS.values(),
    "costUsd", "estimated", "lostUsd", "cause", "reasons", "upstreamRequestId", "error",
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
        raise ApiError(404, f'No session or request has the id "{clean(name)}". Rows are kept for server.ledger_days.')
    if as_json:
        print_json({"requests": found})
        return
    entries = [msgspec.json.decode(entry) for entry in found]
    turns = [_turn(entry) | {"turn": number} for number, entry in enumerate(entries, 1)]
    if csv:
        print_csv(_TURN_COLUMNS, turns)
    else:
        _print_story(turns, entries)


def _turn(entry: Json) -> Json:
    """A row of `/api/requests`, flat."""
    miss, error = entry.get("cacheMiss", {}), entry.get("upstreamError", {})
    tokens = {name: sum(used["counts"].get(kind, 0) for used in entry["usage"]) for kind, name in _TOKENS.items()}
    return (
        entry
        | tokens
        | {
            "estimated": entry.get("estimated", False),
            "lostUsd": miss.get("lostUsd", 0.0),
            "cause": miss.get("cause"),
            "reasons": " ".join(entry["reasons"]),
            "upstreamRequestId": " ".join(filter(None, (attempt.get("requestId") for attempt in entry["attempts"]))),
            "error": ": ".join(filter(None, (error.get("type"), error.get("message")))) or entry.get("error"),
        }
    )


def _print_story(turns: Sequence[Json], entries: Sequence[Json]) -> None:
    last = turns[-1]
    print(", ".join(f"{name} {last[name]}" for name in ("session", "key", "team", "userAgent") if last.get(name)))
    agent = ["agent"] if any(turn.get("agent") for turn in turns) else []
    totals = (*_TOKENS.values(), "costUsd")
    shown = [turn | {"time (UTC)": turn["time"][:19].replace("T", " ")} for turn in turns]
    print_table(("turn", "time (UTC)", *agent, "model", "status", "outcome", *totals), shown, totals)
    for turn, entry in zip(turns, entries, strict=True):
        if notes := _notes(turn, entry):
            print(f"\nTurn {turn['turn']}: {' '.join((turn['id'], turn['upstreamRequestId'])).strip()}")
            print("\n".join(f"  {note}" for note in notes))


def _notes(turn: Json, entry: Json) -> list[str]:
    notes = [f"Error: {turn['error']}"] if turn["error"] else []
    if len(entry["attempts"]) > 1:
        steps = (
            f"{a['purpose']} to {a['provider']}, {a.get('failure') or a.get('status', 'no answer')}"
            for a in entry["attempts"]
        )
        notes.append(f"Attempts: {'; '.join(steps)}")
    if miss := entry.get("cacheMiss"):
        where = f" at {miss['where']}" if miss["where"] else ""
        lost = f"{miss['lostTokens']:,} tokens, {cell('lostUsd', miss['lostUsd'])}"
        notes.append(f"Cache miss: {miss['cause']}{where}, by {miss['by']}: {lost}")
    if turn["estimated"]:
        notes.append("The cost is an estimate.")
    if capture := entry.get("capture"):
        notes.append(f"Captured: {capture}")
    if notes and turn["reasons"]:
        notes.append(f"Reasons: {turn['reasons']}")
    return notes
