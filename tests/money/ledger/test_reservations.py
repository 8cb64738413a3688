"""What processes hold of a budget, in both kinds of store."""

from datetime import datetime

import pytest

from proxy.money.bills import Bill
from proxy.money.ledger.reservations import LAPSE_SECONDS, BudgetScope, Claim, Holder, ReservationRequest, Spending
from proxy.money.ledger.rows import Row
from proxy.money.ledger.writing import delete_oldest, write_rows
from proxy.money.units import DAY, period_at
from proxy.money.usage import Pass
from tests.support.ledgers import row

KEY, SESSION = BudgetScope("ana", 20_000), BudgetScope("ana", 0, "s")


def ask(db, holder, *amounts, now=100.0, scopes=(KEY,), reserved=0):
    claims = {scope: Claim(1000, reserved, 0, 2) for scope in scopes}
    with db.transaction():
        claims, granted = Holder(holder).reconcile(
            db, claims, [ReservationRequest(scopes, amount) for amount in amounts], now
        )
    return granted, claims[scopes[0]]


def test_any_room_admits_a_request_of_any_size_and_then_no_other(db):
    assert ask(db, "a", 999, 5000, 1)[0] == [True, True, False]
    assert ask(db, "b", 1)[0] == [False]


def test_a_spare_is_held_from_others_but_is_not_reserved(db):
    assert ask(db, "a")[1].spare == 250
    granted, claim = ask(db, "b", 750, 1)
    assert (granted, claim.unreserved, claim.spare) == ([True, False], 250, 0)


def test_a_request_takes_from_all_its_budgets_or_from_none(db):
    ask(db, "a", 1000, scopes=(SESSION,))
    granted, claim = ask(db, "b", 10, scopes=(KEY, SESSION))
    assert (granted, claim.reserved) == ([False], 0)


def test_a_hold_lasts_while_it_is_renewed_and_no_longer(db):
    ask(db, "a", reserved=1000)
    ask(db, "a", reserved=1000, now=105)
    assert ask(db, "b", 1, now=104 + LAPSE_SECONDS)[0] == [False]
    assert ask(db, "b", 1000, now=106 + LAPSE_SECONDS)[0] == [True]
    Holder("b").release(db)
    assert db.query("SELECT * FROM reservations") == []


def test_spend_is_summed_from_a_periods_first_day_and_late_rows_are_found(db):
    def spend(day, cost, key="ana", is_own=False):
        charge = Pass("p", "m", cost=cost, is_own=is_own)
        write_rows(db, [Row(day * DAY, "id", key, session="s", bill=Bill([charge]))])

    for day, cost in (19_999, 1), (20_000, 10), (20_008, 100), (20_009, 1000):
        spend(day, cost)
    spend(20_009, 7, key="bo")
    spend(20_009, 7, is_own=True)
    spending, now, today = Spending(), 20_009 * 86400, BudgetScope("ana", 20_009)
    assert spending.read(db, [KEY, today, SESSION], now) == {KEY: 1110, today: 1000, SESSION: 1111}
    spend(20_008, 100)
    spend(20_001, 10)
    assert [spending.read(db, [KEY], now + seconds)[KEY] for seconds in (1, 60)] == [1210, 1220]


@pytest.mark.parametrize(
    ("moment", "length", "first", "end"),
    [
        ("2028-02-29T23:59:59Z", "month", "2028-02-01", "2028-03-01"),
        ("2026-12-01T00:00:00Z", "month", "2026-12-01", "2027-01-01"),
        ("2027-01-03T23:59:59Z", "week", "2026-12-28", "2027-01-04"),
        ("2027-01-04T00:00:00Z", "week", "2027-01-04", "2027-01-11"),
        ("2027-01-04T01:00:00+09:00", "day", "2027-01-03", "2027-01-04"),
    ],
)
def test_periods_follow_the_calendar_in_utc(moment, length, first, end):
    period = period_at(datetime.fromisoformat(moment).timestamp(), length)
    assert period.first_day * 86400 == datetime.fromisoformat(f"{first}T00:00Z").timestamp()
    assert period.end == datetime.fromisoformat(f"{end}T00:00Z")


def test_guesses_count_and_a_sessions_spend_outlives_its_rows(db):
    for key in "ana", "bo":
        write_rows(db, [row("2026-03-01 12:00", key=key, session="s", cost=cost, unpriced=7) for cost in (0, 100)])
    others = BudgetScope("bo", 0, "s")
    assert Spending().read(db, [KEY, SESSION, others], 2e9) == {KEY: 114, SESSION: 114, others: 114}
    delete_oldest(db, 30_000 * DAY, lambda key: key == "ana")
    write_rows(db, [row(key="ana", session="s", cost=1)])
    assert Spending().read(db, [KEY, SESSION, others], 2e9) == {KEY: 115, SESSION: 115, others: 0}
