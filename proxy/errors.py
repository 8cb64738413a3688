"""Errors in the API's envelope."""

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


class ApiError(Exception):
    """A refusal or failure that the client is told about."""

    def __init__(self, status: int, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code

    @property
    def body(self) -> bytes:
        kind = _TYPES.get(self.status) or _TYPES[400 if self.status < 500 else 500]
        error: dict[str, Any] = {"type": kind, "message": self.message}
        if self.code:
            error["details"] = {"error_code": self.code}
        return msgspec.json.encode({"type": "error", "error": error})


class _Detail(msgspec.Struct):
    type: str = ""
    message: str = ""


class _Envelope(msgspec.Struct):
    error: _Detail


def read_error(body: bytes) -> ApiError:
    """An upstream's error envelope, with the status that its type stands for. Other text is taken as the message."""
    try:
        detail = msgspec.json.decode(body, type=_Envelope).error
    except (ValueError, RecursionError):
        return ApiError(500, body[:2000].decode(errors="replace"))
    return ApiError(_STATUSES.get(detail.type, 500), detail.message)
