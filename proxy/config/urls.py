"""Provider URLs, as values."""

import base64
import ipaddress
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Origin(NamedTuple):
    tls: bool
    host: str
    port: int

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def host_header(self) -> str:
        return self.address.removesuffix(":443" if self.tls else ":80")


class BaseUrl(NamedTuple):
    """A provider's URL, normalised so that two equal values name one destination."""

    origin: Origin
    path: str
    query: str
    userinfo: str | None

    @property
    def is_anthropic(self) -> bool:
        return self.origin == (True, "api.anthropic.com", 443) and self.userinfo is None

    @property
    def basic_auth(self) -> str | None:
        """The value of a header that carries the URL's user and password, if it has them."""
        return f"Basic {base64.b64encode(self.userinfo.encode()).decode()}" if self.userinfo else None

    @property
    def shown(self) -> str:
        """The URL without the parts that can hold a secret."""
        return f"{'https' if self.origin.tls else 'http'}://{self.origin.host_header}{self.path}"


def parse_url(url: str) -> BaseUrl:
    """Raises `ValueError` with the reason, which never quotes the URL."""
    if not (url.isascii() and url.isprintable()) or " " in url or "\\" in url:
        raise ValueError("a URL may hold only printable ASCII, with no spaces or backslashes")
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise ValueError("the host or port is not valid") from None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise ValueError("it must start with http:// or https:// and a host")
    origin = Origin(parts.scheme == "https", parts.hostname, port or _DEFAULT_PORTS[parts.scheme])
    userinfo = unquote(parts.netloc.rpartition("@")[0]) if "@" in parts.netloc else None
    return BaseUrl(origin, parts.path.rstrip("/"), parts.query, userinfo)


def private_url(url: str) -> BaseUrl:
    """As `parse_url`, for a URL whose answers nobody on the way may change."""
    parsed = parse_url(url)
    if not (parsed.origin.tls or is_loopback(parsed.origin.host)):
        raise ValueError("an issuer's URL must start with https://, unless it is on loopback")
    return parsed


def looks_like_url(text: str) -> bool:
    """Whether this is a URL, a mistyped one or SQLite's `:memory:`. None of those may become a file's name."""
    return "://" in text or re.match(r"[a-z+]*:", text) is not None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
