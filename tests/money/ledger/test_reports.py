import csv
import json

import pytest

from proxy.messages.errors import ApiError
from proxy.money.bills import Bill
from proxy.money.ledger import reports
from proxy.money.ledger.rows import Miss
from proxy.money.ledger.sessions import sessions
from proxy.money.ledger.sheets import as_csv, for_excel
from proxy.money.ledger.writing import delete_oldest, write_rows
from proxy.money.usage import Pass
from tests.support.ledgers import row

HOSTILE = "=1+1'; DROP TABLE requests; -- %_?"


@pytest.fixture
def rows(db):
    advised = row("2026-03-02 09:00", key="ana", team="pay", session="s-two", agent="helper")
    advised.bill.passes += [Pass("second", "opus", 1, 2, 3, 4, role="advisor", cost=5_000_000), *advised.bill.passes]
    rows = [
        row("2026-03-01 10:00", key="ana", team="pay", session="s-one", upstream_ids=["req_a"]),
        row(
            "2026-03-01 23:00",
            key="ana",
            team="pay",
            session="s-one",
            miss=Miss("expired", "idle", "6 min", 9, 500_000),
        ),
        advised,
        row("2026-03-03 08:00", key="ci", session=HOSTILE, is_own=True, events=[("heals", ("thinking", "healed"), 1)]),
        row("2026-03-03 20:00", key="ana", team="pay", session="s-one", outcome="cut", upstream_ids=["req_b", "req_c"]),
        row(
            "2026-03-04 01:00",
            outcome="rejected",
            status=401,
            bill=Bill(),
            events=[("repairs", ("tool-id", "true"), 1)],
        ),
    ]
    write_rows(db, rows[3:])
    write_rows(db, rows[:3])
    return rows


def costs(db, by, **query):
    found = reports.usage(db, {"by": by, **query})
    return [(*(one[name] for name in by.split(",")), one["requests"], round(one["costUsd"] * 1000)) for one in found]


def ids(entries):
    return [json.loads(bytes(entry))["id"] for entry in entries]


def test_usage_adds_up_the_same_by_anything(db, rows):
    [total] = reports.usage(db, {})
    assert list(total.values()) == [6, 2, 1, 61, 122, 3, 4, 0.011, 0.0005, 0, 0.001]
    for name in reports.DIMENSIONS:
        found = reports.usage(db, {"by": name})
        assert {column: pytest.approx(sum(one[column] for one in found)) for column in total} == total
    assert costs(db, "key,team") == [("ana", "pay", 4, 10), ("ci", None, 1, 1), (None, None, 1, 0)]
    assert costs(db, "model", session="s-two") == [("opus", 0, 5), ("claude-sonnet-4-6", 1, 2)]
    assert costs(db, "day", cause="expired") == [("2026-03-01", 1, 1)]
    assert costs(db, "day,agent", day="2026-03-02") == [("2026-03-02", "helper", 1, 7)]
    assert costs(db, "key", session=HOSTILE) == [("ci", 1, 1)]
    assert costs(db, "key", key="nobody\0\ud800") == []


@pytest.mark.parametrize(
    ("since", "until", "count"),
    [
        ("2026-03-01", "2026-03-01", 2),
        ("2026-03-02", "2026-03-03T00:00:00Z", 1),
        ("2026-03-01T22:00:00Z", "2026-03-03T09:00:00Z", 3),
        ("2026-03-01T11:00:00 01:00", "2026-03-01 10:00:01", 1),
        ("0001-01-01", "9999-12-31", 6),
    ],
)
def test_a_span_may_begin_and_end_within_a_day(db, rows, since, until, count):
    span = {"since": since, "until": until}
    assert reports.usage(db, span)[0]["requests"] == len(reports.requests(db, span)["requests"]) == count


def test_requests_come_in_pages_and_by_filter(db, rows):
    first = reports.requests(db, {"limit": "4", "unknown": "ignored"})
    second = reports.requests(db, {"limit": "4", "before": first["next"]})
    assert ids(first["requests"] + second["requests"]) == [one.id for one in reversed(rows)] and not second["next"]
    for query, wanted in [
        ({"session": "s-one", "outcome": "ok"}, [1, 0]),
        ({"key": "ci"}, [3]),
        ({"id": rows[2].id}, [2]),
        ({"id": "req_b"}, [4]),
        ({"id": "req_c"}, [4]),
        ({"id": "req_"}, []),
        ({"id": ""}, []),
        ({"limit": "0"}, []),
    ]:
        assert ids(reports.requests(db, query)["requests"]) == [rows[number].id for number in wanted]
    miss = json.loads(bytes(reports.requests(db, {"id": rows[1].id})["requests"][0]))["cacheMiss"]
    assert miss == {"cause": "expired", "by": "idle", "where": "6 min", "lostTokens": 9, "lostUsd": 0.0005}


