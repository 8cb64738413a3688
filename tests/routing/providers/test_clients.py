"""Real clients. The SDK judges the simulator, our URLs and our signatures; Claude Code judges the rest."""

import json
from datetime import datetime
from hashlib import sha256

import anthropic
import pytest
from botocore.credentials import Credentials

from proxy.simulator.transcript import RefusalError
from tests.support.blocks import ADVISOR_TOOL, OPUS, SONNET, ask, human, kinds
from tests.support.claude import ADVISED, ANSWER, answered, refusals
from tests.support.clouds import AWS_KEYS, BEDROCK, BOTH, KEY, VERTEX
from tests.support.mending import table_for

HAIKU = "claude-haiku-4-5-20251001"
ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a1"
ADVISOR = f'[advisor]\nmode = "fallback"\nmodel = "google/{OPUS}"\n'
HELLO = {"max_tokens": 64, "messages": [human("Hi")]}


def bedrock_client(url, **credential):
    credential = credential or {"api_key": "k"}
    return anthropic.AsyncAnthropicBedrock(base_url=url, aws_region="us-east-1", max_retries=0, **credential)


def vertex_client(url, region="us-east5"):
    place = {"region": region, "project_id": "demo", "base_url": url and f"{url}/v1"}
    return anthropic.AsyncAnthropicVertex(**place, access_token="k", max_retries=0)


@pytest.mark.parametrize(
    ("connect", "model"),
    [
        (bedrock_client, f"us.anthropic.{OPUS}"),
        (vertex_client, "claude-haiku-4-5@20251001"),
    ],
)
async def test_the_sdk_understands_the_simulator(simulator, connect, model):
    async with connect(simulator.url) as client:
        assert (await client.messages.create(model=model, **HELLO)).content[0].text == ANSWER
        async with client.messages.stream(model=model, **HELLO) as stream:
            assert await stream.get_final_text() == ANSWER
        with pytest.raises(anthropic.RateLimitError):
            await client.messages.create(model=model, max_tokens=9, messages=[human("[sim: fail=429]")])
        with pytest.raises(anthropic.APIStatusError, match="Overloaded"):
            async with client.messages.stream(model=model, max_tokens=9, messages=[human("[sim: error]")]) as stream:
                await stream.until_done()


