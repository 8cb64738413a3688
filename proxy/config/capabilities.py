"""What a provider's `capabilities` table may say. Each key left out keeps its destination's default."""

from msgspec import Struct


class Overrides(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    advisor: bool | None = None
    tool_search: bool | None = None
    web_search: bool | None = None
    web_fetch: bool | None = None
    count_tokens: bool | None = None
