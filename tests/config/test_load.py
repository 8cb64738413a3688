import sys

import pytest

from proxy.config.checks import check_exposure, check_extras
from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.routing.table import RoutingTable

PROVIDER = '[providers.a]\nbase_url = "http://127.0.0.1:1"\napi_key = "top-secret"\n'
ISSUER = PROVIDER + '[issuers.i]\nissuer = "https://id.invalid"\naudience = "seamline"\nrequire = {}\n'
TEAM = "[teams.t]\nbudget_usd = 1\n"


def load(tmp_path, text, environ=None, **options):
    path = tmp_path / "seamline.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Source(path, environ or {}, **options).load()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[server]\nprot = 1", 'server.prot: unknown key. Did you mean "port"?'),
        ("[provider.a]", 'provider: unknown key. Did you mean "providers"?'),
        ('[server]\nrepair = "yes"', 'server.repair: must be one of "observe", "off", "on"'),
        ("[server]\nport = 70000", "server.port: must be a whole number from 0 to 65535"),
        ("[server\n", "is not valid TOML"),
        ("[server]\nhost = \u201cx\u201d", "straight quotes"),
        ("providers = 1", "providers: must be a table"),
        ("[providers.a]", "providers.a.base_url: missing"),
        ('[providers.a]\nbase_url = "localhost:1"', "providers.a.base_url: it must start with http"),
        ('[providers.a]\nbase_url = "${NOPE}"', "providers.a.base_url: the variable NOPE is not set"),
        ('[providers.a]\nbase_url = "${NOPE"', "a variable is written ${NAME}"),
        (PROVIDER + 'forward_advisor_tool = "maybe"', "providers.a.forward_advisor_tool: must be true or false"),
        (PROVIDER + "forward_advisor_tool = true\nforwardAdvisorTool = false", "disagree"),
        (PROVIDER.replace("top-", "top\\n"), "providers.a.api_key: may hold only printable ASCII"),
        ('default_provider = "aa"\n' + PROVIDER, 'default_provider: no provider is named "aa". Did you mean "a"?'),
        (PROVIDER + '[combos.c]\ntargets = ["m"]', 'combos.c.targets: "m" must be written provider/model'),
        (PROVIDER + '[combos.c]\ntargets = "a/m"', "combos.c.targets: must be a non-empty list"),
        (PROVIDER + '[combos.c]\ntargets = ["a/m"]\nstrategy = "balance"\nweights = [1, 2]', "one for each"),
        (PROVIDER + "[keys.k]", "keys.k: give exactly one"),
        (PROVIDER + '[keys.k]\nkey_sha256 = "top-secret"', "keys.k.key_sha256: must be 64 hexadecimal digits"),
        (PROVIDER + '[keys.k]\nkey = "top-secret"\n[keys.l]\nkey = "top-secret"', "is the same key as keys.k"),
        ('[keys.k]\nkey = "top-secret"', "providers.anthropic.api_key: missing"),
        (ISSUER.replace("require = {}", ""), "issuers.i.require: missing"),
        (ISSUER.replace("{}", "{ groups = ['a'] }"), "issuers.i.require: must be a table of strings or booleans"),
        (ISSUER.replace("{}", '"staff"'), "issuers.i.require: must be a table"),
        (ISSUER.replace('"seamline"', '""'), "issuers.i.audience: must be"),
        (ISSUER.replace('audience = "seamline"', ""), "issuers.i.audience: missing"),
        (ISSUER.replace("https", "http"), "issuers.i.issuer: an issuer's URL must start with https://"),
        (ISSUER.replace("https://", ""), "issuers.i.issuer: it must start with"),
        (ISSUER.replace("invalid", "invalid/.well-known/openid-configuration"), "issuers.i.issuer: must be the"),
        (ISSUER + 'jwks_url = "http://id.invalid/keys"', "issuers.i.jwks_url: an issuer's URL must"),
        (ISSUER.replace("issuers.i", 'issuers."a:b"'), "issuers.a:b: a name is"),
        (ISSUER + 'key = "top-secret"', "issuers.i.key: unknown key"),
        (ISSUER + 'priority = "high"', "issuers.i.priority: must be one of"),
        (ISSUER + 'providers = ["b"]', "issuers.i.providers: no provider"),
        (ISSUER + 'expires = "2027-02-30"', "issuers.i.expires: is not a date"),
        (ISSUER.removeprefix(PROVIDER), "providers.anthropic.api_key: missing"),
        (ISSUER + '[keys."i:ana"]\nkey = "top-secret"', "keys.i:ana: is a person"),
        (ISSUER + '[keys."ii:ana"]', 'No issuer is named "ii". Did you mean "i"?'),
        (ISSUER + 'budget_usd = 1\n[keys."i:ana"]\npaths = ["/v1/*"]', "keys.i:ana.paths: reaches"),
        (PROVIDER + TEAM + '[keys.k]\nkey = "k"\nteam = "t"\npaths = ["/v1/*"]', "keys.k.paths: reaches"),
        (TEAM + '[server]\nstate = "redis://cache"', "teams.t.budget_usd: server.state suggests replicas"),
        ('[server]\ntrusted_proxies = ["lb"]', 'server.trusted_proxies: "lb" is not'),
        ('[server]\nadmin_token = "top-secret"\nviewer_token = "top-secret"', "server.viewer_token: must differ"),
        ('server.viewer_token = "top-secret"\nkeys.k.key = "top-secret"', "same key as server.viewer_token"),
        ('[advisor]\nmode = "always"', "advisor.model: missing"),
        ('[server]\nstate = "localhost"', "server.state: must be a redis://"),
        ('[server]\nledger = "postgresql:/me:top-secret@db/x"', "server.ledger: must be a file"),
        ('[server]\nledger = ":memory:"', "server.ledger: must be a file"),
        ("[prices.gpt-4.1]\ninput = 1", 'needs quotes: [prices."gpt-4.1"]'),
        (PROVIDER + 'header = { a = "b" }', 'providers.a.header: unknown key. Did you mean "headers"?'),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, text, words):
    with pytest.raises(ConfigError) as error:
        load(tmp_path, text)
    assert str(error.value).startswith(f"{tmp_path}/seamline.toml: ")
    assert words in str(error.value) and "secret" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_and_trailing_slashes_are_harmless(tmp_path, encoding):
    text = PROVIDER.replace(':1"', ':1/v1/"').replace("\n", "\r\n")
    assert RoutingTable(load(tmp_path, text.encode(encoding))).default.url.path == "/v1"


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    text = '[server]\nport = "${FILE_PORT}"\nworkers = 1\nrepair = "off"'
    environ = {"FILE_PORT": "1\n", "SEAMLINE_WORKERS": "2", "SEAMLINE_REPAIR": "on", "SEAMLINE_TOOL_SEARCH": "0"}
    server = load(tmp_path, text, environ, flags={"repair": "observe", "port": None}).server
    assert (server.port, server.workers, server.repair, server.tool_search) == (1, 2, "observe", False)
    with pytest.raises(ConfigError, match="SEAMLINE_PORT: must be a whole number"):
        load(tmp_path, "", {"SEAMLINE_PORT": "tcp://x"})


