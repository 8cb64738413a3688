"""A provider's settings that follow from others, and the mistakes that its cloud settings can hold."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from proxy.config.problems import ConfigError
from proxy.config.schema import CLOUD_AUTHS, Provider
from proxy.config.urls import parse_url

_AWS_REGION = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"
_AWS_HOST = r"(?:vpce-[\w-]+\.)?%s(?:-fips)?\.(?P<region>" + _AWS_REGION + r")\.(?:(?:vpce\.)?amazonaws\.com|api\.aws)"
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CREDENTIAL_HEADERS = {"authorization", "x-api-key", "api-key"}
_RESERVED_HEADERS = {
    *("host", "connection", "content-length", "content-type", "content-encoding", "transfer-encoding", "expect"),
    *("accept-encoding", "anthropic-beta", "x-amz-date", "x-amz-content-sha256", "x-amz-security-token"),
}


class Endpoint(NamedTuple):
    title: str
    host: str  # a pattern
    auth: str
    aws_service: str | None = None


BEDROCK = Endpoint("Bedrock", _AWS_HOST % "bedrock-runtime", "aws", "bedrock")
MANTLE = Endpoint("Bedrock Mantle", _AWS_HOST % "bedrock-mantle", "aws", "bedrock-mantle")
PLATFORM = Endpoint("Claude Platform on AWS", _AWS_HOST % "aws-external-anthropic", "aws", "aws-external-anthropic")
MANAGED = Endpoint("Claude on Google Cloud", r"claude\.googleapis\.com", "google")
FOUNDRY = Endpoint("Foundry", r"[\w-]+\.services\.ai\.azure\.com", "azure")
VERTEX = Endpoint("Vertex AI", r"(?:[\w-]+-)?aiplatform(?:\.\w+\.rep)?\.googleapis\.com", "google")
_BY_FORMAT = {"bedrock": BEDROCK, "vertex": VERTEX}


def endpoint_of(provider: Provider) -> Endpoint | None:
    """The cloud that serves Claude there. Where that is in the Messages API's own format, only the host tells."""
    if provider.format != "anthropic":
        return _BY_FORMAT.get(provider.format)
    host = parse_url(provider.base_url).origin.host
    return next((e for e in (BEDROCK, MANTLE, PLATFORM, MANAGED, FOUNDRY) if re.fullmatch(e.host, host)), None)


def complete_provider(path: str, provider: Provider, *, is_default: bool = True) -> Provider:
    """The provider with its defaults filled in. `path` is where it stands in the file."""
    _check_names(path, provider)
    provider = replace(provider, base_url=provider.base_url or _usual_url(path, provider))
    try:
        host = parse_url(provider.base_url).origin.host
    except ValueError as error:
        raise ConfigError(f"{path}.base_url: {error}.") from None
    if endpoint := endpoint_of(provider):
        found = re.fullmatch(endpoint.host, host)
        region = found and found.groupdict().get("region")
        if region and provider.region not in (None, region):
            raise ConfigError(f"{path}.region: differs from the region in base_url, {region}. Remove one of them.")
        takes_callers = is_default and provider.format == "anthropic"
        has_key = provider.api_key or names_credential(provider.headers)
        auth = provider.auth or (None if has_key or takes_callers else endpoint.auth)
        service = provider.aws_service or (endpoint.aws_service if auth == "aws" else None)
        provider = replace(provider, region=provider.region or region, auth=auth, aws_service=service)
    if provider.geography is not None and endpoint is not BEDROCK:
        raise ConfigError(f"{path}.geography: only Bedrock's model ids have one. Remove it.")
    _check_place(path, provider)
    _check_auth(path, provider, endpoint)
    _check_headers(path, provider)
    return provider


def _usual_url(path: str, provider: Provider) -> str:
    region = provider.region
    if provider.format not in _BY_FORMAT:
        raise ConfigError(f"{path}.base_url: missing. Add it, as a non-empty string in quotes.")
    _check_place(path, provider)
    if provider.format == "bedrock":
        return f"https://bedrock-runtime.{region}.amazonaws.com"
    if region in ("us", "eu"):
        return f"https://aiplatform.{region}.rep.googleapis.com/v1"
    return f"https://{'' if region == 'global' else f'{region}-'}aiplatform.googleapis.com/v1"


