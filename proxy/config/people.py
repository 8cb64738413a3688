"""The settings that apply to a caller: its key's or its issuer's, then an override, and its team's budget."""

from typing import Any

from proxy.config.schema import Config, Key, Settings, Team

SETTINGS = Settings.__struct_fields__


class Override(Key, frozen=True, kw_only=True):
    """A key named ISSUER:NAME. It has no secret, and only its `written` settings beat the issuer's."""

    issuer: str
    written: tuple[str, ...]


class Member(Key, frozen=True, kw_only=True):
    """A key whose team has a budget."""

    team_budget: Team

    @property
    def has_budget(self) -> bool:
        return True


def issuer_of(config: Config, name: str) -> str | None:
    """The issuer whose person has this name, or `None` if it is an ordinary key's."""
    issuer, colon, _ = name.partition(":")
    return issuer if colon and issuer in config.issuers else None


def settings_of(config: Config, name: str, claimed_team: str | None = None) -> Key | None:
    """What applies to the key or person of this name, or `None` if there is no such caller."""
    key = config.keys.get(name)
    if (issuer := issuer_of(config, name)) is not None:
        values = values_of(config.issuers[issuer])
        values["team"] = claimed_team or values["team"]
        if isinstance(key, Override):
            values |= {setting: getattr(key, setting) for setting in key.written}
        values["disabled"] |= config.issuers[issuer].disabled
        key = Key(**values)
    if key is None or (team := config.teams.get(key.team or "")) is None or team.budget_usd is None:
        return key
    return Member(**values_of(key), team_budget=team)


def values_of(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in SETTINGS}
