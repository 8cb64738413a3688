"""The table of provider formats, and the one way into the translators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from proxy.config.schema import Provider
from proxy.errors import ApiError
from proxy.stream.message import Json
from proxy.translate.chat import ChatTranslator, chat_request
from proxy.translate.conversation import Conversation
from proxy.translate.responses import ResponsesTranslator, responses_request
from proxy.translate.writer import Translator

ESTIMATED = "token-count-estimated"
_BYTES_PER_TOKEN = 4
_TOKENS_PER_FILE = 1600


class Format(NamedTuple):
    path: str
    encode: Callable[[Conversation], Json]
    translator: type[Translator]


FORMATS = {
    "openai-chat": Format("/chat/completions", chat_request, ChatTranslator),
    "openai-responses": Format("/responses", responses_request, ResponsesTranslator),
}


@dataclass(slots=True)
class Translation:
    """What is needed to read the answer to a translated request."""

    format: Format
    provider: str
    model: str
    long_names: dict[str, str]
    dropped: list[str]

    def translator(self, limit: int) -> Translator:
        return self.format.translator(self.provider, self.model, self.long_names, limit)


def translate_request(body: bytes, provider: str, settings: Provider) -> tuple[Translation, bytes]:
    chosen = FORMATS[settings.format]
    try:
        request = msgspec.json.decode(body)
        if (request.get("thread") or {}).get("type") == "continue":
            message = f'The provider "{provider}" keeps no threads. Send the whole conversation.'
            raise ApiError(400, message, code="thread_unsupported_request")
        conversation = Conversation(request, provider, settings)
        translated = msgspec.json.encode(chosen.encode(conversation))
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        cause = f"a block or setting lacks {error}" if isinstance(error, KeyError) else "a field has the wrong type"
        raise ApiError(400, f'The request cannot be translated for the provider "{provider}": {cause}.') from None
    return Translation(
        chosen, provider, request["model"], conversation.long_names, list(conversation.dropped)
    ), translated


def estimate_tokens(translated: bytes) -> int:
    """A rough count, with no tokenizer: four bytes a token, and a flat price for each image or document."""
    size = len(translated)
    stack: list[Any] = [msgspec.json.decode(translated)]
    while stack:
        value = stack.pop()
        if isinstance(value, dict | list):
            stack += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and value.startswith("data:") and ";base64," in value[:100]:
            size += _TOKENS_PER_FILE * _BYTES_PER_TOKEN - len(value)
    return max(size // _BYTES_PER_TOKEN, 1)