@pytest.mark.parametrize(
    ("connect", "config", "ours", "theirs"),
    [
        (bedrock_client, BEDROCK, HAIKU, f"us.anthropic.{HAIKU}-v1:0"),
        (bedrock_client, BEDROCK, ARN, ARN),
        (vertex_client, VERTEX, HAIKU, "claude-haiku-4-5@20251001"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_the_sdk_sends_what_we_send(serve, upstream, connect, config, ours, theirs, stream):
    proxy, beta = await serve(upstream, config=config + KEY), "context-1m-2025-08-07"
    await proxy.post({"model": ours, "stream": stream, **HELLO}, anthropic_beta=beta)
    async with connect(upstream.url) as client:
        await client.beta.messages.with_raw_response.create(model=theirs, stream=stream, betas=[beta], **HELLO)
    mine, sdks = upstream.seen
    assert mine.target == sdks.target and mine.headers.get("anthropic-beta") == sdks.headers.get("anthropic-beta")
    assert mine.json | {"anthropic_version": ""} == sdks.json | {"anthropic_version": ""}


@pytest.mark.parametrize("region", ["global", "us", "eu", "europe-west1"])
def test_the_sdk_finds_the_same_hosts(region):
    table = table_for(f'[providers.p]\nformat = "vertex"\nregion = "{region}"\nproject = "demo"')
    assert table.default.url.shown == str(vertex_client(None, region).base_url).rstrip("/")
    table = table_for('[providers.p]\nformat = "bedrock"\nregion = "us-east-1"')
    assert table.default.url.shown == str(bedrock_client(None).base_url).rstrip("/")


@pytest.mark.parametrize(
    ("config", "model", "service"),
    [
        (BEDROCK, HAIKU, "bedrock"),
        (BEDROCK + 'headers = { X-Amzn-Bedrock-Trace = "ENABLED" }', ARN, "bedrock"),
        (
            '[providers.p]\nbase_url = "${UP}/a"\nauth = "aws"\nregion = "us-east-1"\naws_service = "other"',
            OPUS,
            "other",
        ),
    ],
)
async def test_the_sdk_gives_our_request_the_same_signature(
    serve, upstream, environment, monkeypatch, config, model, service
):
    boto3 = pytest.importorskip("boto3")
    from anthropic._cloud_clients.aws import _auth

    environment(**AWS_KEYS)
    await (await serve(upstream, config=config)).post(ask(model=model), "/v1/messages?beta=true", x_amz_date="1999")
    (seen,) = upstream.seen
    signed = seen.headers["authorization"].partition("SignedHeaders=")[2].partition(",")[0].split(";")
    assert {name for name in seen.headers if name.startswith(("x-amz", "host", "content-type"))} == set(signed)
    assert seen.headers["x-amz-content-sha256"] == sha256(seen.body).hexdigest() and "x-api-key" not in seen.headers
    moment = datetime.strptime(seen.headers["x-amz-date"], "%Y%m%dT%H%M%SZ")
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: moment)
    # The session is handed its keys, so that it looks for none.
    monkeypatch.setattr(boto3.Session, "get_credentials", lambda _: Credentials(*AWS_KEYS.values()))
    theirs = _auth.get_auth_headers(
        method="POST",
        url=upstream.url + seen.target,
        headers={name: seen.headers[name] for name in signed},
        data=seen.body,
        region="us-east-1",
        service_name=service,
        **dict.fromkeys(("aws_access_key", "aws_secret_key", "aws_session_token", "profile")),
    )
    assert theirs["Authorization"] == seen.headers["authorization"]


@pytest.mark.parametrize("cloud", ["aws", "google"])
async def test_tokens_are_counted_by_the_cloud(serve, simulator, cloud):
    proxy = await serve(simulator, config=BOTH)
    async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key="k") as client:
        count = await client.messages.count_tokens(model=f"{cloud}/{SONNET}", messages=[human("word " * 99)])
    assert count.input_tokens > 99 and not refusals(simulator)


@pytest.mark.parametrize("cloud", ["aws", "google"])
@pytest.mark.parametrize("stream", [False, True])
async def test_the_proxys_advisor_stands_in(serve, simulator, cloud, stream):
    proxy = await serve(simulator, config=BOTH + ADVISOR.replace("google", cloud))
    got = await proxy.post(ask(human("[sim: advisor]"), tools=[ADVISOR_TOOL], model=f"{cloud}/{SONNET}", stream=stream))
    assert kinds(got.message["content"]) == ["server_tool_use", "advisor_tool_result", "text"]
    assert got.message["content"][1]["content"]["type"] == "advisor_result" and not refusals(simulator)


@pytest.mark.parametrize("cloud", ["aws", "google"])
@pytest.mark.parametrize("flags", [(), ("--model", "sonnet"), ("--model", SONNET)])
async def test_claude_code_never_sees_a_refusal(serve, simulator, claude, environment, cloud, flags):
    environment(**AWS_KEYS)
    proxy = await serve(simulator, config=f'default_provider = "{cloud}"\n{BEDROCK}{VERTEX}{KEY}{ADVISOR}')
    prompt = "[sim: think advisor tool=Read:notes.txt]"
    assert answered(await claude(proxy, prompt, "--advisor", "opus", *flags, **ADVISED))
    assert answered(await claude(proxy, "Again", "-c", "--advisor", "opus", *flags, **ADVISED))
    rows = await proxy.logged(50)
    assert {row["status"] for row in rows} == {200}
    assert [attempt["status"] for attempt in rows[0]["attempts"]] == [200]
    assert "advisor" in [attempt["purpose"] for attempt in rows[-1]["attempts"]]
    assert b"swordfish" in simulator.received[-1].body


async def test_claude_code_fails_over_to_bedrock_inside_a_tool_loop(serve, simulate, claude, environment, monkeypatch):
    environment(**AWS_KEYS)
    home, bedrock = await simulate(), await simulate()
    answer = home._answer

    def answer_once(*arguments):
        if home.received:
            raise RefusalError("Overloaded", 529)
        return answer(*arguments)

    monkeypatch.setattr(home, "_answer", answer_once)
    first_party = f'[providers.home]\nbase_url = "{home.url}"\nfirst_party = true\napi_key = "home-secret"\n'
    combo = '[combos.claude-opus-5-5]\ntargets = ["home/claude-opus-5-5", "aws/claude-opus-5-5"]\n'
    proxy = await serve(bedrock, config=first_party + BEDROCK + combo)
    prompt = "[sim: think tool=Read:notes.txt tool=Read:notes.txt]"
    assert answered(await claude(proxy, prompt, "--model", "claude-opus-5-5"))
    assert {row["status"] for row in await proxy.logged(50)} == {200} and len(home.received) == 2
    accepted = [json.loads(seen.body) for seen in bedrock.received if not seen.refusal]
    turns = [kinds(message["content"]) for message in accepted[-1]["messages"] if message["role"] == "assistant"]
    assert len(accepted) == 2 and turns == [["thinking", "tool_use"]] * 2
