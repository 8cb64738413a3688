"""Whose credential goes where, who pays, and where a request may run."""

import botocore.compat
import pytest

from proxy.app.cli.check import check
from proxy.config.problems import ConfigError
from proxy.routing.providers.credentials import credential_for
from proxy.simulator.messages import event, events
from tests.support.blocks import ADVISOR_TOOL, OPUS, SONNET, ask, human, kinds
from tests.support.clouds import AWS_KEYS, BEDROCK, BOTH, KEY, VERTEX
from tests.support.events import chat_stream, message, parse, stream
from tests.support.frames import aws_refuses, binary, framed
from tests.support.mending import sent, table_for
from tests.support.upstream import refuses, sse

CHAT = '[providers.chat]\nformat = "openai-chat"\nbase_url = "${UP}/v1"\n'
GATEWAY = '[providers.gateway]\nbase_url = "${UP}"\n'
OWN_KEY = '[keys.own]\nkey = "own-key"\nown_credential = true\n'
MANTLE = '[providers.p]\nbase_url = "https://bedrock-mantle.us-east-1.api.aws/anthropic"\n' + KEY
BILLED = {"type": "billing_policy", "bill_to": "user_profile"}


def table(config):
    return table_for(config.replace("${UP}", "http://127.0.0.1:1"))


@pytest.mark.parametrize("more", ["", KEY + OWN_KEY])
@pytest.mark.parametrize(
    ("headers", "sent_on"),
    [
        ({"x_api_key": "sk-ant-api03-made-up"}, None),
        ({"x_api_key": None, "authorization": "Bearer sk-ant-oat01-made-up"}, None),
        ({"x_api_key": "sk-ant-api03-made-up", "authorization": "Bearer local"}, "Bearer local"),
        ({"x_api_key": "local"}, "Bearer local"),
    ],
)
async def test_an_anthropic_credential_never_goes_to_a_chat_server(serve, upstream, more, headers, sent_on):
    proxy = await serve(upstream, config=CHAT + more)
    await proxy.post(ask(), seamline_key="own-key", **headers)
    await proxy.get("/v1/models", seamline_key="own-key", **headers)
    assert [seen.headers.get("authorization") for seen in upstream.seen] == [sent_on] * 2


@pytest.mark.parametrize(
    ("config", "workspace"),
    [
        (GATEWAY, "clients"),
        (GATEWAY + KEY + OWN_KEY, "clients"),
        (GATEWAY + KEY, None),
        (GATEWAY + 'headers = { x-api-key = "cloud-secret" }', None),
        (GATEWAY + 'headers = { anthropic-workspace-id = "operators" }', "operators"),
        (VERTEX + KEY, None),
    ],
)
async def test_a_clients_workspace_goes_only_with_its_own_credential(serve, upstream, config, workspace):
    proxy = await serve(upstream, config=config)
    await proxy.post(ask(), seamline_key="own-key", anthropic_workspace_id="clients")
    assert upstream.seen[0].headers.get("anthropic-workspace-id") == workspace


@pytest.mark.parametrize("config", [BEDROCK + KEY, MANTLE])
def test_the_users_profile_moves_into_the_body(config):
    assert sent(ask(), table(config), user_profile=b"uprof_1")["user_profile_id"] == "uprof_1"
    assert sent(ask(user_profile_id="mine"), table(config), user_profile=b"uprof_1")["user_profile_id"] == "mine"
    assert "user_profile_id" not in sent(ask(), table(config)) | sent(ask(), table(VERTEX), user_profile=b"uprof_1")


async def test_a_clients_profile_header_reaches_bedrock_in_the_body_alone(serve, upstream):
    await (await serve(upstream, config=BEDROCK + KEY)).post(ask(), anthropic_user_profile_id="clients")
    (seen,) = upstream.seen
    assert seen.json["user_profile_id"] == "clients" and "anthropic-user-profile-id" not in seen.headers


async def test_a_providers_own_profile_header_moves_too(serve, upstream):
    proxy = await serve(upstream, config=BEDROCK + KEY + 'headers = { Anthropic-User-Profile-Id = "operators" }')
    await proxy.post(ask(), anthropic_user_profile_id="clients")
    (seen,) = upstream.seen
    assert seen.json["user_profile_id"] == "operators" and "anthropic-user-profile-id" not in seen.headers


@pytest.mark.parametrize("field", [{"inference_geo": "us"}, {"compaction": {}}, {"billing_policy": BILLED}])
async def test_an_essential_field_rules_out_translated_targets(serve, upstream, field):
    proxy = await serve(upstream, config=f'combos.both.targets = ["gateway/{OPUS}", "chat/m"]\n{GATEWAY}{CHAT}')
    upstream.will(refuses(529))
    assert (await proxy.post(ask(model="both", **field))).status == 529 and len(upstream.seen) == 1
    got = await proxy.post(ask(model="chat/m", **field))
    assert got.status == 400 and got.error.startswith(*field) and len(upstream.seen) == 1
    await proxy.post(ask(model="chat/m", inference_geo="global", compaction=None))
    assert len(upstream.seen) == 2


