"""The identity providers that one worker trusts, each with its signing keys."""

import asyncio
import contextlib
from functools import partial
from typing import TYPE_CHECKING

from proxy.config.schema import Config, Issuer
from proxy.messages.errors import ApiError
from proxy.observe.log import Log
from proxy.serve.admit.tokens import BadTokenError, Person, Token, verify

if TYPE_CHECKING:
    from proxy.serve.admit.signing_keys import SigningKeys

_LOOK_SECONDS = 1.0


class Issuers:
    def __init__(self, log: Log) -> None:
        self._log = log
        # They are filed by where they come from, so that a reload keeps them.
        self._keys: dict[tuple[str, str | None], SigningKeys] = {}
        self._is_reconfigured = asyncio.Event()

    def configure(self, config: Config) -> None:
        sources = {(issuer.issuer, issuer.jwks_url): name for name, issuer in config.issuers.items()}
        for source in self._keys.keys() - sources:
            self._keys.pop(source).close()
        for source in sources.keys() - self._keys:
            from proxy.serve.admit.signing_keys import SigningKeys

            self._keys[source] = SigningKeys(*source, partial(self._report, sources[source]))
        self._is_reconfigured.set()

    async def run(self) -> None:
        try:
            while True:
                self._is_reconfigured.clear()
                for keys in self._keys.values():
                    keys.renew_if_due()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._is_reconfigured.wait(), _LOOK_SECONDS if self._keys else None)
        finally:
            for keys in self._keys.values():
                keys.close()

    async def holder_of(self, token: Token, issuer: Issuer) -> Person:
        """Raises `BadTokenError`, or a retryable `ApiError` if the token cannot be judged yet."""
        keys = self._keys.get((issuer.issuer, issuer.jwks_url))
        if keys is not None and (key := await keys.find(token.kid)) is not None:
            return verify(token, issuer, key)
        if keys is not None and keys.by_id:
            raise BadTokenError("is signed with a key that the issuer does not list")
        message = f'Seamline has not got the signing keys of "{token.issuer}" yet. Its log says why. Try again.'
        raise ApiError(503, message, headers=[(b"retry-after", b"2")])

    def _report(self, name: str, problem: str) -> None:
        if problem:
            message = "An issuer's keys cannot be fetched; any that are known stay in use"
            self._log.event("warning", message, issuer=name, problem=problem)
        else:
            self._log.event("info", "An issuer's keys are fetched again", issuer=name)