def test_sessions_are_listed_by_latest_activity(db, rows):
    def names(**query):
        return [one["session"] for one in sessions(db, query)["sessions"]]

    page = sessions(db, {"limit": "1"})
    [latest] = page["sessions"]
    assert [latest[name] for name in ("turns", "errors", "lastOutcome", "lostUsd")] == [3, 1, "cut", 0.0005]
    assert (latest["firstTime"].day, latest["lastTime"].day) == (1, 3)
    assert names(before=page["next"]) == [HOSTILE, "s-two"]
    assert names(prefix="s-") == names(team="pay") == ["s-one", "s-two"]
    assert names(prefix="req_b") == names(prefix=rows[0].id) == names(failed="true") == ["s-one"]
    assert names(since="2026-03-02", until="2026-03-02") == ["s-two"]
    assert names(prefix="%") == []
    assert db.query("SELECT SUM(own_cost) FROM sessions") == db.query("SELECT cost FROM days WHERE own = 1")


def test_a_story_is_found_by_any_of_its_ids(db, rows):
    for name in ("s-one", "req_a", "req_b", rows[1].id):
        assert ids(reports.story(db, name)) == [rows[0].id, rows[1].id, rows[4].id]
    assert ids(reports.story(db, rows[5].id)) == [rows[5].id] and not reports.story(db, "")


def test_events_are_counted_by_day(db, rows):
    assert reports.events(db, {})["repairs"] == [{"rule": "tool-id", "applied": True, "count": 1}]
    heals = [{"cause": "thinking", "outcome": "healed", "count": 1}]
    assert reports.events(db, {"until": "2026-03-03"}) == {
        "repairs": [],
        "heals": heals,
        "failovers": [],
        "advisorDecisions": [],
    }
    decided = [("advisor_decisions", ("advisor-tool-forwarded",), 1)]
    write_rows(db, [row(f"2026-04-0{day} 12:00", events=decided) for day in (1, 2, 2)])
    write_rows(db, [row("2026-04-02 13:00", events=decided * 2)])
    found = reports.events(db, {"since": "2026-04-02"})["advisorDecisions"]
    assert found == [{"decision": "advisor-tool-forwarded", "count": 4}]


@pytest.mark.parametrize(
    ("report", "name", "value"),
    [
        (reports.usage, "by", "key; DROP TABLE days"),
        (reports.usage, "since", "yesterday"),
        (reports.usage, "until", "2026-13-01T00:00"),
        (reports.usage, "day", "2026-03"),
        (reports.usage, "colour", "red"),
        (reports.requests, "limit", "-1"),
        (reports.requests, "before", "7"),
        (sessions, "before", "zz"),
        (sessions, "failed", "maybe"),
        (sessions, "sort", "name"),
        (reports.requests, "missed", "yes"),
        (reports.usage, "estimates", "1"),
        (reports.events, "key", "ana"),
    ],
)
def test_a_wrong_query_names_its_parameter(report, name, value):
    with pytest.raises(ApiError, match=name) as refusal:
        report(None, {name: value})
    assert refusal.value.status == 400


def test_csv_holds_no_formula_and_no_exponent():
    names = ["=SUM(A1)", " +1", "-2", "@x", "a;=1", 'say "hi", twice', None]
    found = list(csv.reader(as_csv(["name", "cost"], [{"name": name, "cost": 3e-9} for name in names]).splitlines()))
    assert [name for name, _ in found[1:]] == ["'=SUM(A1)", "' +1", "'-2", "'@x", "a;'=1", 'say "hi", twice', ""]
    assert found[1][1] == "0.000000003"


def delete_until(db, when):
    delete_oldest(db, row(when).at, lambda key: False)


