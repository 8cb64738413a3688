"""An OpenAI-style host's errors, as the Messages API's."""

import re

from proxy.messages.errors import ApiError
from proxy.messages.stream.message import Json, as_list, as_object
from proxy.messages.wire.splice import encode
from proxy.messages.wire.text import read_object

_LONGEST_TEXT = 2000
_OVERFLOW = re.compile(
    r"context[_ ]length[_ ]exceeded|maximum context length|exceeds? the (?:available )?context (?:window|size)"
    r"|exceed_context_size|reduce the length of the messages|prompt is too long|model_max_prompt_tokens_exceeded"
    r"|input token count .{0,20}exceeds the maximum|maximum prompt length is|greater than the context length"
    r"|exceeded model token limit|context window exceeds limit|input is too long"
    r"|prompt token count of \d+ exceeds the limit",
    re.IGNORECASE,
)
# An error inside a stream has no status. One that is the request's own fault must not be retried.
_STATUS_BY_CODE = {
    "rate_limit_exceeded|insufficient_quota": 429,
    "server_is_overloaded|insufficient_system_resource": 529,
    "(?:invalid|unsupported|image)_.+|.+_(?:image|image_file|policy|policy_violation)|data_residency_mismatch": 400,
}
# Seamline itself acts on these codes. Others would mean nothing to a Messages client.
_KEPT_CODES = ("invalid_encrypted_content", "insufficient_quota")


def is_error(chunk: Json) -> bool:
    return bool(chunk.get("error")) or "error" in (chunk.get("type"), chunk.get("object"))


def translate_error(status: int | None, body: Json | bytes) -> ApiError:
    """`status` is `None` for an error inside a stream."""
    error, message = _read(body)
    if raw := as_object(error.get("metadata")).get("raw"):  # OpenRouter wraps the host's own error
        inner, words = _read(raw.encode() if isinstance(raw, str) else encode(raw))
        error, message = error | {"type": inner.get("code") or error.get("type")}, f"{message}: {words}"
    hints = [str(error.get(name)) for name in ("status_code", "code", "type")]
    if status in (None, 400, 413, 422, 500) and _OVERFLOW.search(" ".join((*hints, message))):
        # Claude Code compacts when it reads these words in a 400, and only then.
        return ApiError(400, f"prompt is too long: {message}")
    code = next((hint for hint in hints if hint in _KEPT_CODES), None)
    return ApiError(status or next(filter(None, map(_status_of, hints)), 500), message, code=code)


def _read(body: Json | bytes) -> tuple[Json, str]:
    """The error's fields, and its words."""
    if isinstance(body, bytes):
        # Gemini's error comes inside an array.
        value = as_object(read_object(b'{"value":%b}' % body)).get("value")
        document = as_object(next(iter(as_list(value)), value))
        body = document or {"error": body[:_LONGEST_TEXT].decode(errors="replace")}
    error = as_object(body.get("error")) or body
    return error, str(
        error.get("message") or body.get("error") or error.get("detail") or "The provider gave no reason."
    )


def _status_of(hint: str) -> int | None:
    if re.fullmatch("[45][0-9]{2}", hint):
        return int(hint)
    return next((status for codes, status in _STATUS_BY_CODE.items() if re.fullmatch(codes, hint)), None)
