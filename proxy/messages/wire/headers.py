"""Which headers cross the proxy in each direction."""

from collections.abc import Collection, Iterable, Sequence

Headers = list[tuple[bytes, bytes]]  # names in lower case

JSON: Headers = [(b"content-type", b"application/json")]
EVENT_STREAM: Headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_HOP_BY_HOP = frozenset(
    (
        *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
        *(b"te", b"trailer", b"transfer-encoding", b"upgrade", b"content-length"),
    )
)
_OURS = frozenset((b"seamline-key", b"seamline-tool-search"))
USER_PROFILE, WORKSPACE = b"anthropic-user-profile-id", b"anthropic-workspace-id"
# The workspace picks which of a credential's accounts pays, so it goes only where the caller's credential goes.
_CREDENTIALS = frozenset((b"x-api-key", b"authorization", b"cookie", b"api-key", b"x-goog-api-key", WORKSPACE))
_NOT_FORWARDED = _HOP_BY_HOP | _OURS | _CREDENTIALS | {b"host", b"expect", b"accept-encoding", b"content-encoding"}
_NOT_RETURNED = _HOP_BY_HOP | {b"alt-svc", b"seamline-request-id"}
_USUAL_CONNECTIONS = (b"", b"keep-alive", b"close")


def _named_by(connection: bytes) -> set[bytes]:
    """A `Connection` header lists others that are meant for one hop alone."""
    return {name.strip() for name in connection.lower().split(b",")}


def _lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])


class Caller:
    """A client's headers, sorted out once for as long as its connection repeats them."""

    __slots__ = (
        "_length_at",
        "_passing",
        "_raw",
        "_secret",
        "agent",
        "betas",
        "credential_lines",
        "credentials",
        "last_head",
        "named",
        "session",
    )

    def __init__(self, raw_headers: Sequence[tuple[bytes, bytes]]) -> None:
        names = [name.lower() for name, _ in raw_headers]
        named = self.named = {name: header[1] for name, header in zip(names, raw_headers, strict=True)}
        self._raw = raw_headers
        self.last_head: tuple[object, bytes] = (None, b"")  # what a provider last made of these headers, and for what
        self._length_at = names.index(b"content-length") if b"content-length" in named else None
        if len(named) < len(raw_headers):
            for listed in b"anthropic-beta", b"connection":
                named[listed] = b",".join(value for name, value in raw_headers if name.lower() == listed)
        self.session = named.get(b"x-claude-code-session-id", b"")
        self.agent = named.get(b"x-claude-code-agent-id", b"")
        self.betas = tuple(named.get(b"anthropic-beta", b"").decode("latin-1").replace(",", " ").split())
        connection = named.get(b"connection", b"")
        hop = () if connection in _USUAL_CONNECTIONS else _named_by(connection)
        dropped = _NOT_FORWARDED.union(hop) if hop else _NOT_FORWARDED
        self._passing = [header for name, header in zip(names, raw_headers, strict=True) if name not in dropped]
        self._keep_secret(
            [raw_headers[at] for at, name in enumerate(names) if name in _CREDENTIALS and name not in hop]
        )

    def stands_for(self, raw_headers: Sequence[tuple[bytes, bytes]]) -> bool:
        """Whether these are the same headers but for the body's length, which it then takes on."""
        at, mine = self._length_at, self._raw
        if at is None or len(raw_headers) != len(mine) or raw_headers[at][0] != mine[at][0]:
            return False
        self.named[b"content-length"] = raw_headers[at][1]
        return raw_headers[:at] == mine[:at] and raw_headers[at + 1 :] == mine[at + 1 :]

    def withhold(self, key: bytes) -> None:
        """Keep one of the proxy's own keys from going upstream, in whichever header it came."""
        self._keep_secret([header for header in self._secret if key not in header[1]])
        if len(key) >= 16:  # a shorter one could be an ordinary word
            self._passing = [header for header in self._passing if key not in header[1]]
        else:
            self._passing = [header for header in self._passing if key != header[1]]

    def forwarded(self, betas: tuple[str, ...], replaced: Collection[bytes] = ()) -> bytes:
        """Header lines without a credential. `replaced` names those that the provider sets itself."""
        if betas == self.betas and not replaced:
            return _lines(self._passing)
        headers = [h for h in self._passing if h[0].lower() not in replaced and h[0].lower() != b"anthropic-beta"]
        return _lines([*headers, (b"anthropic-beta", ",".join(betas).encode("latin-1"))] if betas else headers)

    def lines_without_workspace(self) -> bytes:
        """`credential_lines`, for a provider whose own headers decide which account pays."""
        return _lines(header for header in self._secret if header[0].lower() != WORKSPACE)

    def _keep_secret(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._secret, self.credential_lines = headers, _lines(headers)
        self.credentials: list[bytes] = []
        for name, value in headers:
            if name.lower() == b"x-api-key" and value:
                self.credentials.append(value)
            elif name.lower() == b"authorization" and value[:7].lower() == b"bearer ":
                self.credentials.append(value[7:].strip())


def returned_headers(headers: Headers) -> Headers:
    dropped = _NOT_RETURNED
    for name, value in headers:
        if name == b"connection" and value not in _USUAL_CONNECTIONS:
            dropped = dropped | _named_by(value)
    return [header for header in headers if header[0] not in dropped]
