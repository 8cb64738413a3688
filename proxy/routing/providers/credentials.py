"""Keeps a cloud's credential fresh: renewed ahead of expiry, in a thread, and once for all who wait."""

import asyncio
import importlib
import logging
import re
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from math import inf
from time import time
from typing import Any, TypeVar

from proxy.routing.providers.identities import IDENTITIES, MissingCredentialError

T = TypeVar("T")

_PATIENCE_SECONDS = 10.0
_PAUSE_SECONDS = 2.0  # after a failure, so that a busy proxy does not flood the token service
_REREAD_SECONDS = 60.0  # a credential with no expiry may still be replaced in its file
_DOUBT_SECONDS = 30.0  # between early renewals, since a 401 may have another cause
_MOST_THREADS = 4  # a call that hangs cannot be stopped, only left behind
# A library's message can quote the token service's whole answer, so only these codes are taken from it.
_CODE = re.compile(
    r"AADSTS\d{4,8}|invalid_(?:grant|client|scope|request)|unauthorized_client|access_denied"
    r"|AccessDenied|ExpiredToken|InvalidClientTokenId|InvalidIdentityToken"
)


class Credential:
    """Times are by the wall clock, which, unlike the monotonic one, goes on while a laptop sleeps."""

    def __init__(self, cloud: str) -> None:
        self.cloud = cloud
        self.identity = IDENTITIES[cloud]
        self._value: Any = None
        self._renew_at = self._expires_at = self._give_up_at = self._doubt_at = 0.0
        self._is_doubted = False
        self._renewal: Future[None] = Future()
        self._problem = ""
        self._threads = threading.Semaphore(_MOST_THREADS)
        self._recent: deque[tuple[str, ...]] = deque(maxlen=3)

    @property
    def secrets(self) -> list[str]:
        """The secrets to mask. Earlier ones are among them, since an answer can outlast a renewal."""
        return [secret for secrets in tuple(self._recent) for secret in secrets if secret]

    async def get(self) -> Any:
        """Raises `MissingCredentialError` if there is none that is still good."""
        now = time()
        if now >= self._renew_at:
            self._start_renewal(now)
        if (now >= self._expires_at or self._is_doubted) and not self._renewal.done():
            await asyncio.wait([asyncio.wrap_future(self._renewal)], timeout=max(self._give_up_at - now, 0))
        if now >= self._expires_at:
            raise MissingCredentialError(self._problem)
        return self._value

    def doubt(self) -> None:
        """Make the next request wait for a new credential, as this one may be revoked. If none comes, it is kept."""
        if (now := time()) >= self._doubt_at and self._renewal.done():
            self._doubt_at, self._renew_at, self._is_doubted = now + _DOUBT_SECONDS, now, True

    def find(self) -> str | None:
        """Where it would come from, if that can be told without sending anything."""
        return self._ask(self.identity.find)

    def _start_renewal(self, now: float) -> None:
        self._renew_at = now + _PATIENCE_SECONDS + _PAUSE_SECONDS
        if self._threads.acquire(blocking=False):
            self._give_up_at, self._renewal = now + _PATIENCE_SECONDS, Future()
            self._problem = f"its source did not answer within {_PATIENCE_SECONDS:g} seconds"
            # A call that hung in the loop's executor would hold up name lookups and the exit, so it gets a thread.
            threading.Thread(target=self._renew, args=(self._renewal,), name="credential", daemon=True).start()

    def _renew(self, renewal: Future[None]) -> None:
        try:
            grant = self._ask(self.identity.fetch)
            if grant.seconds <= 0:
                raise MissingCredentialError("the one that was issued has already expired")
            if not all(isinstance(s, str) and s.isascii() and s.isprintable() for s in grant.secrets):
                raise MissingCredentialError("it holds characters that a header cannot carry")
        except MissingCredentialError as error:
            self._problem, self._renew_at = str(error), time() + _PAUSE_SECONDS
        else:
            if grant.secrets not in self._recent:
                self._recent.append(grant.secrets)
            self._value = grant.value
            self._expires_at = time() + grant.seconds * 0.95
            self._renew_at = time() + (_REREAD_SECONDS if grant.seconds == inf else grant.seconds / 2)
        finally:
            self._is_doubted = False
            self._threads.release()
            renewal.set_result(None)

    def _ask(self, question: Callable[[], T]) -> T:
        try:
            for module in self.identity.modules:
                importlib.import_module(module)
        except ImportError:
            advice = f"In the checkout, run: pip install '.[{self.cloud}]'"
            raise MissingCredentialError(f"it needs the {self.cloud} extra. {advice}") from None
        _silence_libraries()
        try:
            return question()
        except MissingCredentialError as error:
            raise MissingCredentialError(f"{error}. {self.identity.advice}") from None
        except Exception as error:
            cause = ", ".join([type(error).__name__, *_CODE.findall(str(error))[:1]])
            raise MissingCredentialError(f"getting it failed ({cause})") from None


@cache
def credential_for(cloud: str) -> Credential:
    """The process's one credential for a cloud, so that providers share it and a reload keeps it."""
    return Credential(cloud)


@cache
def _silence_libraries() -> None:
    """Turn off the cloud libraries' logs, which quote what token services answer and what is signed."""
    for name in "botocore", "google.auth", "google.oauth2", "azure", "msal":
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
