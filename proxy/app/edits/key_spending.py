"""Each key's settings beside what it has spent, for `/api/keys` and `seamline keys`."""

import time
from collections.abc import Iterable
from typing import Any

from proxy.app.edits.keys import show_settings
from proxy.config.people import Member, Override, settings_of
from proxy.config.schema import Config, Key, Team
from proxy.money.ledger.database import Database
from proxy.money.ledger.reservations import spent_by_keys, spent_by_team
from proxy.money.units import dollars, period_at


def list_all(db: Database | None, config: Config) -> dict[str, Any]:
    """Every key, and the teams' budgets if there are any, since a team's budget refuses its keys too."""
    budgeted = {name: team for name, team in config.teams.items() if team.budget_usd is not None}
    teams = [{"name": name, **_team_budget(db, name, team)} for name, team in budgeted.items()]
    return {"keys": list_keys(db, config, config.keys)} | ({"teams": teams} if teams else {})


def list_keys(db: Database | None, config: Config, names: Iterable[str]) -> list[dict[str, Any]]:
    """`spentUsd` is for the key's present period, and `None` without a ledger to ask."""
    now = time.time()
    applied = {name: key for name in names if (key := settings_of(config, name)) is not None}
    spent = spent_by_keys(db, applied, now) if db else {}
    return [
        {"name": name, **_as_written(config, config.keys[name]), **_spend(spent.get(name), key.budget_period, now)}
        for name, key in applied.items()
    ]


def show_own(db: Database | None, name: str, key: Key) -> dict[str, Any]:
    """A key as its holder sees it: the settings that apply, and its team's budget."""
    now = time.time()
    spent = spent_by_keys(db, {name: key}, now)[name] if db else None
    shown = {"name": name, **show_settings(key), **_spend(spent, key.budget_period, now)}
    if isinstance(key, Member):
        shown["teamBudget"] = _team_budget(db, key.team or "", key.team_budget)
    return shown


def _team_budget(db: Database | None, name: str, team: Team) -> dict[str, Any]:
    now = time.time()
    limit = {"budgetUsd": team.budget_usd, "budgetPeriod": team.budget_period}
    return limit | _spend(spent_by_team(db, name, team, now) if db else None, team.budget_period, now)


def _as_written(config: Config, key: Key) -> dict[str, Any]:
    if isinstance(key, Override):
        return show_settings(key) | {"issuer": key.issuer, "inherited": show_settings(config.issuers[key.issuer])}
    return show_settings(key)


def _spend(spent: int | None, period: str, now: float) -> dict[str, Any]:
    resets = period_at(now, period).end
    return {"spentUsd": None if spent is None else dollars(spent), "resetsAt": f"{resets:%Y-%m-%dT%H:%M:%SZ}"}
