import json

import msgspec
import pytest

from proxy.money.bills import Bill
from proxy.money.ledger import reports
from proxy.money.ledger.rows import Miss
from proxy.money.ledger.sessions import sessions
from proxy.money.ledger.writing import write_rows
from tests.support.ledgers import row

COUNT = "/v1/messages/count_tokens"


def call(minute, session="s", status=200, path="/v1/messages", reasons=(), tried=("first",), **fields):
    outcome = "ok" if status == 200 else "upstream-error"
    if status != 200 or path == COUNT:
        fields["bill"] = Bill()
    made = row(f"2026-03-01 10:{minute:02}", session=session, status=status, outcome=outcome, **fields)
    attempts = [{"provider": name, "model": "m", "purpose": "request"} for name in tried]
    entry = {"path": path, "status": status, "reasons": reasons, "attempts": attempts, "id": made.id, "key": made.key}
    made.entry = msgspec.json.encode(entry | {"session": session})
    return made


def names(db, **query):
    return [one["session"] for one in sessions(db, query)["sessions"]]


@pytest.mark.parametrize(
    ("other", "turns"),
    [({"agent": "helper"}, 2), ({"path": COUNT}, 1), ({"is_side_call": True}, 2), ({"is_renewal": True}, 1)],
)
def test_the_main_conversation_decides_how_a_session_ended(db, other, turns):
    calls = [call(1, "died", 400), call(2, "died", **other), call(3, "lives"), call(4, "lives", 400, **other)]
    write_rows(db, calls)
    lives, died = sessions(db, {})["sessions"]
    assert [died[name] for name in ("lastOutcome", "lastStatus", "lastId")] == ["upstream-error", 400, calls[0].id]
    assert (lives["lastOutcome"], lives["turns"], died["turns"]) == ("ok", turns, turns)
    assert lives["subagentErrors"] == ("agent" in other)


def test_a_session_of_side_calls_or_of_subagents_is_decided_by_those(db):
    unread = call(1, "side", 429, provider="")
    write_rows(db, [unread, call(2, "side", is_side_call=True), call(3, "sub", 400, agent="helper")])
    assert [one["lastStatus"] for one in sessions(db, {})["sessions"]] == [400, 200]


@pytest.mark.parametrize("sort", ["time", "cost"])
@pytest.mark.parametrize("minutes", [(20, 30, 40), (7, 7, 7)], ids=["new turns", "turns that were running"])
def test_pages_hold_each_session_once_while_some_take_a_turn(db, sort, minutes):
    write_rows(db, [call(2 * n, f"s{n}", cost=n + 1) for n in range(9)])
    seen, query = [], {"limit": "3", "sort": sort}
    for minute in minutes:
        page = sessions(db, query)
        seen += [one["session"] for one in page["sessions"]]
        query["before"] = page["next"]
        write_rows(db, [call(minute + n, f"s{n}") for n in (1, 4, 8)])
    assert seen == [f"s{n}" for n in reversed(range(9))] and query["before"] is None


def test_a_figure_leads_to_its_sessions_dearest_first_and_to_their_turns(db):
    def missed(minute, session, where, lost):
        return call(minute, session, miss=Miss("tools-changed", "client", where, 9, lost * 10**9))

    calls = [missed(1, "a", "tools.a_b", 1), missed(2, "a", "tools.a_b", 4), missed(3, "b", "tools.a%b", 3)]
    write_rows(db, [*calls, call(4, "c", cost=10**10, reasons=["tool-id", "queued"], tried=["first", "first"])])
    write_rows(db, [call(5, "d", reasons=["observed:tool-id"], tried=["first", "second"], provider="second")])
    first, second = sessions(db, {"cause": "tools-changed", "sort": "cost"})["sessions"]
    assert first["matched"] == {"id": calls[1].id, "turns": 2, "costUsd": 0.002, "lostUsd": 5}
    assert second["session"] == "b" and names(db, sort="cost") == ["c", "a", "d", "b"]
    assert names(db, missed="true", sort="cost", since="2026-03-01T10:02:30Z") == ["b"]
    for query, wanted in [
        ({"where": "tools.a_b"}, {"a"}),
        ({"where": "tools.a%b"}, {"b"}),
        ({"reason": "tool-id"}, {"c"}),
        ({"reason": "observed:tool-id"}, {"d"}),
        ({"reason": "request"}, set()),
        ({"reason": ","}, set()),
        ({"reason": "%"}, set()),
        ({"failover": "first"}, {"d"}),
        ({"failover": "second"}, set()),
        ({"provider": "second"}, {"d"}),
    ]:
        listed = {json.loads(bytes(entry))["session"] for entry in reports.requests(db, query)["requests"]}
        assert set(names(db, **query)) == listed == wanted, query


def test_a_name_matches_in_any_case_and_a_key_only_exactly(db):
    write_rows(db, [call(n, key, key=key) for n, key in enumerate(["ana", "okta:anab@example.com", "élodie"])])
    assert names(db, name="Ana") == ["ana"] and names(db, name="ÉLODIE") == ["élodie"]
    assert names(db, name="ANAB") == ["okta:anab@example.com"] and names(db, prefix="AN") == ["ana"]
    assert names(db, key="Ana") == names(db, name="nobody") == []


def test_no_query_for_one_key_shows_anything_of_another(db):
    def of(key, minute, session, cost):
        miss = Miss("tools-changed", "client", f"tools.{key}", 9, cost)
        made = call(minute, session, reasons=["tool-id"], tried=["first", "second"], key=key, team="t", miss=miss)
        made.bill.passes[0].cost, made.upstream_ids = cost, ["req_retried", f"req_{key}"]
        return made

    def answers():
        found = []
        for query in asks:
            for report, more in [
                (sessions, {}),
                (sessions, {"sort": "cost"}),
                (reports.requests, {}),
                *((reports.usage, {"by": by, "estimates": "true"}) for by in ("", "key,session", "where")),
            ]:
                if report is not reports.usage or set(query) <= {"session", "team", "cause", "since"}:
                    found.append(msgspec.json.encode(report(db, query | more | {"key": "ana"})))
        return found + [msgspec.json.encode(reports.requests(db, {"key": "ana", "id": one})) for one in ids]

    theirs = [of("Ana", 2, "shared", 10**9), of("Ana", 3, "theirs", 10**9), call(4, "shared", 400, key="Ana")]
    ids = [theirs[0].id, "req_Ana", "req_retried"]
    asks = [
        {}, {"limit": "1"}, {"session": "shared"}, {"session": "theirs"}, {"name": "Ana"}, {"team": "t"},
        {"reason": "tool-id"}, {"cause": "tools-changed"}, {"where": "tools.Ana"}, {"failover": "first"},
        {"failed": "true"}, {"since": "2026-03-01T10:00:30Z"}, *({"prefix": one} for one in ids),
    ]  # fmt: skip
    write_rows(db, [of("ana", 0, "mine", 1000), of("ana", 1, "shared", 1000)])
    alone = answers()
    write_rows(db, theirs)
    assert answers() == alone and b"shared" in alone[0]
