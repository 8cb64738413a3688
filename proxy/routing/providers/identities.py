"""Each cloud's own library, asked for a credential. Everything here blocks, so `credentials` calls it in a thread.

A credential that the environment names is loaded by itself: if it is wrong, that is the error, and the search does not
go on to whatever other identity the machine has.
"""

import json
import os
from collections.abc import Callable
from datetime import UTC
from math import inf
from pathlib import Path
from time import time
from typing import Any, NamedTuple

_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_GOOGLE_FILE = "GOOGLE_APPLICATION_CREDENTIALS"
_AZURE_SCOPE = "https://ai.azure.com/.default"
_AZURE_SECRETS = ("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH")
_AWS_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
)
_AWS_PROFILE_KEYS = {"aws_access_key_id", "role_arn", "credential_process", "sso_account_id", "login_session"}
_NEEDS_CRT = "a profile made by `aws login` needs another package. Run: pip install -U 'botocore[crt]'"


class Grant(NamedTuple):
    value: Any  # a bearer token, or botocore's frozen credentials
    secrets: tuple[str, ...]
    seconds: float  # how long it is good for


class MissingCredentialError(Exception):
    """No credential could be had. The message is in Seamline's own words, so it quotes no secret."""


class CloudLogin(NamedTuple):
    title: str
    modules: tuple[str, ...]  # what the extra of the same name installs
    fetch: Callable[[], Grant]
    find: Callable[[], str | None]  # where the credential would come from, as far as files and variables tell
    advice: str


def _fetch_aws() -> Grant:
    import botocore.auth  # Signing needs this, and must not wait for an import on the loop.
    import botocore.exceptions
    import botocore.session
    from botocore.credentials import EnvProvider, RefreshableCredentials

    try:
        found = EnvProvider().load() or botocore.session.Session().get_credentials()
    except botocore.exceptions.MissingDependencyException:
        raise MissingCredentialError(_NEEDS_CRT) from None
    if found is None:
        raise MissingCredentialError("none was found")
    frozen, seconds = found.get_frozen_credentials(), inf
    if isinstance(found, RefreshableCredentials):  # This class keeps its expiry private.
        seconds = next((left for left in range(3600, 0, -5) if not found.refresh_needed(left)), 0)
    return Grant(frozen, (frozen.token or "", frozen.secret_key, frozen.access_key), seconds)


def _find_aws() -> str | None:
    from botocore.exceptions import ProfileNotFound
    from botocore.session import Session

    if os.environ.get("AWS_ACCESS_KEY_ID"):
        _need("AWS_SECRET_ACCESS_KEY")
        return "AWS_ACCESS_KEY_ID"
    session = Session()
    try:
        if _AWS_PROFILE_KEYS & (profile := session.get_scoped_config()).keys():
            _check_login(profile, session.full_config["profiles"])
            return f'the profile "{session.profile or "default"}"'
    except ProfileNotFound:
        raise MissingCredentialError(f'AWS_PROFILE names "{session.profile}", which does not exist') from None
    found = _first_set(*_AWS_VARIABLES)
    if found is None and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise MissingCredentialError("none was found")
    return found


def _check_login(profile: dict[str, Any], profiles: dict[str, Any]) -> None:
    """A role's profile is followed to its source. botocore tries keys and SSO before a login."""
    import botocore.compat

    for _ in profiles:  # the bound ends a circle of profiles
        if "role_arn" in profile:
            profile = profiles.get(profile.get("source_profile", ""), {})
    is_login = "login_session" in profile and not profile.keys() & {"aws_access_key_id", "sso_account_id"}
    if is_login and getattr(botocore.compat, "EC", None) is None:
        raise MissingCredentialError(_NEEDS_CRT)


def _fetch_google() -> Grant:
    import google.auth
    from google.auth.transport.requests import Request
    from google.oauth2 import service_account

    request: Any = Request()
    library: Any = google.auth
    accounts: Any = service_account.Credentials
    if (key := _google_key()) and key["type"] == "service_account":
        found = accounts.from_service_account_info(key, scopes=_GOOGLE_SCOPES)
    else:  # if the variable names a file of another kind, this loads it or fails
        found, _ = library.default(_GOOGLE_SCOPES)
    found.refresh(request)
    seconds = found.expiry.replace(tzinfo=UTC).timestamp() - time() if found.expiry else inf
    return Grant(found.token, (found.token,), seconds)


def _find_google() -> str | None:
    if _google_key():
        return _GOOGLE_FILE
    folder = Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config/gcloud")
    return "gcloud's login" if (folder / "application_default_credentials.json").is_file() else None


def _google_key() -> dict[str, Any] | None:
    """The variable's value is never quoted: a common mistake is to put the key itself there."""
    if not (path := os.environ.get(_GOOGLE_FILE)):
        return None
    try:
        key = json.loads(Path(path).read_bytes())
    except OSError:
        raise MissingCredentialError(f"{_GOOGLE_FILE} does not name a file that can be read") from None
    except ValueError:
        key = None
    if not isinstance(key, dict) or "type" not in key:
        raise MissingCredentialError(f"the file that {_GOOGLE_FILE} names is not a whole JSON key")
    return key


def _fetch_azure() -> Grant:
    from azure.identity import DefaultAzureCredential, EnvironmentCredential

    with EnvironmentCredential() if _find_azure() in _AZURE_SECRETS else DefaultAzureCredential() as source:
        token = source.get_token(_AZURE_SCOPE)
    return Grant(token.token, (token.token,), token.expires_on - time())


def _find_azure() -> str | None:
    if found := _first_set(*_AZURE_SECRETS, "AZURE_FEDERATED_TOKEN_FILE"):
        _need("AZURE_TENANT_ID", "AZURE_CLIENT_ID")
    return found or _first_set("IDENTITY_ENDPOINT")


def _first_set(*variables: str) -> str | None:
    return next(filter(os.environ.get, variables), None)


def _need(*variables: str) -> None:
    if unset := [name for name in variables if not os.environ.get(name)]:
        raise MissingCredentialError(f"{unset[0]} is not set")


IDENTITIES = {
    "aws": CloudLogin(
        "AWS", ("botocore",), _fetch_aws, _find_aws, "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    ),
    "google": CloudLogin(
        "Google", ("google.auth", "requests"), _fetch_google, _find_google, f"Set {_GOOGLE_FILE} to a key file"
    ),
    "azure": CloudLogin(
        "Azure",
        ("azure.identity",),
        _fetch_azure,
        _find_azure,
        "Set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET",
    ),
}
