"""The clouds' errors, in the API's envelope and with their words kept."""

import re

from proxy.messages.errors import ApiError
from proxy.messages.stream.message import as_object
from proxy.messages.wire.text import read_object

# AWS gives some of these a 400 or a 424, on which nothing would fail over or retry.
_AWS_STATUSES = {
    "validationexception": 400,
    "accessdeniedexception": 403,
    "resourcenotfoundexception": 404,
    "throttlingexception": 429,
    "modelnotreadyexception": 429,
    "servicequotaexceededexception": 429,
    "internalserverexception": 500,
    "modelerrorexception": 502,
    "modelstreamerrorexception": 502,
    "modeltimeoutexception": 504,
    "serviceunavailableexception": 529,
}
_STATUSES = {408: 504, 424: 502}
_NO_SUCH_MODEL = re.compile("model identifier is invalid|with on-demand throughput")
_OVERFLOW = re.compile("Input is too long|Prompt is too long")


def is_in_envelope(body: bytes) -> bool:
    document = read_object(body) or {}
    return document.get("type") == "error" and "message" in as_object(document.get("error"))


def names_no_model(body: bytes) -> bool:
    return _NO_SUCH_MODEL.search(body[:2000].decode(errors="replace")) is not None


def cloud_error(status: int, body: bytes, aws_name: str = "", model_advice: str = "") -> ApiError:
    """`aws_name` is the exception's name, as a header gives it. `model_advice` is added to a 404."""
    # On its streaming path, Google puts the error in a list.
    document = read_object(body.strip().removeprefix(b"[").removesuffix(b"]"))
    detail = as_object((document or {}).get("error")) or document or {}
    message = str(detail.get("message") or detail.get("Message") or body[:2000].decode(errors="replace").strip())
    name = (aws_name or str(detail.get("__type", ""))).partition(":")[0].rpartition("#")[2]
    status = _AWS_STATUSES.get(name.lower()) or _STATUSES.get(status) or (status if status >= 400 else 502)
    if status == 400 and _NO_SUCH_MODEL.search(message):
        status = 404
    if status == 404 and model_advice:
        message = f"{message} {model_advice}"
    if status in (400, 413) and _OVERFLOW.search(message):
        # Claude Code compacts when it reads these words.
        status, message = 400, f"prompt is too long: {message}"
    return ApiError(status, message or name or "The provider gave no reason.")
