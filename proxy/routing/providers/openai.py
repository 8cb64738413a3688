"""Providers that speak one of OpenAI's formats."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import msgspec

from proxy import __version__
from proxy.config import schema
from proxy.messages.outline.draft import Draft
from proxy.messages.repairs.healing import Heal, Lessons, Refusal
from proxy.messages.repairs.schemas import flatten_root_unions
from proxy.messages.wire.headers import Caller
from proxy.routing.providers.anthropic import estimated_count
from proxy.routing.providers.base import Order, Outbound, Provider
from proxy.routing.providers.capabilities import Capabilities
from proxy.routing.translate import quirks
from proxy.routing.translate.formats import ESTIMATED, FORMATS, translate_request

_LINES = b"content-type: application/json\r\nuser-agent: seamline/%b\r\n" % __version__.encode()


class OpenAI(Provider):
    capabilities = Capabilities()
    heals: Sequence[Heal] = quirks.HEALS
    models_path = "/models"

    def __init__(self, name: str, settings: schema.Provider, *, is_default: bool) -> None:
        super().__init__(name, _with_bearer_as_key(settings), is_default=is_default)
        self.tool_search = "expand"
        self.heals = tuple(replace(heal, learn=partial(self._useful_lesson, heal)) for heal in quirks.HEALS)

    def adapt(self, draft: Draft, lessons: Lessons) -> Iterable[str]:
        if quirks.PLAIN_SCHEMAS in quirks.quirks_of(lessons):
            flatten_root_unions(draft)
        return ()

    def encode(self, order: Order) -> Outbound:
        made = translate_request(order.draft, self.name, self.settings, order.lessons, order.limit)
        decoder = made.translator
        decoder.model, decoder.note_refusal = order.model, self.note_refusal
        request = Outbound(FORMATS[self.settings.format].path, made.body, (), "translated", decoder, made.reasons)
        if order.counts_tokens:
            request.reasons = [*request.reasons, ESTIMATED]
            request.answer = estimated_count(made.body)
        return request

    def client_lines(self, caller: Caller, request: Outbound) -> bytes:
        return _LINES

    def relayed_key(self, own: Caller) -> bytes:
        """An Anthropic key or a Claude login is of no use to this server, and would give it the caller's account."""
        return next((key for key in own.credentials if not key.startswith(b"sk-ant-")), b"")

    def _useful_lesson(self, heal: Heal, refusal: Refusal) -> Iterable[str]:
        """Quirks that would not change the refused request are not its cause, and must not cost a later one."""
        lesson = frozenset(heal.lesson(refusal))
        grown = {**refusal.known, heal.cause: lesson.union(refusal.known.get(heal.cause, ()))}
        return lesson if lesson and self._body(refusal.sent, refusal.known) != self._body(refusal.sent, grown) else ()

    def _body(self, sent: Draft, lessons: Lessons) -> bytes:
        draft = sent.copy()
        self.adapt(draft, lessons)
        return b"".join(translate_request(draft, self.name, self.settings, lessons, 0).body)


def _with_bearer_as_key(settings: schema.Provider) -> schema.Provider:
    """A bearer token among the `headers` is the operator's key, so a call on it is not one on the caller's own."""
    headers = {name.lower(): value for name, value in (settings.headers or {}).items()}
    scheme, _, token = headers.pop("authorization", "").partition(" ")
    is_key = scheme == "Bearer" and token and settings.auth in (None, "bearer")
    return msgspec.structs.replace(settings, api_key=token, headers=headers) if is_key else settings
