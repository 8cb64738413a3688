"""What each cloud calls a model. A name that is not in Anthropic's style is taken to be the cloud's own id."""

import re
from urllib.parse import quote

from proxy.config.schema import Provider
from proxy.messages.errors import ApiError

_NAME = re.compile(r"(claude-[a-z0-9-]{1,60}?)(?:[-@](\d{8}))?")
# Later models have no date in their ids.
_DATES = {
    "claude-opus-4": "20250514",
    "claude-sonnet-4": "20250514",
    "claude-opus-4-1": "20250805",
    "claude-sonnet-4-5": "20250929",
    "claude-haiku-4-5": "20251001",
    "claude-opus-4-5": "20251101",
}
_FIRST_WITH_COUNTRIES = "20250929"  # earlier models have one profile for all of Asia and the Pacific
_GEOGRAPHIES = {
    "us-gov-": "us-gov",
    "us-": "us",
    "eu-": "eu",
    **dict.fromkeys(("ap-northeast-1", "ap-northeast-3"), "jp"),
    **dict.fromkeys(("ap-southeast-2", "ap-southeast-4"), "au"),
    "ap-": "apac",
}
_LONGEST_ID = 2048
_CONTEXT_SUFFIX = re.compile(r"\[\d{1,4}[km]\]$", re.IGNORECASE)


def without_context_suffix(name: str) -> str:
    """Clients ask for a long context with a suffix such as `[1m]`, which is no part of any model's id."""
    return _CONTEXT_SUFFIX.sub("", name) if name.endswith("]") else name


def _parts(name: str) -> tuple[str, str]:
    """A model's undated name and its date; nothing for a name in another style."""
    if (found := _NAME.fullmatch(name)) is None:
        return "", ""
    short = found[1].removesuffix("-0")
    return short, found[2] or _DATES.get(short, "")


def geography(settings: Provider) -> str:
    """The prefix of a Bedrock id. A model with no profile there is refused, and never sent elsewhere unasked."""
    region = settings.region or ""
    usual = next((prefix for start, prefix in _GEOGRAPHIES.items() if region.startswith(start)), "global")
    return settings.geography or usual


def bedrock_id(name: str, settings: Provider) -> str:
    short, date = _parts(name)
    if not short:
        return name
    prefix = geography(settings)
    if settings.geography is None and prefix in ("jp", "au") and date and date < _FIRST_WITH_COUNTRIES:
        prefix = "apac"
    suffix = f"-{date}-v1:0" if date else "-v1" if short == "claude-opus-4-6" else ""
    return f"{prefix}.anthropic.{short}{suffix}"


def without_geography(model_id: str) -> str:
    return re.sub(r"^[a-z-]+\.(?=anthropic\.)", "", model_id)


def vertex_id(name: str, settings: Provider) -> str:
    short, date = _parts(name)
    return f"{short}@{date}" if date else name


def mantle_id(name: str, settings: Provider) -> str:
    short, _ = _parts(name)
    return f"anthropic.{short}" if short else name


def foundry_id(name: str, settings: Provider) -> str:
    """The name that a deployment gets unless its maker chooses another."""
    return _parts(name)[0] or name


def path_segment(model_id: str, safe: str) -> str:
    """Escape an id for a path. It comes from the client, and must not steer the credential to another path."""
    if model_id in ("", ".", "..") or len(model_id) > _LONGEST_ID:
        raise ApiError(400, f'model: "{model_id[:100]}" is not the name of a model.')
    return quote(model_id, safe, errors="replace")
