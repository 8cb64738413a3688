"""The envelopes in which Bedrock and Vertex take the Messages API, and what each refuses beyond it."""

import base64
import json
import re
import struct
from urllib.parse import unquote
from zlib import crc32

from proxy.simulator.check_request import unknown_tag
from proxy.simulator.transcript import Json, RefusalError, need

EXPIRED = "The security token included in the request is expired"
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_AWS_EXCEPTIONS = {
    400: "ValidationException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}
_GOOGLE_STATUSES = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED"}
_BEDROCK_PATH = re.compile(r"/model/([^/]+)/(invoke|invoke-with-response-stream|count-tokens)")
_VERTEX_PATH = re.compile(
    r"/v1/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/([^/]+):(?:rawPredict|streamRawPredict)"
)
_BEDROCK_ID = re.compile(r"([a-z-]+\.)?anthropic\.(claude-.+?)(-v\d(?::\d)?)?")
_NO_PROFILE = {("apac.", "claude-sonnet-4-5"), ("apac.", "claude-sonnet-4-6"), ("jp.", "claude-opus-4-5")}
_NEW_VERSION = "2026-10-21"
_SEARCH_BETA = "tool-search-tool-2025-10-19"
_EDITS_BETA = "context-management-2025-06-27"
# These are fewer betas than a live cloud takes, as for a model that it has only just begun to serve.
_BETAS = {
    *(_SEARCH_BETA, _EDITS_BETA, "claude-code-20250219", "interleaved-thinking-2025-05-14", "effort-2025-11-24"),
    *("context-1m-2025-08-07", "structured-outputs-2025-12-15", "token-counting-2024-11-01"),
}
_FIELDS = {
    *("anthropic_version", "anthropic_beta", "messages", "system", "tools", "tool_choice", "max_tokens", "metadata"),
    *("thinking", "output_config", "temperature", "top_p", "top_k", "stop_sequences", "context_management"),
}
_MESSAGES = "/v1/messages"
_COUNT = "/v1/messages/count_tokens"


class Dialect:
    """How one request is wrapped, and its answer. This one is the API's own."""

    stream_type = "text/event-stream; charset=utf-8"

    def __init__(self, path: str) -> None:
        self.path = path  # the API's, for the same thing

    def unwrap(self, body: Json, betas: list[str]) -> tuple[Json, list[str]]:
        return body, betas

    def whole(self, answer: Json) -> Json:
        return answer

    def frame(self, event: bytes) -> bytes:
        return event

    def refuse(self, refusal: RefusalError, request_id: str) -> tuple[int, object, dict[str, str]]:
        error = {"type": _ERROR_TYPES.get(refusal.status, "api_error"), "message": str(refusal)}
        return refusal.status, {"type": "error", "error": error, "request_id": request_id}, {}


class _Bedrock(Dialect):
    stream_type = "application/vnd.amazon.eventstream"

    def __init__(self, model_id: str, action: str) -> None:
        super().__init__(_COUNT if action == "count-tokens" else _MESSAGES)
        self._model_id, self._streams = model_id, action.endswith("stream")

    def unwrap(self, body: Json, betas: list[str]) -> tuple[Json, list[str]]:
        if (found := _BEDROCK_ID.fullmatch(self._model_id)) is None:
            raise RefusalError("The provided model identifier is invalid.")
        geography, model, revision = found.groups()
        need((geography, re.sub(r"-\d{8}$", "", model)) not in _NO_PROFILE, "The provided model identifier is invalid.")
        is_older = bool(revision) or model == "claude-sonnet-4-6"
        if self.path == _COUNT:
            need(is_older and not geography, "The provided model doesn't support counting tokens.")
            body = _counted(body)
        else:
            need(geography, f"Invocation of model ID {self._model_id} with on-demand throughput isn't supported.")
        betas = _listed_betas(body)
        need(_BETAS.issuperset(betas), "invalid beta flag")
        versions = ["bedrock-2023-05-31"] if is_older else ["bedrock-2023-05-31", _NEW_VERSION]
        _check(body, betas, versions, _FIELDS | {"user_profile_id"}, ("advisor_", "web_"))
        return body | {"model": model, "stream": self._streams}, betas

    def whole(self, answer: Json) -> Json:
        return {"inputTokens": answer["input_tokens"]} if self.path == _COUNT else answer

    def frame(self, event: bytes) -> bytes:
        return aws_frame(event)

    def refuse(self, refusal: RefusalError, request_id: str) -> tuple[int, object, dict[str, str]]:
        status = {401: 403, 529: 503}.get(refusal.status, refusal.status)
        name = _AWS_EXCEPTIONS.get(status, "InternalServerException")
        name = "ExpiredTokenException" if str(refusal) == EXPIRED else name
        return status, {"message": str(refusal)}, {"x-amzn-errortype": name}


class _Vertex(Dialect):
    def __init__(self, model_id: str) -> None:
        super().__init__(_COUNT if model_id == "count-tokens" else _MESSAGES)
        self._model_id = model_id

    def unwrap(self, body: Json, betas: list[str]) -> tuple[Json, list[str]]:
        model = str(body.get("model")) if self.path == _COUNT else self._model_id
        if re.search(r"-\d{8}$", model):
            raise RefusalError(f"Publisher Model `{model}` was not found.", 404)
        betas = [*betas, *_listed_betas(body)]
        unknown = ", ".join(f"`{beta}`" for beta in betas if beta not in _BETAS)
        need(not unknown, f"Unexpected value(s) {unknown} for the `anthropic-beta` header.")
        fields = _FIELDS | {"cache_control", "model" if self.path == _COUNT else "stream"}
        _check(body, betas, ["vertex-2023-10-16", _NEW_VERSION], fields, ("advisor_", "web_fetch"))
        return body | {"model": model.replace("@", "-")}, betas

    def refuse(self, refusal: RefusalError, request_id: str) -> tuple[int, object, dict[str, str]]:
        if refusal.status not in _GOOGLE_STATUSES:
            return super().refuse(refusal, request_id)
        error = {"code": refusal.status, "message": str(refusal), "status": _GOOGLE_STATUSES[refusal.status]}
        return refusal.status, [{"error": error}], {}


def dialect_of(raw_path: str) -> Dialect:
    if found := _BEDROCK_PATH.fullmatch(raw_path):
        return _Bedrock(unquote(found[1]), found[2])
    found = _VERTEX_PATH.fullmatch(raw_path)
    return _Vertex(unquote(found[1])) if found else Dialect(raw_path)


def aws_frame(event: bytes) -> bytes:
    """A server-sent event as Bedrock sends it. It sends no pings."""
    data = event.partition(b"data: ")[2].strip()
    if event.startswith(b"event: ping"):
        return b""
    if event.startswith(b"event: error"):
        error = json.loads(data)["error"]
        name = "throttlingException" if error["type"] == "rate_limit_error" else "serviceUnavailableException"
        named, payload = {":exception-type": name, ":message-type": "exception"}, {"message": error["message"]}
    else:
        named = {":event-type": "chunk", ":content-type": "application/json", ":message-type": "event"}
        payload = {"bytes": base64.b64encode(data).decode(), "p": "abcdefghijklmnopqrstuvwxyz"[: len(data) % 26]}
    headers = "".join(f"{len(name):c}{name}\7\0{len(value):c}{value}" for name, value in named.items()).encode()
    content = headers + json.dumps(payload, separators=(",", ":")).encode()
    frame = struct.pack(">II", len(content) + 16, len(headers))
    frame += crc32(frame).to_bytes(4) + content
    return frame + crc32(frame).to_bytes(4)


def _listed_betas(body: Json) -> list[str]:
    betas = body.get("anthropic_beta", [])
    need(isinstance(betas, list) and all(isinstance(b, str) for b in betas), "anthropic_beta: Input should be a list")
    return list(betas)


def _counted(body: Json) -> Json:
    try:
        inner: Json = json.loads(base64.b64decode(body["input"]["invokeModel"]["body"]))
        need(inner["max_tokens"] > inner.get("thinking", {}).get("budget_tokens", 0), "max_tokens: too small")
    except (KeyError, TypeError, AttributeError, ValueError):
        raise RefusalError("Malformed input request, please reformat your input and try again.") from None
    return inner


def _check(body: Json, betas: list[str], versions: list[str], fields: set[str], absent_tools: tuple[str, ...]) -> None:
    need(body.get("anthropic_version") in versions, "anthropic_version: Invalid API version")
    extra = [name for name in body if name not in fields or (name == "context_management" and _EDITS_BETA not in betas)]
    try:
        for index, tool in enumerate(body.get("tools", ())):
            kind = tool.get("type") or "custom"
            need(not kind.startswith(absent_tools), unknown_tag(f"tools.{index}", kind))
            if "defer_loading" in tool and _SEARCH_BETA not in betas:
                extra.append(f"tools.{index}.custom.defer_loading")
        for index, message in enumerate(body.get("messages", ())):
            extra += [f"messages.{index}.{name}" for name in message if name not in ("role", "content")]
        need((body.get("thinking") or {}).get("display") != "updates", "thinking.display: Input should be 'omitted'")
    except (TypeError, AttributeError):
        raise RefusalError("Input does not have the expected type") from None
    need(not extra, f"{next(iter(extra), '')}: Extra inputs are not permitted")