def _check_names(path: str, provider: Provider) -> None:
    """Check the settings that become part of a host, a path or a signature."""
    region = r"global|us|eu|[a-z]+-[a-z]+\d+" if provider.format == "vertex" else _AWS_REGION
    for key, pattern, example in (
        ("region", region, _example_region(provider)),
        ("project", r"[a-z0-9][a-z0-9.:-]*", '"my-project"'),
        ("aws_service", r"[a-z0-9-]+", '"bedrock"'),
    ):
        if (value := getattr(provider, key)) is not None and not re.fullmatch(pattern, value, re.ASCII):
            raise ConfigError(f"{path}.{key}: is not written as the cloud writes one, such as {example}.")


def _example_region(provider: Provider) -> str:
    return '"global", "eu" or "us-east5"' if provider.format == "vertex" else '"us-east-1"'


def _check_place(path: str, provider: Provider) -> None:
    if provider.region is None and (provider.format in _BY_FORMAT or provider.auth == "aws"):
        raise ConfigError(f"{path}.region: missing. Add one, such as {_example_region(provider)}.")
    if provider.format == "vertex" and provider.project is None:
        raise ConfigError(f"{path}.project: missing. Add the id of the Google Cloud project.")
    if provider.format != "vertex" and provider.project is not None:
        raise ConfigError(f'{path}.project: only format = "vertex" takes one. Remove it.')


def _check_auth(path: str, provider: Provider, endpoint: Endpoint | None) -> None:
    auth = provider.auth
    if auth in CLOUD_AUTHS:
        if provider.api_key is not None:
            raise ConfigError(f'{path}.auth: "{auth}" uses the cloud\'s credentials, not an api_key. Keep one of them.')
        if endpoint is not None and endpoint.auth != auth:
            raise ConfigError(f'{path}.auth: {endpoint.title} takes "{endpoint.auth}" or an api_key, not "{auth}".')
        if parse_url(provider.base_url).is_anthropic:
            raise ConfigError(f"{path}.auth: Anthropic's own API takes an api_key, not a cloud's credentials.")
    elif auth is not None and provider.format in _BY_FORMAT and provider.api_key is None:
        raise ConfigError(f'{path}.api_key: missing, and auth = "{auth}" sends one. Add it, or remove auth.')
    if auth == "aws" and provider.aws_service is None:
        raise ConfigError(f'{path}.aws_service: missing, and the host does not tell. Add it, such as "bedrock".')
    if auth != "aws" and provider.aws_service is not None:
        raise ConfigError(f'{path}.aws_service: needs auth = "aws". Remove it.')


def _check_headers(path: str, provider: Provider) -> None:
    seen = set()
    for name, value in (provider.headers or {}).items():
        if not _HEADER_NAME.fullmatch(name):
            raise ConfigError(f"{path}.headers: a name holds only letters, digits and hyphens, with no colon or space.")
        if name.lower() in _RESERVED_HEADERS:
            raise ConfigError(f"{path}.headers.{name}: Seamline sets this header itself. Remove it.")
        if name.lower() in seen:
            raise ConfigError(f"{path}.headers.{name}: is given twice, in different letter case. Keep one.")
        if not (value.isascii() and value.isprintable()):
            raise ConfigError(f"{path}.headers.{name}: may hold only printable ASCII. Paste it again.")
        seen.add(name.lower())
    style = provider.auth or ("x-api-key" if provider.format == "anthropic" else "bearer")
    used = style if style in _CREDENTIAL_HEADERS else "authorization"
    if provider.has_credential and used in seen:
        raise ConfigError(f"{path}.headers.{used}: the provider's credential goes in this header. Keep one of them.")


def names_credential(headers: Mapping[str, str] | None) -> bool:
    return any(name.lower() in _CREDENTIAL_HEADERS for name in headers or ())
