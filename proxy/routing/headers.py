"""Which headers cross the proxy in each direction, and whose credential goes where."""

import base64
from collections.abc import Iterable

from proxy import __version__
from proxy.routing.table import Destination

_HOP_BY_HOP = frozenset(
    (
        *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
        *(b"te", b"trailer", b"transfer-encoding", b"upgrade", b"content-length"),
    )
)
_NOT_FORWARDED = _HOP_BY_HOP | {b"host", b"expect", b"accept-encoding", b"content-encoding"}
_CREDENTIALS = frozenset((b"x-api-key", b"authorization", b"cookie", b"api-key", b"x-goog-api-key"))
_SPECIAL = _NOT_FORWARDED | _CREDENTIALS | {b"anthropic-beta", b"x-claude-code-session-id", b"x-claude-code-agent-id"}
_NOT_RETURNED = _HOP_BY_HOP | {b"alt-svc"}
_KEPT_FROM_OPENAI = {
    b"retry-after": b"retry-after",
    b"retry-after-ms": b"retry-after-ms",
    b"x-should-retry": b"x-should-retry",
    b"x-request-id": b"request-id",
}
_TO_OPENAI = b"content-type: application/json\r\nuser-agent: seamline/%b\r\n" % __version__.encode()
# A shorter key is a placeholder for a server that needs none, and masking it would garble ordinary words.
_SHORTEST_SECRET = 6


class Caller:
    """A client's headers, sorted out once."""

    __slots__ = (
        "_beta_lines", "_credential_lines", "_lines", "agent", "betas", "credentials", "encoding", "expects",
        "length", "session",
    )  # fmt: skip

    def __init__(self, raw_headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.session = self.agent = self._beta_lines = self._credential_lines = b""
        self.betas: tuple[str, ...] = ()
        self.credentials: list[bytes] = []
        self.length, self.encoding, self.expects = 0, b"identity", False
        lines: list[bytes] = []
        for header in raw_headers:
            name = header[0].lower()
            if name not in _SPECIAL:
                lines.append(b"%b: %b\r\n" % header)
            elif name in _NOT_FORWARDED:
                if name == b"content-length":
                    self.length = int(header[1])
                elif name == b"content-encoding":
                    self.encoding = header[1].strip().lower()
                elif name == b"expect":
                    self.expects = True
            elif name in _CREDENTIALS:
                self._credential_lines += b"%b: %b\r\n" % header
                if name == b"x-api-key":
                    self.credentials.append(header[1])
                elif name == b"authorization" and header[1][:7].lower() == b"bearer ":
                    self.credentials.append(header[1][7:].strip())
            elif name == b"anthropic-beta":
                self._beta_lines += b"%b: %b\r\n" % header
                self.betas += tuple(header[1].decode("latin-1").replace(",", " ").split())
            else:
                lines.append(b"%b: %b\r\n" % header)
                if name == b"x-claude-code-session-id":
                    self.session = header[1]
                else:
                    self.agent = header[1]
        self._lines = b"".join(lines)

    def request_head(
        self, method: str, path: str, destination: Destination, betas: tuple[str, ...], more: bytes
    ) -> bytes:
        """`path` may have a query. `more` is whole header lines that describe the body."""
        url = destination.url
        if url.query:
            path += ("&" if "?" in path else "?") + url.query
        start = f"{method} {url.path}{path} HTTP/1.1\r\nhost: {destination.host_header}\r\n"
        if not destination.speaks_anthropic:
            lines = _TO_OPENAI
        elif betas == self.betas:
            lines = self._lines + self._beta_lines
        else:
            lines = self._lines + (b"anthropic-beta: %b\r\n" % ",".join(betas).encode("latin-1") if betas else b"")
        return b"".join((start.encode(errors="surrogateescape"), lines, self._credential(destination), more, b"\r\n"))

    def _credential(self, destination: Destination) -> bytes:
        settings = destination.settings
        if destination.uses_caller_credential and destination.speaks_anthropic:
            lines = self._credential_lines
        else:
            own = self.credentials[0] if destination.uses_caller_credential and self.credentials else b""
            key = settings.api_key.encode() if settings.api_key else own
            style = settings.auth or ("x-api-key" if destination.speaks_anthropic else "bearer")
            lines = key and (b"x-api-key: %b\r\n" if style == "x-api-key" else b"authorization: Bearer %b\r\n") % key
        if destination.url.userinfo and b"authorization:" not in lines.lower():
            lines += b"authorization: Basic %b\r\n" % base64.b64encode(destination.url.userinfo.encode())
        return lines


def body_headers(length: int) -> bytes:
    """Answers are asked for uncompressed, since a compressed stream could not be passed on as it is."""
    return b"accept-encoding: identity\r\ncontent-length: %d\r\n" % length


def returned_headers(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [header for header in headers if header[0] not in _NOT_RETURNED]


def translated_headers(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(_KEPT_FROM_OPENAI[name], value) for name, value in headers if name in _KEPT_FROM_OPENAI]


def mask_key(data: bytes, destination: Destination) -> bytes:
    """Some providers quote the key that they refuse."""
    key = (destination.settings.api_key or "").encode()
    if len(key) < _SHORTEST_SECRET:
        return data
    return data.replace(key, b"***").replace(key.replace(b"/", rb"\/"), b"***")
