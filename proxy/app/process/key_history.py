"""Whether a deployment has had client keys. Removing the last one must not open it to everyone."""

import contextlib

from msgspec.structs import replace

from proxy.app.process.shared import Flag, Shared
from proxy.config.schema import Config
from proxy.money.ledger.database import LedgerError
from proxy.money.ledger.store import Store


class KeyHistory:
    """What it learns is kept in `Shared`, so it holds for every worker."""

    def __init__(self, shared: Shared, config: Config) -> None:
        self._shared, self._store = shared, Store(str(config.server.ledger))
        self.note(config)

    @property
    def had_keys(self) -> bool:
        return self._shared.has(Flag.HAS_HAD_KEYS) or self._shared.has(Flag.HAD_KEYS_EARLIER)

    def note(self, config: Config) -> None:
        if config.names_callers:
            self._shared.set(Flag.HAS_HAD_KEYS)

    def note_earlier_keys(self) -> None:
        self._shared.set(Flag.HAD_KEYS_EARLIER)

    def depends_on_ledger(self, config: Config) -> bool:
        return not config.names_callers and config.server.require_key is None and not self.had_keys

    def is_undecided(self, config: Config) -> bool:
        return not self._shared.has(Flag.LEDGER_WAS_READ) and self.depends_on_ledger(config)

    def ask_ledger(self, config: Config) -> None:
        """Look for a request that was made with a key, if the answer matters to this config. This blocks."""
        if self.depends_on_ledger(config):
            with contextlib.suppress(LedgerError):
                if self._store.has_keyed_request():
                    self.note_earlier_keys()
                self._shared.set(Flag.LEDGER_WAS_READ)

    def guarded(self, config: Config) -> Config:
        """The config to run. `require_key = false` forgives the keys of earlier instances, but not this one's."""
        is_closed = self.had_keys if config.server.require_key is None else self._shared.has(Flag.HAS_HAD_KEYS)
        if config.names_callers or not is_closed:
            return config
        return replace(config, server=replace(config.server, require_key=True))
