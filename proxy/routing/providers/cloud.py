"""Claude at a cloud. This serves those that speak the Messages API; Bedrock and Vertex add their envelopes to it."""

import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from proxy.config import clouds, schema
from proxy.messages.outline.draft import Draft
from proxy.messages.repairs.healing import Lessons
from proxy.messages.wire.headers import JSON, USER_PROFILE, Caller, Headers, returned_headers
from proxy.messages.wire.splice import encode
from proxy.routing.providers import bridge, model_ids
from proxy.routing.providers.anthropic import Anthropic, estimated_count
from proxy.routing.providers.base import UNCHANGED, Decoder, Order, Outbound
from proxy.routing.providers.capabilities import FIRST_PARTY, GATEWAY, Capabilities
from proxy.routing.providers.cloud_auth import CloudAuth
from proxy.routing.providers.cloud_errors import cloud_error, is_in_envelope, names_no_model

# A client's headers with these prefixes would steer the operator's billing or guardrails, or break the signature.
_CLOUD_HEADERS = (b"x-amz", b"x-goog-", b"x-vertex-", b"x-ms-")
_RESOLD = replace(FIRST_PARTY, renew=False)  # no cloud documents a request for no output
_CANNOT_COUNT = re.compile(rb"(?i)count(?:ing)?[ _-]?tokens|UnknownOperation|model identifier|'modelId'|Input tag")


class Offer(NamedTuple):
    """What an endpoint takes."""

    capabilities: Capabilities
    model_id: Callable[[str, schema.Provider], str] = lambda name, settings: name
    refused_betas: frozenset[str] = frozenset()
    refused_fields: tuple[str, ...] = ()
    has_search_beta: bool = False


_HOSTED = replace(GATEWAY, is_strict=True)
_NEVER = frozenset(("prompt-caching-scope", "server-side-fallback", "oauth"))
_OFFERS = {
    clouds.BEDROCK: Offer(_HOSTED, model_ids.bedrock_id, _NEVER, ("fallbacks", "diagnostics", "context_hint"), True),
    clouds.MANTLE: Offer(_HOSTED, model_ids.mantle_id, _NEVER | {"fallback-credit"}, ("fallbacks",), True),
    clouds.VERTEX: Offer(replace(_HOSTED, web_search=True), model_ids.vertex_id, _NEVER, ("fallbacks",), True),
    clouds.FOUNDRY: Offer(replace(_RESOLD, advisor=False), model_ids.foundry_id, refused_fields=("fallbacks",)),
    clouds.PLATFORM: Offer(_RESOLD, refused_fields=("fallbacks",)),
    clouds.MANAGED: Offer(_RESOLD),
}


class CloudDecoder(Decoder):
    def __init__(self, cloud: "Cloud | None") -> None:
        self._cloud, self._model_advice = cloud, cloud.model_advice if cloud else ""

    def headers(self, headers: Headers) -> Headers:
        """The content type is replaced, since an error may come as HTML and leaves as JSON."""
        kept = [header for header in returned_headers(headers) if not header[0].startswith(b"x-amzn-")]
        named = dict(headers)
        if b"request-id" not in named and b"x-amzn-requestid" in named:
            kept.append((b"request-id", named[b"x-amzn-requestid"]))
        if named.get(b"content-type", b"").lower().startswith(b"text/event-stream") and not self.reframes:
            return kept
        return [header for header in kept if header[0] != b"content-type"] + ([] if self.reframes else JSON)

    def error(self, status: int, headers: Headers, body: bytes) -> tuple[int, bytes]:
        if self._cloud is not None:
            self._cloud.note_refusal(status, headers, body)
        if is_in_envelope(body) and not (self._model_advice and names_no_model(body)):
            return status, body
        aws_name = dict(headers).get(b"x-amzn-errortype", b"").decode("latin-1")
        error = cloud_error(status, body, aws_name, self._model_advice)
        return error.status, error.body


class CountDecoder(CloudDecoder):
    """Reads a token count. Where a model cannot be counted, the client gets an estimate in place of the error."""

    def __init__(self, cloud: "Cloud", draft: Draft) -> None:
        super().__init__(cloud)
        self._draft = draft

    def document(self, body: bytes) -> bytes:
        if found := re.search(rb'"input(_t|T)okens"\s*:\s*(\d+)', body):
            return body if found[1] == b"_t" else b'{"input_tokens":%b}' % found[2]
        return self._estimate()

    def error(self, status: int, headers: Headers, body: bytes) -> tuple[int, bytes]:
        if status == 404 or (status in (400, 403) and _CANNOT_COUNT.search(body)):
            return 200, self._estimate()
        return super().error(status, headers, body)

    def _estimate(self) -> bytes:
        self.estimated = True
        return estimated_count(self._draft.render())


