"""The Messages API itself, at Anthropic or at a gateway."""

from collections.abc import Iterable

from proxy.config import schema
from proxy.config.clouds import names_credential
from proxy.messages.estimate import body_tokens
from proxy.messages.outline.draft import Draft
from proxy.messages.repairs.healing import Lessons
from proxy.messages.wire.headers import WORKSPACE, Caller
from proxy.messages.wire.splice import Buffer
from proxy.routing.providers import bridge
from proxy.routing.providers.base import COUNT_TOKENS, MESSAGES, Order, Outbound, Provider
from proxy.routing.providers.capabilities import FIRST_PARTY, GATEWAY
from proxy.routing.translate.formats import ESTIMATED


def estimated_count(body: Iterable[Buffer]) -> bytes:
    """An answer to `count_tokens` that no provider gave."""
    return b'{"input_tokens":%d}' % body_tokens(b"".join(body))


class Anthropic(Provider):
    key_style = "x-api-key"
    relays_paths = True
    models_path: str | None = "/v1/models?limit=1000"

    def __init__(self, name: str, settings: schema.Provider, *, is_default: bool) -> None:
        super().__init__(name, settings, is_default=is_default)
        is_first_party = self.url.is_anthropic if settings.first_party is None else settings.first_party
        self.capabilities = (FIRST_PARTY if is_first_party else GATEWAY).overridden_by(settings)
        usual_search = "expand" if not self.capabilities.tool_search else "inject" if is_first_party else "keep"
        self.tool_search = settings.tool_search or usual_search
        self.heals = bridge.FIRST_PARTY_HEALS if is_first_party else bridge.GATEWAY_HEALS
        self._picks_workspace = WORKSPACE in self.own_headers or names_credential(settings.headers)

    def adapt(self, draft: Draft, lessons: Lessons) -> Iterable[str]:
        return list(bridge.apply_lessons(draft, lessons)) if lessons else ()

    def encode(self, order: Order) -> Outbound:
        if order.counts_tokens and not self.capabilities.count_tokens:
            return Outbound(COUNT_TOKENS, [], reasons=(ESTIMATED,), answer=estimated_count(order.draft.render()))
        return self.wrap(order)

    def wrap(self, order: Order) -> Outbound:
        """The request in this destination's envelope."""
        draft, path = order.draft, (COUNT_TOKENS if order.counts_tokens else MESSAGES) + order.query
        if order.original is not None and not draft.is_changed:
            return Outbound(path, [order.original], draft.betas)
        return Outbound(path, draft.render(), draft.betas, "spliced")

    async def authorize(self, request: Outbound, own: Caller | None) -> bytes:
        if own is None:
            return await super().authorize(request, None)
        return self.with_userinfo(own.lines_without_workspace() if self._picks_workspace else own.credential_lines)
