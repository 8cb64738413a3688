"""The table of provider formats."""

from collections.abc import Callable

from proxy.config import schema
from proxy.config.clouds import endpoint_of
from proxy.messages.repairs import healing
from proxy.routing.providers import bridge
from proxy.routing.providers.anthropic import Anthropic
from proxy.routing.providers.base import Provider
from proxy.routing.providers.bedrock import Bedrock
from proxy.routing.providers.cloud import Cloud
from proxy.routing.providers.cloud_auth import CloudAuth
from proxy.routing.providers.openai import OpenAI
from proxy.routing.providers.vertex import Vertex


class _OpenAIAtCloud(CloudAuth, OpenAI):
    """An OpenAI-style provider that takes a cloud's credential."""


def _openai(name: str, settings: schema.Provider, *, is_default: bool) -> Provider:
    return (_OpenAIAtCloud if settings.auth in schema.CLOUD_AUTHS else OpenAI)(name, settings, is_default=is_default)


def _messages_api(name: str, settings: schema.Provider, *, is_default: bool) -> Provider:
    is_cloud = endpoint_of(settings) is not None or settings.auth in schema.CLOUD_AUTHS
    return (Cloud if is_cloud else Anthropic)(name, settings, is_default=is_default)


FORMATS: dict[str, Callable[..., Provider]] = {
    "anthropic": _messages_api,
    "openai-chat": _openai,
    "openai-responses": _openai,
    "bedrock": Bedrock,
    "vertex": Vertex,
}
HEAL_CAUSES = (*dict.fromkeys(heal.cause for heal in (*bridge.HEALS, *OpenAI.heals)), *healing.OWN_EDITS)