@pytest.mark.parametrize("when", ["2026-03-01 12:00", "2026-03-03 00:00", "2026-03-03 12:00", "2026-04-01 00:00"])
def test_deleted_requests_are_in_every_grouping(db, rows, when):
    guessed = row("2026-03-01 11:00", key="ana", session="s-one", cost=0)
    guessed.bill.unpriced = guessed.bill.passes[0].unpriced = 7_000_000
    write_rows(db, [guessed])
    [total] = reports.usage(db, {})
    delete_until(db, when)
    assert total["unpricedUsd"] == 0.007
    for by in (*reports.DIMENSIONS, "day,session,agent,key"):
        found = reports.usage(db, {"by": by})
        assert {column: pytest.approx(sum(one[column] for one in found)) for column in total} == total
    for by in ("where", "session,where,day"):
        assert [(one["misses"], one["lostUsd"]) for one in reports.usage(db, {"by": by})] == [(1, total["lostUsd"])]


def test_deleted_requests_have_no_session_and_no_agent(db, rows):
    assert costs(db, "session", key="ana") == [("s-two", 1, 7), ("s-one", 3, 3)]
    delete_until(db, "2026-03-03 12:00")
    assert costs(db, "session,agent", key="ana") == [(None, None, 3, 9), ("s-one", None, 1, 1)]
    assert costs(db, "key", session="s-one") == [("ana", 1, 1)]
    assert costs(db, "key", session="", since="2026-03-03") == [("ci", 1, 1), (None, 1, 0)]


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        ({"since": "2026-03-01T11:00Z"}, "since"),
        ({"until": "2026-03-02T11:00Z"}, "until"),
        ({"since": "2026-03-03T07:00Z", "until": "2026-03-03T21:00Z", "session": "s-one"}, "since"),
        ({"since": "2026-03-02T00:00Z"}, 4),
        ({"since": "2026-02-20T07:00Z"}, 6),
        ({"since": "2026-03-03T07:00Z", "key": "ana"}, 1),
        ({"since": "2026-03-03T12:00Z"}, 2),
        ({"until": "2026-03-03T21:00Z"}, 5),
    ],
)
def test_a_time_of_day_is_refused_only_if_it_needs_deleted_requests(db, rows, query, answer):
    delete_until(db, "2026-03-03 12:00")
    if isinstance(answer, int):
        assert reports.usage(db, query)[0]["requests"] == answer
    else:
        with pytest.raises(ApiError, match=f"{answer}: .*ledger_days"):
            reports.usage(db, query)


@pytest.mark.parametrize("when", ["2026-02-01 00:00", "2026-03-01 12:00", "2026-04-01 00:00"])
def test_own_and_estimated_costs_stand_apart_in_every_grouping(db, when):
    def spent(time, cost, **fields):
        return row(f"2026-03-01 {time}", cost=cost * 1_000_000, key="ana", session="s", **fields)

    advised = spent("13:00", 1, is_own=True, entry=b'{"estimated":true}')
    advised.bill.passes.append(Pass("second", "opus", 1, 2, role="advisor", cost=2_000_000))
    own = spent("10:00", 4, is_own=True, model="both", entry=b'{"estimated":true,"ownCredential":true}')
    posing = spent(
        "14:00", 8, model="both", entry=json.dumps({"agent": '"estimated":true"ownCredential":true'}).encode()
    )
    write_rows(db, [advised, own, posing])
    delete_until(db, when)
    for by in ("", "model", "session", "day,agent"):
        found = reports.usage(db, {"by": by, "estimates": "true"})
        sums = [round(1000 * sum(one[name] for one in found)) for name in ("costUsd", "ownCostUsd", "estimatedUsd")]
        assert sums == [15, 5, 7], by


def test_misses_group_by_their_place(db, rows):
    edits = [("tools.Fetch", 1), ("tools.mcp__db", 2), ("tools.mcp__db", 3)]
    write_rows(db, [row(key="ci", miss=Miss("tools-changed", "client", at, 9, n * 10**9)) for at, n in edits])
    assert [tuple(one.values()) for one in reports.usage(db, {"by": "cause,where"})] == [
        ("tools-changed", "tools.mcp__db", 2, 5),
        ("tools-changed", "tools.Fetch", 1, 1),
        ("expired", None, 1, 0.0005),
    ]
    assert reports.usage(db, {"by": "where", "key": "ana"}) == [{"where": None, "misses": 1, "lostUsd": 0.0005}]


def test_a_sheet_for_excel_is_marked_as_utf8_and_has_no_blank_name():
    sheet = for_excel(["team"], [{"team": "Équipe"}, {"team": None}])
    assert sheet == "\ufeffteam\r\nÉquipe\r\nNo team\r\n".encode()
