"""What `--simulate` makes of a config: the same providers and routes, with nothing real behind them."""

from msgspec.structs import replace

from proxy.config.schema import CLOUD_AUTHS, Config, Provider


def simulated(config: Config, url: str) -> Config:
    """Point every provider at the simulator, which listens at `url`."""
    providers = {name: _stand_in(name, provider, url) for name, provider in config.providers.items()}
    return replace(config, providers=providers, server=replace(config.server, state=None))


def _stand_in(name: str, provider: Provider, url: str) -> Provider:
    if provider.auth in CLOUD_AUTHS:
        provider = replace(provider, auth=None, aws_service=None, api_key=f"simulated-{name}")
    if provider.format == "anthropic":
        return replace(provider, base_url=url, first_party=True)
    return replace(provider, base_url=url if provider.format == "bedrock" else f"{url}/v1")
