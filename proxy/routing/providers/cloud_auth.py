"""Authorizes a request with a cloud's credential: a bearer token, or AWS's signature."""

import asyncio
import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from proxy.config import schema
from proxy.messages.wire.headers import Caller, Headers
from proxy.messages.wire.splice import Buffer
from proxy.routing.providers.base import CredentialError, Outbound, Provider
from proxy.routing.providers.credentials import credential_for
from proxy.routing.providers.identities import MissingCredentialError

_MOST_HASHED_ON_THE_LOOP = 512 * 1024
_DEAD_AWS_CREDENTIAL = re.compile(
    rb"ExpiredToken|UnrecognizedClient|InvalidClientTokenId|token included in the request is (?:expired|invalid)"
)


class CloudAuth(Provider):
    """Mixed into a format. With no cloud `auth` it changes nothing."""

    def __init__(self, name: str, settings: schema.Provider, *, is_default: bool) -> None:
        super().__init__(name, settings, is_default=is_default)
        self.credential = credential_for(settings.auth) if settings.auth in schema.CLOUD_AUTHS else None

    async def authorize(self, request: Outbound, own: Caller | None) -> bytes:
        if self.credential is None or own is not None:
            return await super().authorize(request, own)
        try:
            found = await self.credential.get()
        except MissingCredentialError as error:
            raise CredentialError(f"has no {self.credential.identity.title} credential: {error}") from None
        if self.settings.auth != "aws":
            return b"authorization: Bearer %b\r\n" % found.encode()
        is_large = sum(map(len, request.body)) > _MOST_HASHED_ON_THE_LOOP
        digest = await asyncio.to_thread(_digest, request.body) if is_large else _digest(request.body)
        return self._signature(request, digest, found)

    def note_refusal(self, status: int, headers: Headers, body: bytes) -> None:
        if status == 403 and _DEAD_AWS_CREDENTIAL.search(dict(headers).get(b"x-amzn-errortype", b"") + body[:2000]):
            self.doubt_credential()

    def doubt_credential(self) -> None:
        if self.credential is not None:
            self.credential.doubt()

    def secrets(self) -> Iterable[str]:
        """These include the session token, since AWS answers a bad signature by quoting what it signed."""
        return *super().secrets(), *(self.credential.secrets if self.credential else ())

    def _signature(self, request: Outbound, digest: str, keys: Any) -> bytes:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        host, settings = self.url.origin.host_header, self.settings
        sent = {"host": host, "content-type": "application/json", **(settings.headers or {})}
        url = f"https://{host}{self.target(request)}"
        signed = AWSRequest(request.method, url, {**sent, "x-amz-content-sha256": digest})
        SigV4Auth(keys, settings.aws_service, settings.region).add_auth(signed)
        return "".join(f"{name}: {value}\r\n" for name, value in signed.headers.items() if name not in sent).encode()


def _digest(body: Sequence[Buffer]) -> str:
    """Hash the body piece by piece. botocore would need the pieces joined, which copies the body."""
    digest = hashlib.sha256()
    for piece in body:
        digest.update(piece)
    return digest.hexdigest()
