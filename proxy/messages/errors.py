"""Errors in the API's envelope."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_STATUSES = {kind: status for status, kind in _TYPES.items()}

# Without this header, Claude Code retries a refusal in silence for minutes.
DO_NOT_RETRY = ((b"x-should-retry", b"false"),)


class ApiError(Exception):
    """A refusal or failure that the client is told about."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        kind: str | None = None,
        headers: Sequence[tuple[bytes, bytes]] = (),
    ) -> None:
        """`kind` is the error's type, where the status does not tell it."""
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.kind = kind or _TYPES.get(status) or _TYPES[400 if status < 500 else 500]
        self.headers = headers

    @property
    def body(self) -> bytes:
        error: dict[str, Any] = {"type": self.kind, "message": self.message}
        if self.code:
            error["details"] = {"error_code": self.code}
        return msgspec.json.encode({"type": "error", "error": error})


class Limited(ApiError):
    """A refusal at one of a key's limits. Claude Code prints the message, and retries or not as the headers say."""

    def __init__(self, limit: str, message: str, headers: dict[str, str], kind: str | None = None) -> None:
        super().__init__(
            429, message, kind=kind, headers=[(name.encode(), text.encode()) for name, text in headers.items()]
        )
        self.limit = limit


def whole_seconds(seconds: float) -> str:
    """A wait, as `retry-after` takes it."""
    return str(max(math.ceil(seconds), 1))


class _Detail(msgspec.Struct):
    type: str = ""
    message: str = ""
    details: Any = None


class _Envelope(msgspec.Struct):
    error: _Detail


def read_error(body: bytes) -> ApiError:
    """An upstream's error envelope, with the status that its type stands for. Other text is taken as the message."""
    try:
        detail = msgspec.json.decode(body, type=_Envelope).error
    except (ValueError, RecursionError):
        return ApiError(500, body[:2000].decode(errors="replace"))
    code = detail.details.get("error_code") if isinstance(detail.details, dict) else None
    return ApiError(_STATUSES.get(detail.type, 500), detail.message, code=code and str(code), kind=detail.type)
