"""The table of provider formats."""

from proxy.providers.anthropic import Anthropic
from proxy.providers.base import Provider
from proxy.providers.openai import OpenAI
from proxy.repairs import healing

FORMATS: dict[str, type[Provider]] = {
    "anthropic": Anthropic,
    "openai-chat": OpenAI,
    "openai-responses": OpenAI,
}
HEAL_CAUSES = (*dict.fromkeys(heal.cause for kind in FORMATS.values() for heal in kind.heals), healing.INJECTION)
