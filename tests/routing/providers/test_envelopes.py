"""What each cloud is sent, with no sockets."""

import base64
import json

import pytest

from proxy.config.schema import Provider
from proxy.messages.errors import ApiError
from proxy.routing.providers.model_ids import bedrock_id, foundry_id, mantle_id, vertex_id
from tests.support.blocks import ADVISOR_TOOL, OPUS, SONNET, ask, function
from tests.support.mending import plan, table_for
from tests.support.upstream import whole

HAIKU = "claude-haiku-4-5-20251001"
BEDROCK = '[providers.p]\nformat = "bedrock"\nregion = "eu-west-1"\n'
VERTEX = '[providers.p]\nformat = "vertex"\nregion = "eu"\nproject = "demo"\n'
MODELS = "/projects/demo/locations/eu/publishers/anthropic/models"


@pytest.mark.parametrize(
    ("name", "region", "wanted"),
    [
        (HAIKU, "us-west-2", f"us.anthropic.{HAIKU}-v1:0"),
        ("claude-haiku-4-5", "eu-central-1", f"eu.anthropic.{HAIKU}-v1:0"),
        ("claude-haiku-4-5@20251001", "ap-northeast-1", f"jp.anthropic.{HAIKU}-v1:0"),
        ("claude-sonnet-4-0", "ap-northeast-1", "apac.anthropic.claude-sonnet-4-20250514-v1:0"),
        ("claude-opus-4-6", "ap-southeast-2", "au.anthropic.claude-opus-4-6-v1"),
        (SONNET, "ap-south-1", f"apac.anthropic.{SONNET}"),
        (OPUS, "us-gov-west-1", f"us-gov.anthropic.{OPUS}"),
        (OPUS, "sa-east-1", f"global.anthropic.{OPUS}"),
        (f"global.anthropic.{OPUS}", "eu-west-1", f"global.anthropic.{OPUS}"),
    ],
)
def test_bedrocks_id_keeps_to_the_regions_geography(name, region, wanted):
    assert bedrock_id(name, Provider(region=region)) == wanted


def test_the_other_clouds_ids():
    names = HAIKU, "claude-haiku-4-5", OPUS, "mine"
    assert [vertex_id(name, Provider()) for name in names] == [*["claude-haiku-4-5@20251001"] * 2, OPUS, "mine"]
    assert [mantle_id(name, Provider()) for name in names] == [
        *["anthropic.claude-haiku-4-5"] * 2,
        f"anthropic.{OPUS}",
        "mine",
    ]
    assert [foundry_id(name, Provider()) for name in names] == [*["claude-haiku-4-5"] * 2, OPUS, "mine"]


@pytest.mark.parametrize(("config", "stream"), [(BEDROCK, b""), (VERTEX, b'"stream" : true, ')])
def test_only_the_envelope_changes(config, stream):
    rest = b'"messages":[ {"content":"caf\\u00e9 \\"model\\":1",  "role":"user"} ], "max_tokens":1.0e1'
    body = plan(b'{"stream" : true, %b,"model":"%b"}' % (rest, OPUS.encode()), table_for(config), betas=())[1]
    assert body.startswith(b'{%b%b,"anthropic_version":"' % (stream, rest))
    assert "model" not in json.loads(body)


def test_a_models_name_stays_one_path_segment():
    request = ask(model="../a b?c#d;e:f%2F\r\né")
    escaped = "..%2Fa%20b%3Fc%23d%3Be{}f%252F%0D%0A%C3%A9"
    assert plan(request, table_for(BEDROCK))[0].request.path == f"/model/{escaped.format(':')}/invoke"
    assert plan(request, table_for(VERTEX))[0].request.path == f"{MODELS}/{escaped.format('%3A')}:rawPredict"


@pytest.mark.parametrize("config", [BEDROCK, VERTEX])
@pytest.mark.parametrize("name", [".", "p/..", "x" * 3000])
def test_a_name_that_cannot_be_a_segment_is_refused(config, name):
    with pytest.raises(ApiError, match="is not the name of a model"):
        plan(ask(model=name), table_for(config))


def test_betas_are_renamed_and_those_never_taken_are_left_out():
    betas = "advanced-tool-use-2025-11-20", "prompt-caching-scope-2026-01-05", "new-2099-01-01"
    request = ask(anthropic_beta=["own-2099-01-01"], fallbacks=[{"model": SONNET}], novel=1)
    made, body = plan(request, table_for(BEDROCK), betas=betas)
    body = json.loads(body)
    assert body["anthropic_beta"] == ["new-2099-01-01", "own-2099-01-01", "tool-search-tool-2025-10-19"]
    assert "fallbacks" not in body and body["novel"] == 1
    assert not made.request.betas and made.reasons == ["cloud-bridged"]


@pytest.mark.parametrize(("more", "betas"), [("", 1), ("capabilities = { tool_search = false }", 0)])
def test_deferred_tools_and_their_beta_go_together(more, betas):
    made, body = plan(ask(tools=[function("Late", defer_loading=True)]), table_for(VERTEX + more), betas=())
    assert made.request.betas == ("tool-search-tool-2025-10-19",) * betas and body.count(b"defer_loading") == betas


@pytest.mark.parametrize(
    ("url", "model", "advisor", "web_search"),
    [
        ("bedrock-runtime.eu-west-1.amazonaws.com/anthropic", f"eu.anthropic.{HAIKU}-v1:0", False, False),
        ("bedrock-mantle.us-east-1.api.aws/anthropic", "anthropic.claude-haiku-4-5", False, False),
        ("aws-external-anthropic.us-east-1.api.aws", HAIKU, True, True),
        ("claude.googleapis.com/v1/projects/p/locations/global/workspaces/w/invoke", HAIKU, True, True),
        ("mine.services.ai.azure.com/anthropic", "claude-haiku-4-5", False, True),
        ("claude.googleapis.com.example.com", HAIKU, False, False),
    ],
)
def test_a_native_endpoints_host_tells_what_it_takes(url, model, advisor, web_search):
    table = table_for(f'[providers.p]\nbase_url = "https://{url}"\napi_key = "k"')
    made, body = plan(ask(tools=[ADVISOR_TOOL], model=HAIKU), table)
    assert (made.request.path, json.loads(body)["model"], b"advisor" in body) == ("/v1/messages", model, advisor)
    assert table.default.capabilities.web_search == web_search


async def test_bedrock_counts_a_request_that_could_be_sent(serve, upstream):
    proxy = await serve(upstream, config=BEDROCK + 'base_url = "${UP}"\napi_key = "k"')
    upstream.will(whole({"inputTokens": 7}))
    request = ask(model=SONNET, thinking={"type": "enabled", "budget_tokens": 5000})
    assert (await proxy.post(request, "/v1/messages/count_tokens?beta=true")).json == {"input_tokens": 7}
    inner = json.loads(base64.b64decode(upstream.seen[0].json["input"]["invokeModel"]["body"]))
    assert upstream.seen[0].target == f"/model/anthropic.{SONNET}/count-tokens" and inner["max_tokens"] == 5001
