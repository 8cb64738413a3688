"""Google's Vertex AI: the model is in the path, and the answer is the Messages API's own."""

from proxy.routing.providers.base import Order, Outbound
from proxy.routing.providers.cloud import Cloud, CountDecoder
from proxy.routing.providers.model_ids import path_segment

_VERSION = b'"vertex-2023-10-16"'


class Vertex(Cloud):
    key_style = "bearer"
    replaced_headers = frozenset((b"anthropic-version",))

    def wrap(self, order: Order) -> Outbound:
        draft, settings = order.draft.copy(), self.settings
        draft.set_member("anthropic_version", _VERSION)
        models = f"/projects/{settings.project}/locations/{settings.region}/publishers/anthropic/models"
        if order.counts_tokens:
            path = f"{models}/count-tokens:rawPredict"
            return Outbound(path, draft.render(), draft.betas, "spliced", CountDecoder(self, order.draft))
        draft.set_member("model", None)
        action = "streamRawPredict" if draft.envelope.stream else "rawPredict"
        path = f"{models}/{path_segment(order.model, '@')}:{action}"
        return Outbound(path, draft.render(), draft.betas, "spliced", self.decoder)
