"""The clouds' streams and errors, as the client gets them."""

import asyncio

import pytest

from proxy.routing.providers.bedrock import Frames
from tests.support.blocks import OPUS, ask, human, say, thought, tool_use
from tests.support.clouds import BEDROCK, BOTH, KEY
from tests.support.events import parse, stream
from tests.support.frames import (
    aws_refuses,
    binary,
    event_frame,
    exception_frame,
    frame,
    framed,
    google_refuses,
    strings,
)
from tests.support.upstream import HANG_UP, refuses, streams, whole

AWS, GOOGLE = f"aws/{OPUS}", f"google/{OPUS}"
COMBO = f'[combos.both]\ntargets = ["{AWS}", "{GOOGLE}"]\n'
FRAMES = framed(stream("So far"))
COUNT = "/v1/messages/count_tokens"


@pytest.fixture
async def proxy(serve, upstream):
    return await serve(upstream, config=BOTH + COMBO)


async def test_frames_become_the_events_that_they_hold(proxy, upstream):
    content = [thought(), say("Olá\n\ndata: no"), tool_use(arguments={"a": "b"})]
    raw = b"".join(framed(stream(*content, stop="tool_use")))
    upstream.will(binary([raw[start : start + 97] for start in range(0, len(raw), 97)]))
    got = await proxy.post(ask(model=AWS, stream=True))
    assert got.message["content"] == content and got.headers["content-type"].startswith("text/event-stream")


def test_only_a_lone_sound_delta_takes_the_quick_way():
    decoder, delta = Frames("p", 1000), FRAMES[2]
    decoder.feed(FRAMES[0] + FRAMES[1])
    assert decoder.decode_one_delta(delta) == decoder.feed(delta) != b""
    flipped = [(int.from_bytes(delta) ^ 1 << bit).to_bytes(len(delta)) for bit in range(len(delta) * 8)]
    assert not any(map(decoder.decode_one_delta, [b"", delta[:-1], delta * 2, FRAMES[-1], *flipped]))
    decoder.feed(delta[:5])
    assert not decoder.decode_one_delta(delta)


def test_line_breaks_and_unknown_frames_do_not_disturb_the_events():
    other = frame(strings(event_type="metadata", message_type="event"), b"?")
    frames = other + event_frame(b'{\r\n"a": 1,\n\n"type": "ping"}') + event_frame(b'{"type": "a\\nb"}')
    assert Frames("p", 1000).feed(frames) == b'event: ping\ndata: {  "a": 1,  "type": "ping"}\n\n'


@pytest.mark.parametrize(
    ("last", "kind", "words"),
    [
        (exception_frame("throttlingException", "Slow down."), "rate_limit_error", "Slow down."),
        (exception_frame("newException", "With cloud-secret."), "api_error", "With ***."),
        (frame(strings(message_type="error", error_code="X", error_message="Gone."), b""), "api_error", "Gone."),
        (FRAMES[3][:-5] + b"!" + FRAMES[3][-4:], "api_error", "fails its checksum"),
        (event_frame(b"not JSON"), "api_error", "holds no event"),
        (frame(strings(event_type="chunk"), b'{"bytes":"!"}'), "api_error", "holds no event"),
    ],
)
@pytest.mark.parametrize("at_once", [False, True])
async def test_a_stream_that_goes_wrong_ends_on_one_error(proxy, upstream, last, kind, words, at_once):
    frames = [*FRAMES[:3], last, *FRAMES[3:]]
    upstream.will(binary([b"".join(frames)] if at_once else frames))
    *before, end = parse((await proxy.post(ask(model=AWS, stream=True))).body)
    assert [event["type"] for event in before] == ["message_start", "content_block_start", "content_block_delta"]
    assert end["error"]["type"] == kind and words in end["error"]["message"]


async def test_a_stream_cut_inside_a_frame_is_not_given_an_ending(proxy, upstream):
    upstream.will(binary([*FRAMES[:-1], FRAMES[-1][:-1]], then=HANG_UP))
    kinds = [event["type"] for event in parse((await proxy.post(ask(model=AWS, stream=True))).body)]
    assert kinds[-2:] == ["message_delta", "error"]


@pytest.mark.parametrize(
    ("model", "reply", "status", "words"),
    [
        (AWS, aws_refuses(400, "ValidationException", "Input is too long."), 400, "prompt is too long: Input is too"),
        (AWS, aws_refuses(400, "ValidationException", "The provided model identifier is invalid."), 404, "identifier"),
        (AWS, aws_refuses(400, "ServiceQuotaExceededException", "Quota."), 429, "Quota."),
        (AWS, aws_refuses(408, "ModelTimeoutException", "Late."), 504, "Late."),
        (AWS, aws_refuses(503, "ServiceUnavailableException", "Busy."), 529, "Busy."),
        (AWS, whole({"Message": "Unnamed."}, 424), 502, "Unnamed."),
        (GOOGLE, google_refuses(429, "RESOURCE_EXHAUSTED", "Quota."), 429, "Quota."),
        (GOOGLE, whole(b"<html>Lost</html>", 404, content_type="text/html"), 404, "<html>Lost</html>"),
        (GOOGLE, whole(b"", 302, location="/elsewhere"), 502, "no reason"),
        (GOOGLE, refuses(413, "Prompt is too long"), 413, "Prompt is too long"),
    ],
)
async def test_errors_get_the_envelope_and_keep_their_words(proxy, upstream, model, reply, status, words):
    upstream.will(reply)
    got = await proxy.post(ask(model=model, stream=True))
    assert (got.status, got.json["type"], got.headers["content-type"]) == (status, "error", "application/json")
    assert words in got.error