def test_with_no_config_callers_own_credentials_go_to_anthropic():
    table = RoutingTable(Source().load())
    assert (table.server.host, table.server.port) == ("127.0.0.1", 8790)
    assert table.default.url.shown == "https://api.anthropic.com"
    assert table.default.capabilities.is_strict and table.default.uses_caller_credential


def test_an_upstream_flag_is_a_gateway_that_keeps_model_prefixes():
    table = RoutingTable(Source(upstream="http://127.0.0.1:1").load())
    assert not table.default.capabilities.is_strict and table.resolve("anthropic/claude").lane == "native"


@pytest.mark.parametrize(
    ("url", "is_first_party"),
    [
        ("https://api.anthropic.com", True),
        ("https://API.anthropic.com:443/", True),
        ("https://api.anthropic.com.example", False),
        ("https://api.anthropic.com@example.com", False),
        ("https://user@api.anthropic.com", False),
        ("https://example.com/api.anthropic.com", False),
        ("https://example.com#@api.anthropic.com", False),
        ("http://api.anthropic.com", False),
        ("http://api.anthropic.com:443", False),
        ("https://api.anthropic.com:8443", False),
    ],
)
def test_look_alike_hosts_are_gateways(url, is_first_party):
    destination = RoutingTable(Source().load(f'providers.a.base_url = "{url}"')).default
    assert destination.capabilities.is_strict == destination.capabilities.advisor == is_first_party


def test_an_unguarded_provider_key_stays_on_loopback():
    check_exposure(Source().load(PROVIDER), "::1")
    check_exposure(Source().load(PROVIDER + '[keys.k]\nkey = "k"'), "0.0.0.0")
    with pytest.raises(ConfigError, match="refusing to listen"):
        check_exposure(Source().load(PROVIDER), "0.0.0.0")


def test_an_issuer_needs_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jwt", None)
    check_extras(load(tmp_path, PROVIDER))
    with pytest.raises(ConfigError, match=r"issuers\.i: needs the oidc extra"):
        check_extras(load(tmp_path, ISSUER))
