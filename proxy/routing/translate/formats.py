"""The table of OpenAI-style formats, and the one way into their translators."""

from collections.abc import Callable
from typing import NamedTuple

from proxy.config.schema import Provider
from proxy.messages.errors import ApiError
from proxy.messages.outline.draft import Draft
from proxy.messages.repairs.healing import Lessons
from proxy.messages.stream.message import Json
from proxy.messages.wire.splice import Buffer
from proxy.routing.translate import chat, quirks, responses
from proxy.routing.translate.chat_answer import ChatTranslator
from proxy.routing.translate.conversation import Conversation
from proxy.routing.translate.history import TurnWriter
from proxy.routing.translate.rendering import render
from proxy.routing.translate.responses_answer import ResponsesTranslator
from proxy.routing.translate.writer import Translator

ESTIMATED = "token-count-estimated"


class Format(NamedTuple):
    path: str
    request: Callable[[Conversation], Json]
    turn: TurnWriter
    function: Callable[[Json], Json]
    translator: type[Translator]


FORMATS = {
    "openai-chat": Format("/chat/completions", chat.chat_request, chat.chat_turn, chat.chat_function, ChatTranslator),
    "openai-responses": Format(
        "/responses",
        responses.responses_request,
        responses.responses_turn,
        responses.responses_function,
        ResponsesTranslator,
    ),
}


class Translation(NamedTuple):
    body: list[Buffer]
    reasons: list[str]
    translator: Translator  # for the answer


def translate_request(draft: Draft, provider: str, settings: Provider, lessons: Lessons, limit: int) -> Translation:
    """`limit` is the most that the answer's translator may hold back."""
    if draft.envelope.continues_thread:
        message = f'The provider "{provider}" keeps no threads. Send the whole conversation.'
        raise ApiError(400, message, code="thread_unsupported_request")
    chosen = FORMATS[settings.format]
    dialect = quirks.Dialect(settings.format, provider, settings.reasoning_field, quirks.quirks_of(lessons))
    try:
        conversation = Conversation(draft, dialect, settings, chosen.turn, chosen.function)
        body = render(chosen.request(conversation))
        translator = chosen.translator(
            provider,
            draft.envelope.model,
            conversation.long_names,
            limit,
            stops=conversation.unsent_stops,
            wants_thinking=conversation.wants_thinking,
            wants_no_answer=conversation.wants_no_answer,
            writes_for_an_hour=conversation.marker_ttl == "1h",
        )
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        cause = f"a block or setting lacks {error}" if isinstance(error, KeyError) else "a field has the wrong type"
        raise ApiError(400, f'The request cannot be translated for the provider "{provider}": {cause}.') from None
    reasons = [*(f"dropped-{what}" for what in conversation.dropped), *(f"healed-{cause}" for cause in lessons)]
    return Translation(body, reasons, translator)