async def test_a_consultation_keeps_to_the_requests_geography(serve, simulator):
    config = f'default_provider = "gateway"\nadvisor = {{mode = "always", model = "chat/m"}}\n{GATEWAY}{CHAT}'
    proxy = await serve(simulator, config=config)
    got = await proxy.post(ask(human("[sim: advisor]"), tools=[ADVISOR_TOOL], inference_geo="us"))
    assert kinds(got.message["content"]) == ["server_tool_use", "advisor_tool_result", "text"]
    assert {received.path for received in simulator.received} == {"/v1/messages"}


@pytest.mark.parametrize("cloud", ["aws", "google"])
@pytest.mark.parametrize(
    ("field", "beta"),
    [({"compaction": {}}, "compact-2026-09-04"), ({"billing_policy": BILLED}, "user-profiles-billing-2026-10-01")],
)
async def test_a_clouds_refusal_of_an_essential_field_or_its_beta_is_passed_on(serve, simulator, cloud, field, beta):
    proxy, request = await serve(simulator, config=BOTH), ask(model=f"{cloud}/{OPUS}")
    assert (await proxy.post(request, anthropic_beta=beta)).status == 200
    simulator.received.clear()
    assert "beta" in (await proxy.post(request | field, anthropic_beta=beta)).error
    assert (await proxy.post(request | field)).error.startswith(*field)
    assert [received.refusal is not None for received in simulator.received] == [True, True]


@pytest.mark.parametrize("words", ["invalid beta flag", "context_management: Extra inputs are not permitted"])
async def test_a_summary_keeps_its_beta_when_context_editing_is_refused(serve, upstream, words):
    proxy, betas = await serve(upstream, config=BEDROCK + KEY), "compact-2026-09-04,context-management-2025-06-27"
    upstream.will(aws_refuses(400, "ValidationException", words))
    await proxy.post(ask(compaction={}, context_management={"edits": []}), anthropic_beta=betas)
    assert upstream.seen[1].json.get("anthropic_beta") == ["compact-2026-09-04"]


async def test_the_last_resend_keeps_the_users_profile(serve, upstream):
    proxy = await serve(upstream, config=GATEWAY)
    upstream.will(*(refuses(400, f"{name}: Extra inputs are not permitted") for name in ("novel", "newer")))
    await proxy.post(ask(novel=1, newer=2, newest=3, user_profile_id="uprof_1"))
    assert upstream.seen[2].json == ask(user_profile_id="uprof_1")


async def test_a_consultation_at_bedrock_names_the_users_profile(serve, simulator):
    config = f'advisor = {{mode = "always", model = "aws/{OPUS}"}}\n{BEDROCK}{KEY}'
    proxy = await serve(simulator, config=config)
    await proxy.post(ask(human("[sim: advisor]"), tools=[ADVISOR_TOOL]), anthropic_user_profile_id="uprof_1")
    assert [b'"user_profile_id":"uprof_1"' in received.body for received in simulator.received] == [True] * 3


async def test_a_model_with_no_profile_in_the_geography_is_not_sent_elsewhere_unasked(serve, simulator):
    singapore = BEDROCK.replace("us-east-1", "ap-southeast-1") + KEY
    got = await (await serve(simulator, config=singapore)).post(ask(model=SONNET))
    assert got.status == 404 and "identifier is invalid" in got.error and 'geography = "global"' in got.error
    proxy = await serve(simulator, config=singapore + 'geography = "global"')
    assert (await proxy.post(ask(model=SONNET))).status == 200
    assert [received.path.split(".")[0] for received in simulator.received] == ["/model/apac", "/model/global"]


@pytest.fixture
def checked(tmp_path, capsys):
    def run(config):
        (tmp_path / "seamline.toml").write_text(config.replace("${UP}", "http://127.0.0.1:1"))
        check(tmp_path / "seamline.toml")
        return capsys.readouterr().out

    return run


def test_check_names_the_geography_and_its_key(checked):
    assert 'eu. A model with no profile there gets a 404. geography = "' in checked(BEDROCK + KEY + 'geography = "eu"')
    with pytest.raises(ConfigError, match="geography: only Bedrock"):
        checked(VERTEX + KEY + 'geography = "eu"')


@pytest.mark.parametrize("profile", ["login_session = me", "role_arn = r\nsource_profile = login"])
def test_check_says_what_an_aws_login_needs(checked, tmp_path, monkeypatch, profile):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(f"[default]\n{profile}\n[profile login]\nlogin_session = me\n")
    monkeypatch.setattr(botocore.compat, "EC", None, raising=False)
    with pytest.raises(ConfigError, match=r"botocore\[crt\]"):
        checked(BEDROCK)
    monkeypatch.setattr(botocore.compat, "EC", object)
    assert 'from the profile "default"' in checked(BEDROCK)


