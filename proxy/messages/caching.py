"""What a request's place in a provider's prompt cache depends on."""

from collections.abc import Sequence

from msgspec import Struct

from proxy.messages.outline.draft import Draft
from proxy.messages.outline.model import Envelope
from proxy.messages.wire.headers import Caller

USUAL_LIFETIME = 300.0
REQUEST_CLASS = b"x-claude-code-request-class"
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor_", "mcp_toolset")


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


def is_side_call(envelope: Envelope, caller: Caller) -> bool:
    """Whether Claude Code sent this beside its conversation, as it does a hook or a web search."""
    if caller.named.get(REQUEST_CLASS) == b"auxiliary":
        return True
    for tool in envelope.tools:
        if not tool.type.startswith(_SERVER_TOOLS):
            return False
    return bool(caller.session)
