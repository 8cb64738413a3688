import asyncio
import contextlib
import socket
import ssl

import pytest
import trustme

from tests.support.upstream import ScriptedUpstream

_SERVES_TLS = 'server = {tls_cert = "cert.pem", tls_key = "key.pem"}'


class Wire:
    """A client that does its own TLS, so that it can half-close in either layer, and reads only when it is asked to."""

    def __init__(self, port, context):
        self.sock = socket.socket()
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self.sock.connect(("127.0.0.1", port))
        self.sock.setblocking(False)
        self.got = bytearray()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context and context.wrap_bio(self._incoming, self._outgoing, server_hostname="localhost")

    async def send(self, data):
        while self._tls:
            with contextlib.suppress(ssl.SSLWantReadError):
                self._tls.write(data)
                data = self._outgoing.read()
                break
            await asyncio.get_running_loop().sock_sendall(self.sock, self._outgoing.read())
            self._incoming.write(await asyncio.get_running_loop().sock_recv(self.sock, 65536))
        await asyncio.get_running_loop().sock_sendall(self.sock, data)

    def say_goodbye(self):
        """TLS's own half-close, where there is TLS."""
        if not self._tls:
            return self.sock.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ssl.SSLWantReadError):
            self._tls.unwrap()
        return self.sock.sendall(self._outgoing.read())

    async def read(self, until=None):
        """All so far, once it holds `until` or the connection has closed."""
        async with asyncio.timeout(30):
            while until is None or until not in self.got:
                if not (data := await asyncio.get_running_loop().sock_recv(self.sock, 65536)):
                    break
                self.got += self._decrypted(data) if self._tls else data
        return bytes(self.got)

    def _decrypted(self, data):
        self._incoming.write(data)
        plain = b""
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while piece := self._tls.read(65536):
                plain += piece
        return plain


@pytest.fixture(params=["plain", "tls"])
async def line(request, serve, stack, tmp_path):
    """An upstream, a proxy, and a way to connect to it: with TLS on both sides, or on neither."""
    authority, serving, trusting = trustme.CA(), None, None
    issued = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    if request.param == "tls":
        serving, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        issued.configure_cert(serving)
        authority.configure_trust(trusting)
        issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
        issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    upstream = await stack.enter_async_context(ScriptedUpstream().serving(serving))
    config = 'providers.a.base_url = "${UP}"\n' + (_SERVES_TLS if serving else "")
    proxy = await serve(upstream, config=config, environ={"SSL_CERT_FILE": str(tmp_path / "ca.pem")})

    async def connect(data):
        wire = Wire(proxy.port, trusting)
        stack.callback(wire.sock.close)
        await wire.send(data)
        return wire

    return upstream, proxy, connect