@pytest.mark.parametrize(
    "reply",
    [
        aws_refuses(400, "ServiceQuotaExceededException", "Quota."),
        aws_refuses(424, "ModelErrorException", "Broken."),
        binary([exception_frame("throttlingException", "Slow down.")]),
        binary([FRAMES[0], b"\0" * 20]),
    ],
)
async def test_bedrocks_failures_fail_over(proxy, upstream, reply):
    upstream.will(reply, streams("From Vertex"))
    assert (await proxy.post(ask(model="both", stream=True))).message["content"] == [say("From Vertex")]


async def test_a_client_cannot_speak_for_the_operator(serve, upstream):
    proxy = await serve(upstream, config=BEDROCK + KEY + 'headers = { x-team = "ours" }')
    own = {"x_amzn_bedrock_guardrailidentifier": "none", "x_goog_user_project": "other", "x_team": "theirs"}
    await proxy.post(ask(), "/v1/messages?beta=true", anthropic_novel="1", **own)
    (seen,) = upstream.seen
    assert (seen.headers["authorization"], seen.headers["x-team"]) == ("Bearer cloud-secret", "ours")
    assert [name for name in seen.headers if name.startswith(("x-a", "x-goog", "anthropic"))] == ["anthropic-novel"]
    assert "?" not in seen.target and (await proxy.get("/v1/files")).status == 404


@pytest.mark.parametrize(
    "reply",
    [
        aws_refuses(400, "ValidationException", "The provided model doesn't support counting tokens."),
        aws_refuses(400, "ValidationException", "tools.0: Input tag 'memory_20250818' does not match"),
        aws_refuses(403, "AccessDeniedException", "Not authorized to perform: bedrock:CountTokens"),
        whole({"Output": {"__type": "com.amazon.coral.service#UnknownOperationException"}}),
    ],
)
async def test_what_cannot_be_counted_is_estimated(proxy, upstream, reply):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 400_000}}
    upstream.will(reply)
    got = await proxy.post(ask(human("word " * 800, image), model=AWS), COUNT)
    assert 2600 < got.json["input_tokens"] < 2800 and "token-count-estimated" in got.reasons


async def test_a_throttled_count_is_an_error(proxy, upstream):
    upstream.will(aws_refuses(429, "ThrottlingException", "Slow down."))
    assert (await proxy.post(ask(model=AWS), COUNT)).status == 429


async def test_a_provider_that_cannot_count_is_not_asked(serve, upstream):
    proxy = await serve(upstream, config='[providers.p]\nbase_url = "${UP}"\ncapabilities = { count_tokens = false }')
    assert (await proxy.post(ask(), COUNT)).json["input_tokens"] > 0 and not upstream.seen


async def test_a_refusal_in_the_first_frame_is_healed_with_one_target(proxy, upstream):
    upstream.will(binary([exception_frame("validationException", "invalid beta flag")]), binary(FRAMES))
    got = await proxy.post(ask(model=AWS, stream=True), anthropic_beta="novel-2099-01-01")
    assert got.message["content"] == [say("So far")] and "healed-beta-refused" in got.reasons


async def test_an_overflow_in_the_first_frame_gets_its_status(proxy, upstream):
    upstream.will(binary([exception_frame("validationException", "Input is too long for requested model.")]))
    got = await proxy.post(ask(model=AWS, stream=True))
    assert got.status == 400 and got.error.startswith("prompt is too long")


async def test_a_throttle_in_the_first_frame_gets_its_status(proxy, upstream):
    upstream.will(binary([exception_frame("throttlingException", "Slow down.")]))
    got = await proxy.post(ask(model=AWS, stream=True))
    assert got.status == 429 and got.json["error"]["type"] == "rate_limit_error"


async def test_a_throttle_that_comes_late_in_the_first_frame_still_gets_its_status(proxy, upstream):
    head, *rest = binary([exception_frame("throttlingException", "Slow down.")])
    upstream.will([head, later := asyncio.Event(), *rest])
    asyncio.get_running_loop().call_later(1.2, later.set)
    assert (await proxy.post(ask(model=AWS, stream=True))).status == 429


async def test_the_head_waits_for_the_first_frame_only_until_a_ping_is_due(serve, upstream):
    proxy = await serve(upstream, config=BEDROCK + KEY, ping_seconds=0.1)
    head, *rest = binary(FRAMES)
    upstream.will([head, heard := asyncio.Event(), *rest])
    async with proxy.open(ask(model=AWS, stream=True)) as response:
        heard.set()
        assert parse(await response.content.read())[-1]["type"] == "message_stop"
