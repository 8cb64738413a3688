"""Opens connections: verified TLS, and a CONNECT tunnel when `HTTPS_PROXY` asks for one."""

import asyncio
import os
import socket
import ssl
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import aiohappyeyeballs

from proxy.config.problems import ConfigError
from proxy.config.urls import BaseUrl, Origin, parse_url
from proxy.messages.wire.headers import Headers
from proxy.net.sockets import keep_alive
from proxy.net.tls import Tls
from proxy.net.upstream import Connection, UpstreamError

_NEXT_ADDRESS_SECONDS = 0.25  # an address that swallows connections must not use up the whole timeout
_ADDRESS_SECONDS = 1.0  # a look-up takes a thread, so connections that open together share one
_SESSION_SECONDS = 60.0  # taking a connection's session costs about a tenth of a handshake, so one serves many


class Dialer:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._no_proxy = environ.get("no_proxy") or environ.get("NO_PROXY") or ""
        self._ca_file = environ.get("SSL_CERT_FILE") or None
        if self._ca_file and not os.path.isfile(self._ca_file):
            raise ConfigError(f"SSL_CERT_FILE: {self._ca_file} is not a file.")
        # Each session is kept with the time when it was taken.
        self._sessions: dict[Origin, tuple[ssl.SSLSession | None, float]] = {}
        self._addresses: dict[Origin, tuple[Sequence[aiohappyeyeballs.AddrInfoType], float]] = {}
        self._proxy: BaseUrl | None = None
        if url := environ.get("https_proxy") or environ.get("HTTPS_PROXY"):
            try:
                self._proxy = parse_url(url if "://" in url else f"http://{url}")
            except ValueError as error:
                raise ConfigError(f"HTTPS_PROXY: {error}.") from None

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self._ca_file)
        context.set_alpn_protocols(["http/1.1"])
        context.options |= ssl.OP_NO_RENEGOTIATION  # A write must never have to wait for a read.
        return context

    async def connect(self, origin: Origin, timeout: float) -> Connection:
        try:
            async with asyncio.timeout(timeout):
                if self._proxy and origin.tls and not proxy_bypass_environment(origin.address, {"no": self._no_proxy}):
                    return await self._tunnel(self._proxy, origin)
                return await self._open(origin)
        except TimeoutError:
            raise UpstreamError("connect", f"could not be reached within {timeout:g} s") from None
        except ssl.SSLCertVerificationError as error:
            raise UpstreamError("connect", f"has a certificate that is not trusted: {error.verify_message}") from None
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise UpstreamError("connect", f"could not be reached: {reason}") from None

    def keep_session(self, origin: Origin, connection: Connection) -> None:
        """After a response, since TLS 1.3 sends its tickets after the handshake."""
        now = time.monotonic()
        if origin not in self._sessions or now - self._sessions[origin][1] > _SESSION_SECONDS:
            self._sessions[origin] = connection.transport.get_extra_info("ssl_object").session, now

    async def _open(self, origin: Origin) -> Connection:
        loop = asyncio.get_running_loop()
        addresses, found_at = self._addresses.get(origin, ((), 0.0))
        if not addresses or time.monotonic() - found_at > _ADDRESS_SECONDS:
            addresses = await loop.getaddrinfo(origin.host, origin.port, type=socket.SOCK_STREAM)
            self._addresses[origin] = addresses, time.monotonic()
        if len(addresses) == 1:
            _, plain = await loop.create_connection(Connection, str(addresses[0][4][0]), origin.port)
        else:
            sock = await aiohappyeyeballs.start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
            _, plain = await loop.create_connection(Connection, sock=sock)
        keep_alive(plain.transport)
        return await self._secure(plain, origin) if origin.tls else plain

    async def _secure(self, carrier: Connection, origin: Origin) -> Connection:
        connection = Connection()
        session, _ = self._sessions.get(origin, (None, 0))
        try:
            await Tls(connection, self._tls, origin.host, session).start(carrier.transport)
        except BaseException:
            self._sessions.pop(origin, None)
            carrier.abort()
            raise
        return connection

    async def _tunnel(self, proxy: BaseUrl, origin: Origin) -> Connection:
        lines = [f"CONNECT {origin.address} HTTP/1.1", f"host: {origin.address}"]
        if login := proxy.basic_auth:
            lines.append(f"proxy-authorization: {login}")
        hop = await self._open(proxy.origin)
        try:
            answer = _TunnelAnswer()
            done = hop.begin(answer, [], head_only=True)
            hop.transport.write("\r\n".join((*lines, "", "")).encode())
            if await done or answer.status != 200:
                raise UpstreamError(
                    "connect", f"could not be reached: HTTPS_PROXY answered {answer.status or 'nothing'}"
                )
        except BaseException:
            hop.abort()
            raise
        return await self._secure(hop, origin)


class _TunnelAnswer:
    status = 0

    def on_connection(self, connection: Connection) -> None:
        pass

    def on_head(self, status: int, headers: Headers, named: dict[bytes, bytes]) -> None:
        self.status = status

    def on_data(self, data: bytes, is_last: bool) -> None:
        pass