class Cloud(CloudAuth, Anthropic):
    adapts = True
    replaced_headers: frozenset[bytes] = frozenset()

    def __init__(self, name: str, settings: schema.Provider, *, is_default: bool) -> None:
        self.endpoint = clouds.endpoint_of(settings)
        # InvokeModel and Mantle read the user's profile from the body of a Messages request, and ignore its header.
        self._moves_profile = settings.format == "bedrock" or self.endpoint is clouds.MANTLE
        self._profile = ""
        if self._moves_profile and settings.headers:
            headers = {name.lower(): value for name, value in settings.headers.items()}
            self._profile = headers.pop(USER_PROFILE.decode(), "")
            settings = replace(settings, headers=headers) if self._profile else settings
        super().__init__(name, settings, is_default=is_default)
        self.heals = bridge.HEALS
        self.model_advice = _geography_advice(name, settings) if self.endpoint is clouds.BEDROCK else ""
        self.decoder = CloudDecoder(self)
        self._offer = offer = _OFFERS[self.endpoint] if self.endpoint else Offer(self.capabilities)
        if settings.first_party is None:
            self.capabilities = offer.capabilities.overridden_by(settings)
        if self.endpoint is clouds.BEDROCK and settings.format == "anthropic":  # it has no route for counting
            self.capabilities = replace(self.capabilities, count_tokens=False).overridden_by(settings)
        self._refused_betas = offer.refused_betas.union(() if self.capabilities.advisor else ["advisor-tool"])
        if self.endpoint is clouds.MANAGED:
            self.key_style = "bearer"
        # Other paths' bodies are streamed, so AWS's signature, which covers the body, cannot be made for them.
        if settings.auth == "aws" or settings.format != "anthropic":
            self.relays_paths = False
        if self.endpoint in (clouds.BEDROCK, clouds.MANTLE, clouds.VERTEX, clouds.FOUNDRY):
            self.models_path = None

    def model_id(self, model: str) -> str:
        models, plain = self.settings.models or {}, model_ids.without_context_suffix(model)
        return models.get(model) or models.get(plain) or self._offer.model_id(plain, self.settings)

    def adapt(self, draft: Draft, lessons: Lessons) -> list[str]:
        offer = self._offer
        has_search = self.tool_search != "expand" and bridge.TOOL_SEARCH not in lessons
        is_renamed = offer.has_search_beta and bridge.name_tool_search(draft, is_offered=has_search)
        is_bridged = bridge.leave_out(draft, self._refused_betas, offer.refused_fields) or is_renamed
        return [*([bridge.BRIDGED] if is_bridged else ()), *bridge.apply_lessons(draft, lessons)]

    def wrap(self, order: Order) -> Outbound:
        request = super().wrap(replace(order, draft=self.with_profile(order)) if self._moves_profile else order)
        request.decoder = CountDecoder(self, order.draft) if order.counts_tokens else self.decoder
        return request

    def with_profile(self, order: Order) -> Draft:
        """A copy of the draft that names the user's profile. The provider's header beats the client's."""
        draft, profile = order.draft.copy(), self._profile or order.user_profile.decode("latin-1")
        if profile and not draft.member("user_profile_id"):
            draft.set_member("user_profile_id", encode(profile))
        return draft

    def client_lines(self, caller: Caller, request: Outbound) -> bytes:
        replaced = {name for name in caller.named if name.startswith(_CLOUD_HEADERS)}
        replaced.update(self.own_headers, self.replaced_headers)
        is_moved = self._moves_profile and request.decoder is not UNCHANGED  # other paths and misfits are not edited
        if is_moved or self._profile:
            replaced.add(USER_PROFILE)
        lines = b"%b: %b\r\n" % (USER_PROFILE, self._profile.encode()) if self._profile and not is_moved else b""
        if not self.relays_paths:
            replaced.add(b"content-type")
            lines += b"content-type: application/json\r\n"
        return caller.forwarded(request.betas, replaced) + lines


def _geography_advice(name: str, settings: schema.Provider) -> str:
    return (
        f'The provider "{name}" asks for profiles in the geography "{model_ids.geography(settings)}", and not every '
        'model has one there. Its config can name another, such as geography = "global", or an id under models.'
    )
