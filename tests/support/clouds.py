"""Cloud providers to configure, and an environment in which no cloud library can leave this machine."""

import os
import re
import socket

import pytest

from proxy.routing.providers.credentials import credential_for

BEDROCK = '[providers.aws]\nformat = "bedrock"\nregion = "us-east-1"\nbase_url = "${UP}"\n'
VERTEX = '[providers.google]\nformat = "vertex"\nregion = "us-east5"\nproject = "demo"\nbase_url = "${UP}/v1"\n'
KEY = 'api_key = "cloud-secret"\n'
BOTH = BEDROCK + KEY + VERTEX + KEY
AWS_KEYS = {
    "AWS_ACCESS_KEY_ID": "AKIDEXAMPLE",
    "AWS_SECRET_ACCESS_KEY": "made-up/secret",
    "AWS_SESSION_TOKEN": "made-up/session+token",
}
_CHAINS = ("botocore.session.Session.get_credentials", "google.auth.default", "azure.identity.DefaultAzureCredential")


@pytest.fixture
def cloud_environment(monkeypatch, tmp_path):
    """Sets variables. The default credential chains probe metadata addresses, so reaching one fails the test."""
    attempts, resolve = [], socket.getaddrinfo

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise OSError("tests stay on loopback")

    def only_loopback(host, *arguments, **options):
        return (resolve if host in ("127.0.0.1", "localhost") else refuse)(host, *arguments, **options)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    for name in list(os.environ):
        if re.match("AWS_|GOOGLE_|GCE_|CLOUDSDK_|AZURE_|IDENTITY_|MSI_|ANTHROPIC_|(HTTPS?|ALL)_PROXY", name, re.I):
            monkeypatch.delenv(name)
    set_variables(HOME=tmp_path, AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
    for chain in _CHAINS:
        monkeypatch.setattr(chain, refuse)
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    credential_for.cache_clear()
    yield set_variables
    credential_for.cache_clear()
    assert not attempts
