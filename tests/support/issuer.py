"""An identity provider on loopback."""

import asyncio
import contextlib
import functools
import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

from proxy.app.process.system import listen

ANA, BO = "ana@example.com", "bo@example.com"
DISCOVERY = "/.well-known/openid-configuration"
# Only output has a price, so that 30,000 tokens of it reserve and cost exactly $0.30.
COMPANY = """
[providers.home]
base_url = "${UP}"
api_key = "home-secret"

[prices."*"]
input = 0
output = 10

[issuers.okta]
issuer = "${ISSUER}"
audience = "seamline"
require = { groups = "claude-users" }
name_claim = "email"
team_claim = "department"
"""


@functools.cache
def private_key(kid):
    return ec.generate_private_key(ec.SECP256R1())


def public_key(kid):
    return ECAlgorithm.to_jwk(private_key(kid).public_key(), as_dict=True) | {"kid": kid}


class Issuer:
    def __init__(self):
        self.keys, self.asked, self.is_up = [public_key("one")], [], True
        self.discovery, self.redirects = {}, {}
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    @contextlib.asynccontextmanager
    async def serving(self, tls=None):
        (sock,) = listen("127.0.0.1", 0)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{sock.getsockname()[1]}"
        runner = web.ServerRunner(web.Server(self._answer), shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, sock, ssl_context=tls).start()
        try:
            yield self
        finally:
            await runner.cleanup()

    def token(self, email=ANA, kid="one", signer=None, **changes):
        """A claim of `None` is left out."""
        claims = {"iss": self.url, "aud": "seamline", "email": email, "department": "payments"}
        claims |= {"groups": ["staff", "claude-users"], "exp": time.time() + 3600} | changes
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(claims, private_key(signer or kid), "ES256", {"kid": kid} if kid else None)

    async def _answer(self, request):
        self.asked.append(request.path)
        await self.may_answer.wait()
        if not self.is_up:
            return web.Response(status=503)
        if request.path in self.redirects:
            return web.Response(status=302, headers={"location": self.redirects[request.path]})
        if request.path == DISCOVERY:
            return web.json_response({"issuer": self.url, "jwks_uri": f"{self.url}/keys"} | self.discovery)
        return web.json_response({"keys": self.keys})
