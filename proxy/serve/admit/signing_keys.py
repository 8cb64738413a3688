"""An issuer's signing keys: fetched in the background, renewed, and kept through its outages."""

import asyncio
import contextlib
import math
import ssl
import time
from collections.abc import Callable
from typing import Any
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
import jwt

from proxy.config.schema import MB
from proxy.config.urls import Origin, is_loopback, parse_url, private_url
from proxy.messages.stream.message import as_list, as_object
from proxy.messages.wire.text import read_object

RENEW_SECONDS = 600.0
_RETRY_SECONDS = 60.0  # This is the wait after a failure, and the least time between fetches that unknown keys cause.
_FIRST_RETRY_SECONDS = 2.0  # This wait applies while there are no keys at all.
_WAIT_SECONDS = 5.0
_FETCH_SECONDS = 10.0
_ASYMMETRIC = ("RS", "PS", "ES", "Ed")


class SigningKeys:
    def __init__(self, issuer: str, jwks_url: str | None, report: Callable[[str], None]) -> None:
        """`report` gets the problem when fetches start to fail, and "" when they work again."""
        self._issuer, self._jwks_url, self._report = issuer, jwks_url, report
        self.by_id: dict[str | None, jwt.PyJWK] = {}
        self.due_at = 0.0
        self._fetching: asyncio.Task[None] | None = None
        self._asked_at = -math.inf
        self._problem = ""

    def renew_if_due(self) -> None:
        if time.monotonic() >= self.due_at:
            self._start()

    async def find(self, kid: str | None) -> jwt.PyJWK | None:
        """The key with this id. Only one that is unknown waits, for a fetch under way or one that it causes."""
        if kid not in self.by_id:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS):
                    await self._look_for(kid)
        return self.by_id.get(kid)

    def close(self) -> None:
        if self._fetching is not None:
            self._fetching.cancel()

    async def _look_for(self, kid: str | None) -> None:
        self.renew_if_due()
        if self._fetching is not None:
            await asyncio.wait([self._fetching])
        if kid not in self.by_id and self.by_id and time.monotonic() - self._asked_at >= _RETRY_SECONDS:
            self._asked_at = time.monotonic()
            self._start()
        if kid not in self.by_id and self._fetching is not None:
            await asyncio.wait([self._fetching])

    def _start(self) -> None:
        self._fetching = self._fetching or asyncio.create_task(self._renew())

    async def _renew(self) -> None:
        began, problem = time.monotonic(), ""
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                self.by_id = await self._fetch()
        except (aiohttp.ClientError, OSError, ValueError) as error:
            problem = str(error)[:300] or "it did not answer in time"
        finally:
            self._fetching = None
            self.due_at = began + (_RETRY_SECONDS if self.by_id else _FIRST_RETRY_SECONDS)
        if not problem:
            self.due_at = began + RENEW_SECONDS
        if bool(problem) != bool(self._problem):
            self._report(problem)
        self._problem = problem

    async def _fetch(self) -> dict[str | None, jwt.PyJWK]:
        url = self._jwks_url
        if url is None:
            found = await _get(f"{self._issuer.rstrip('/')}/.well-known/openid-configuration")
            if found.get("issuer") != self._issuer:
                raise ValueError(f"discovery calls the issuer {found.get('issuer')!r}. Write it exactly so")
            url = str(found.get("jwks_uri"))
            if not private_url(url).origin.tls and not is_loopback(parse_url(self._issuer).origin.host):
                raise ValueError("discovery's jwks_uri must start with https://")
        keys = await asyncio.to_thread(_signing_keys, as_list((await _get(url)).get("keys")))
        if not keys:
            raise ValueError(f"{parse_url(url).shown} has no asymmetric signing key")
        return keys


async def _get(url: str) -> dict[str, Any]:
    place = private_url(url)
    tls = await asyncio.to_thread(ssl.create_default_context) if place.origin.tls else True
    options = _proxy_options(place.origin)
    async with aiohttp.ClientSession() as session, session.get(url, allow_redirects=False, ssl=tls, **options) as got:
        if got.status != 200:
            raise ValueError(f"{place.shown} answered {got.status}, and only a 200 is used")
        body = b""
        while len(body) <= MB and (piece := await got.content.readany()):
            body += piece
    if len(body) > MB or (document := read_object(body)) is None:
        raise ValueError(f"{place.shown} is not a JSON object of at most 1 MB")
    return document


def _proxy_options(origin: Origin) -> dict[str, Any]:
    """The proxy's password goes in a header, because aiohttp's errors quote the proxy's URL and are logged."""
    url = getproxies_environment().get("https")
    if url is None or is_loopback(origin.host) or proxy_bypass_environment(origin.address):
        return {}
    proxy = parse_url(url if "://" in url else f"http://{url}")
    login = proxy.basic_auth
    return {"proxy": proxy.shown, "proxy_headers": {"proxy-authorization": login} if login else None}


def _signing_keys(entries: list[Any]) -> dict[str | None, jwt.PyJWK]:
    """The public keys that are meant for signatures. A token may leave out `kid` if there is only one."""
    found: dict[str | None, jwt.PyJWK] = {}
    for entry in map(as_object, entries):
        # PyJWT has no one error for a key that it cannot use.
        with contextlib.suppress(Exception):
            if entry.get("use", "sig") == "sig" and "verify" in entry.get("key_ops", ["verify"]) and "d" not in entry:
                key = jwt.PyJWK(entry)
                if key.algorithm_name.startswith(_ASYMMETRIC):
                    found.setdefault(key.key_id, key)
    return found | {None: next(iter(found.values()))} if len(found) == 1 else found
