"""What a destination can take."""

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from proxy.config import schema
from proxy.messages.outline.model import Tool


class Capabilities(Struct, frozen=True):
    advisor: bool = False
    tool_search: bool = False
    web_search: bool = False
    web_fetch: bool = False
    count_tokens: bool = False
    renew: bool = False  # it takes `max_tokens` 0, which renews a cache entry
    runs_claude: bool = False  # It knows typed tools, cache markers and signed thinking.
    is_strict: bool = False  # it checks ids and signatures as Anthropic does; a gateway issues its own

    def can_run(self, tool: Tool) -> bool:
        """Whether the destination runs this typed tool, which the request cannot do without."""
        if tool.type.startswith("web_search"):
            return self.web_search
        return self.web_fetch if tool.type.startswith("web_fetch") else self.runs_claude

    def overridden_by(self, settings: schema.Provider) -> "Capabilities":
        changes = to_builtins(settings.capabilities) or {}
        if settings.forward_advisor_tool is not None:
            changes["advisor"] = settings.forward_advisor_tool
        return replace(self, **changes) if self.runs_claude else self


GATEWAY = Capabilities(tool_search=True, count_tokens=True, runs_claude=True)
FIRST_PARTY = replace(GATEWAY, advisor=True, web_search=True, web_fetch=True, renew=True, is_strict=True)
