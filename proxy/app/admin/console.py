"""The console's files, under `/console/`. They hold no data, so they need no token: the page asks the API."""

from functools import cache
from pathlib import Path
from urllib.parse import urlencode

from proxy.app.admin.glossary import glossary
from proxy.messages.wire.splice import encode

PREFIX = "/console/"
_FOLDER = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # An upgrade must never mix old modules with new.
}


def console_file(path: str) -> tuple[str, bytes, dict[str, str]] | None:
    """The content type, body and further headers for a path; `None` if it is not one of the console's."""
    found = _files().get(path.removeprefix(PREFIX) or "index.html")
    return found and (*found, _HEADERS)


def console_link(base_url: str, token: str) -> str:
    """A link that signs in. The token is in the fragment, which browsers do not send, so it reaches no log."""
    return f"{base_url}{PREFIX}#{urlencode({'token': token})}"


@cache
def _files() -> dict[str, tuple[str, bytes]]:
    """The console's files by path. A request's path is only looked up here, so it cannot name another file."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    files = {path.relative_to(_FOLDER).as_posix(): (_TYPES[path.suffix], path.read_bytes()) for path in paths}
    return files | {"glossary.json": ("application/json", encode(glossary()))}
