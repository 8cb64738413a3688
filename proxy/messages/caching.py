"""What a request's place in a provider's prompt cache depends on."""

from collections.abc import Sequence

from msgspec import Struct

from proxy.messages.outline.draft import Draft


class CacheRules(Struct, frozen=True, gc=False):
    provider: str
    lifetime: float | None  # of an entry whose marker names none, in seconds, if the config gives it
    is_automatic: bool  # the provider caches without markers, and reports reads alone
    keeps_attribution: bool  # the attribution line may be part of the provider's key


class Sending(Struct, gc=False):
    """A request as one provider is sent it."""

    draft: Draft
    client_betas: tuple[str, ...]
    reasons: Sequence[str]  # what Seamline changed
    model: str  # the provider's id for it
    rules: CacheRules