@pytest.mark.parametrize("config", [BEDROCK, CHAT + 'auth = "aws"\nregion = "us-east-1"\naws_service = "bedrock"'])
@pytest.mark.parametrize(
    ("name", "signer"),
    [("ExpiredTokenException", "SECOND"), ("UnrecognizedClientException", "SECOND"), ("AccessDenied", "AKIDEXAMPLE")],
)
async def test_awss_403_for_a_dead_credential_renews_it(serve, upstream, environment, config, name, signer):
    environment(**AWS_KEYS)
    proxy = await serve(upstream, config=config)
    upstream.will(aws_refuses(403, name, "No."))
    await credential_for("aws").get()
    environment(AWS_ACCESS_KEY_ID="SECOND")
    assert (await proxy.post(ask())).status == 403
    await proxy.post(ask())
    assert f"Credential={signer}/" in upstream.seen[1].headers["authorization"]


@pytest.mark.parametrize(
    ("config", "model_id"),
    [
        (BEDROCK, "us.anthropic.claude-opus-4-6-v1"),
        (VERTEX, "claude-opus-4-6"),
        (MANTLE, "anthropic.claude-opus-4-6"),
        (BEDROCK + 'models = { claude-opus-4-6 = "mine" }', "mine"),
        (GATEWAY + 'models = { claude-opus-4-6 = "mine" }', "mine"),
        (GATEWAY, "claude-opus-4-6[1m]"),
    ],
)
def test_a_long_context_suffix_is_no_part_of_an_id(config, model_id):
    assert table(config).default.model_id("claude-opus-4-6[1m]") == model_id


COUNTS = {"cache_read_input_tokens": 900, "cache_creation_input_tokens": 50}
METRICS = {"amazon-bedrock-invocationMetrics": {"cacheReadInputTokenCount": 900, "cacheWriteInputTokenCount": 50}}


@pytest.mark.parametrize("stop", [{"usage": COUNTS}, METRICS])
@pytest.mark.parametrize(("earlier", "billed"), [(0, (900, 50)), (7, (7, None))])
@pytest.mark.parametrize("config", [BEDROCK + KEY, GATEWAY])
async def test_cache_counts_in_the_last_event_are_billed_if_no_earlier_one_had_any(
    serve, upstream, config, stop, earlier, billed
):
    proxy = await serve(upstream, config=config)
    answer = [*stream("OK", cache_read_input_tokens=earlier)[:-1], event("message_stop", **stop)]
    upstream.will(sse(answer) if config == GATEWAY else binary(framed(answer)))
    await proxy.post(ask(stream=True))
    counts = (await proxy.logged())[0]["usage"][0]["counts"]
    assert (counts.get("cache_read"), counts.get("cache_write")) == billed


def test_the_simulator_can_hold_back_cache_counts_or_close_with_zeros():
    *earlier, stop = events(message("OK", **COUNTS), ["late"])
    assert b"cache" not in b"".join(earlier) and parse(stop)[0]["usage"].items() >= COUNTS.items()
    first, *_, closing, _ = parse(b"".join(events(message("OK"), ["zeros"])))
    assert (first["message"]["usage"]["input_tokens"], closing["usage"]) == (
        50,
        {"input_tokens": 0, "output_tokens": 5},
    )


@pytest.mark.parametrize(
    ("config", "status", "words"),
    [
        (GATEWAY + 'api_key = "no_credit"', 400, "credit balance is too low"),
        (GATEWAY + 'api_key = "capped"', 400, "API usage limits"),
        (BEDROCK + 'api_key = "expired"', 403, "security token"),
    ],
)
async def test_the_simulators_closed_accounts(serve, simulator, config, status, words):
    got = await (await serve(simulator, config=config)).post(ask())
    assert got.status == status and words in got.error


async def test_the_simulator_can_throttle_in_bedrocks_first_frame(serve, simulator):
    got = await (await serve(simulator, config=BEDROCK + KEY)).post(ask(human("[sim: throttle]"), stream=True))
    assert (got.status, got.json["error"]["type"]) == (429, "rate_limit_error")


@pytest.mark.parametrize(("keys", "sent_key"), [("", "Bearer company-secret"), (OWN_KEY, None)])
async def test_a_chat_servers_key_is_the_companys_also_when_it_is_among_the_headers(serve, upstream, keys, sent_key):
    config = """providers.chat = {base_url = "${UP}", format = "openai-chat", headers.Authorization = "%s"}\n"""
    proxy = await serve(upstream, config=config % "Bearer company-secret" + keys)
    upstream.will(sse(chat_stream({"content": "OK"})))
    await proxy.post(ask(model="gpt-5", stream=True), seamline_key="own-key", x_api_key="sk-ant-made-up")
    assert upstream.seen[0].headers.get("authorization") == sent_key
    assert (await proxy.logged())[0].get("ownCredential", False) == (sent_key is None)
