"""Each key's settings beside what it has spent, for `/api/keys` and `seamline keys`."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from proxy.app.edits.keys import show_settings
from proxy.config.people import Member, Override, settings_of
from proxy.config.schema import Config, Key, Team
from proxy.money.ledger.database import Database
from proxy.money.ledger.reservations import spent_by
from proxy.money.units import dollars, period_at


def list_all(db: Database | None, config: Config) -> dict[str, Any]:
    """Every key, and the teams' budgets if there are any, since a team's budget refuses its keys too."""
    budgeted = {name: team for name, team in config.teams.items() if team.budget_usd is not None}
    teams = [{"name": name, **_budget(budgeted[name]), **spend} for name, spend in _spend(db, budgeted).items()]
    return {"keys": list_keys(db, config, config.keys)} | ({"teams": teams} if teams else {})


def list_keys(db: Database | None, config: Config, names: Iterable[str]) -> list[dict[str, Any]]:
    spends = _spend(db, {name: key for name in names if (key := settings_of(config, name)) is not None})
    return [{"name": name, **_as_written(config, config.keys[name]), **spend} for name, spend in spends.items()]


def show_own(db: Database | None, name: str, key: Key) -> dict[str, Any]:
    """A key as its holder sees it: the settings that apply, and its team's budget."""
    shown = {"name": name, **show_settings(key), **_spend(db, {name: key})[name]}
    if isinstance(key, Member):
        team = key.team or ""
        shown["teamBudget"] = _budget(key.team_budget) | _spend(db, {team: key.team_budget})[team]
    return shown


def _budget(team: Team) -> dict[str, Any]:
    return {"budgetUsd": team.budget_usd, "budgetPeriod": team.budget_period}


def _as_written(config: Config, key: Key) -> dict[str, Any]:
    if isinstance(key, Override):
        return show_settings(key) | {"issuer": key.issuer, "inherited": show_settings(config.issuers[key.issuer])}
    return show_settings(key)


def _spend(db: Database | None, owners: Mapping[str, Key | Team]) -> dict[str, dict[str, Any]]:
    """`spentUsd` is for each budget's present period, and `None` without a ledger to ask."""
    now = time.time()
    spent = spent_by(db, owners, now) if db else {}
    return {
        name: {
            "spentUsd": dollars(spent[name]) if db else None,
            "resetsAt": f"{period_at(now, owner.budget_period).end:%Y-%m-%dT%H:%M:%SZ}",
        }
        for name, owner in owners.items()
    }
