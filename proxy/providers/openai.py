"""Providers that speak one of OpenAI's formats."""

from proxy import __version__
from proxy.config import schema
from proxy.providers.base import Decoder, Order, Outbound, Provider
from proxy.providers.capabilities import Capabilities
from proxy.translate.formats import ESTIMATED, estimate_tokens, translate_request
from proxy.translate.writer import Translator, translate_error
from proxy.wire.headers import Caller, Headers
from proxy.wire.text import read_object

_LINES = b"content-type: application/json\r\nuser-agent: seamline/%b\r\n" % __version__.encode()
_KEPT_HEADERS = {
    b"retry-after": b"retry-after",
    b"retry-after-ms": b"retry-after-ms",
    b"x-should-retry": b"x-should-retry",
    b"x-request-id": b"request-id",
}


class _Translating(Decoder):
    reframes = True

    def __init__(self, translator: Translator) -> None:
        self._translator = translator

    def headers(self, headers: Headers) -> Headers:
        return [(_KEPT_HEADERS[name], value) for name, value in headers if name in _KEPT_HEADERS]

    def feed(self, data: bytes) -> bytes:
        return self._translator.feed(data)

    def end(self) -> bytes:
        return self._translator.end()

    def document(self, body: bytes) -> bytes:
        document = read_object(body)
        return self.feed(body) + self.end() if document is None else self._translator.feed_document(document)

    def error(self, status: int, headers: Headers, body: bytes) -> tuple[int, bytes]:
        error = translate_error(status if status >= 400 else 502, body)
        return error.status, error.body


class OpenAI(Provider):
    capabilities = Capabilities()
    heals = ()
    models_path = "/models"

    def __init__(self, name: str, settings: schema.Provider, *, is_default: bool) -> None:
        super().__init__(name, settings, is_default=is_default)
        self.tool_search = "expand"

    def encode(self, order: Order) -> Outbound:
        translation, body = translate_request(b"".join(order.draft.render()), self.name, self.settings)
        decoder = _Translating(translation.translator(order.limit))
        request = Outbound(translation.format.path, [body], (), "translated", decoder, translation.dropped)
        if order.counts_tokens:
            request.reasons = [*request.reasons, ESTIMATED]
            request.answer = b'{"input_tokens":%d}' % estimate_tokens(body)
        return request

    def client_lines(self, caller: Caller, request: Outbound) -> bytes:
        return _LINES
