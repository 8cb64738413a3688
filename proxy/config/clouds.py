"""The settings of a provider that follow from others."""

from proxy.config.problems import ConfigError
from proxy.config.schema import Provider


def complete_provider(path: str, provider: Provider) -> Provider:
    """The provider with its defaults filled in. `path` is where it stands in the file."""
    if not provider.base_url:
        raise ConfigError(f"{path}.base_url: missing. Add it, as a non-empty string in quotes.")
    return provider
