"""A follow-up turn reuses what the last one decided. It must come out as if it had been decided afresh."""

import random
from itertools import chain

import pytest

from proxy.money.cache.fingerprint import Fingerprint
from proxy.routing.policy import plan
from tests.support.blocks import ADVISOR_TOOL, SONNET, ask, change, dump, function, human, marked, model, notice, say
from tests.support.transcripts import TOOLS, Writer

CONFIG = """
default_provider = "first"
providers.first = { base_url = "${UP}/first", api_key = "secret-1", first_party = true }
providers.gateway = { base_url = "${UP}/gateway", api_key = "secret-2" }
providers.plain = { base_url = "${UP}/plain", api_key = "secret-3", tool_search = "expand" }
providers.google = { base_url = "${UP}/google", api_key = "secret-4", format = "vertex", region = "eu", project = "p" }
providers.advised = { base_url = "${UP}/advised", api_key = "secret-5", forward_advisor_tool = true }
keys.all = { key = "all", budget_usd = 1000 }
keys.narrow = { key = "narrow", models = ["claude-sonnet-*"], tool_search = false }
"""
MANY = [function(f"tool_{number}") for number in range(14)]
MODELS = [SONNET, SONNET, *(f"{name}/{SONNET}" for name in ("first", "gateway", "plain", "google", "advised"))]
VARYING = {"time", "id", "overheadMs", "firstByteMs", "totalMs", "ms", "atMs", "cacheMiss"}


def conversation(rng):
    """Each turn's body and headers. Now and then the history is damaged, or something besides it changes."""
    writer, messages = Writer(rng), [human("Task. " * 800), model("Ready.")]
    tools = rng.choice([TOOLS, MANY, [*MANY, ADVISOR_TOOL], [ADVISOR_TOOL, function("Late")], []])
    fields = {"model": rng.choice(MODELS), "stream": True, "system": [marked(say("x" * rng.choice([9, 20_000])))]}
    headers = {"x_api_key": "all", "x_claude_code_session_id": str(rng.random())}
    is_rich = rng.random() < 0.3
    for _ in range(6):
        exchange = (
            writer.exchange()
            if is_rich or rng.random() < 0.2
            else [human("Go"), model(*writer.maybe(*writer.advice()), "OK")]
        )
        if rng.random() < 0.15:
            writer.damage(exchange)
        if rng.random() < 0.1:
            exchange.insert(1, notice("A note.", change("addition", "advisor")))
        messages += exchange
        if rng.random() < 0.3:
            changes = [
                (fields, "model", rng.choice(MODELS)),
                (fields, "system", [marked(say("y"), "1h")] * rng.randint(1, 5)),
                (headers, "x_api_key", rng.choice(["all", "narrow"])),
                (headers, "anthropic_beta", "effort-2025-11-24"),
                (headers, "seamline_tool_search", "off"),
                (headers, "user_agent", "ai-sdk/5"),
            ]
            where, name, value = rng.choice(changes)
            where[name] = value
        last = human(marked(say("Next"), rng.choice([None, None, "1h"])))
        yield dump(ask(*messages, last, **fields, **{"tools": tools} if tools else {})), dict(headers)


def steady(value):
    if isinstance(value, dict):
        return {name: steady(inner) for name, inner in value.items() if name not in VARYING}
    return list(map(steady, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("seed", range(4))
async def test_both_paths_send_the_same_bytes_and_write_the_same_row(serve, upstream, monkeypatch, seed):
    rng, followed, follow = random.Random(seed), [], plan._follow
    turns = [turn for _ in range(30) for turn in conversation(rng)]
    monkeypatch.setattr(plan, "_follow", lambda *arguments: followed.append(1) or follow(*arguments))

    async def outcome(proxy, **more):
        rows, add = [], proxy.runtime.recorder.ledger.add
        monkeypatch.setattr(proxy.runtime.recorder.ledger, "add", lambda row: (rows.append(row), add(row)))
        upstream.will()
        answers = [await proxy.post(body, **headers, **more) for body, headers in turns]
        entries = steady(await proxy.logged(1000))
        return [(got.status, got.reasons, got.body) for got in answers], upstream.seen, entries, rows

    *afresh, full_rows = await outcome(await serve(upstream, config=CONFIG, outline_cache_mb=0), connection="close")
    assert not followed
    *reused, fast_rows = await outcome(await serve(upstream, config=CONFIG))
    assert len(followed) > 25
    for fast, full in zip(chain(*reused), chain(*afresh), strict=True):
        assert fast == full
    assert [row.fingerprint for row in fast_rows] == [row.fingerprint for row in full_rows]
    assert sum(isinstance(row.fingerprint, Fingerprint) for row in fast_rows) > 100


async def test_a_reload_ends_what_was_decided(serve, upstream):
    proxy = await serve(upstream, config=CONFIG)
    body = ask(tools=[*MANY, ADVISOR_TOOL], system="x" * 20_000)
    for _ in range(2):
        assert (await proxy.post(body, x_api_key="all")).reasons == ["tool-search-injected"]
    await proxy.admin("PATCH", "providers/first", {"toolSearch": "keep", "forwardAdvisorTool": False})
    assert (await proxy.post(body, x_api_key="all")).reasons == ["advisor-tool-unsupported-destination"]
    assert [await proxy.metric("outline_cache_total", outcome=outcome) for outcome in ("hit", "miss")] == [2, 1]
