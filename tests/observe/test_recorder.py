"""From a request through a running proxy to its row, its capture and the commands that read them."""

import asyncio
import csv
import json
import subprocess
from pathlib import Path

import pytest

from tests.support.blocks import SONNET, ask, human
from tests.support.events import stream
from tests.support.ledgers import ANA, CONFIG, HELLO, location, postgres
from tests.support.proxies import SEAMLINE, clean_environment, eventually
from tests.support.upstream import HANG_UP, STALL, refuses, sse, streams

__all__ = ["location", "postgres"]


async def run(*arguments):
    options = {"capture_output": True, "text": True, "env": clean_environment()}
    return await asyncio.to_thread(subprocess.run, [*SEAMLINE, *map(str, arguments)], **options)


async def test_a_request_becomes_a_row_a_total_and_a_metric(serve, upstream, location):
    proxy = await serve(upstream, config=CONFIG, ledger=location)
    upstream.will(refuses(529, request_id="req_first"), streams("OK", input_tokens=1000, output_tokens=100))
    got = await proxy.post(HELLO | {"model": "pair"}, x_claude_code_agent_id="helper", user_agent="tester", **ANA)
    [row] = (await proxy.admin("GET", "requests?id=req_first")).json["requests"]
    wanted = {"session": "s-1", "agent": "helper", "team": "payments", "clientAddress": "127.0.0.1", "costUsd": 0.003}
    assert wanted.items() | {("id", got.headers["seamline-request-id"]), ("userAgent", "tester")} <= row.items()
    assert not {"estimated", "upstreamError", "ownCredential"} & set(row)
    sheet = await proxy.admin("GET", "usage?by=team,provider,model&format=csv")
    assert sheet.headers["content-type"].startswith("text/csv")
    assert sheet.body.decode().splitlines()[1] == f"payments,second,{SONNET},1,0,0,1000,100,0,0,0.003,0,0,0"
    assert (await proxy.admin("GET", "sessions")).json["sessions"][0]["costUsd"] == 0.003
    assert (await proxy.admin("GET", "events")).json["failovers"] == [
        {"provider": "first", "cause": "overloaded", "count": 1}
    ]
    assert await proxy.metric("cost_usd_total", key="ana", provider="second", model=SONNET) == 0.003


@pytest.mark.parametrize("path", ["usage?format=xml", "usage?by=colour", "sessions?format=csv", "requests?since=soon"])
async def test_a_wrong_query_is_a_400(proxy, path):
    assert (await proxy.admin("GET", path)).status == 400


async def test_cut_and_abandoned_streams_are_billed(serve, upstream):
    proxy = await serve(upstream, config=CONFIG)
    unfinished = stream("word " * 800, input_tokens=1000)[:-3]
    upstream.will(sse(unfinished, HANG_UP), sse(unfinished, STALL))
    await proxy.post(HELLO, **ANA)
    async with proxy.open(HELLO, **ANA) as response:
        seen = b""
        while seen.count(b"word") < 800:
            seen += await response.content.readany()

    async def both():
        return rows if len(rows := await proxy.logged(2)) == 2 else None

    rows = await eventually(both)
    assert [row["outcome"] for row in rows] == ["cancelled", "cut"]
    assert all(row["estimated"] and row["costUsd"] == pytest.approx(0.002 + 0.01, rel=0.3) for row in rows), rows


async def test_text_from_clients_is_capped_and_cleaned(serve, upstream, location):
    proxy = await serve(upstream, config=CONFIG, ledger=location)
    upstream.will(refuses(404))
    await proxy.post(HELLO | {"model": "\0\x1b[2J" + "m" * 5000}, **ANA | {"x_claude_code_session_id": "s" * 5000})
    [row] = (await proxy.admin("GET", f"requests?session={'s' * 5000}")).json["requests"]
    assert len(json.dumps(row)) < 1500 and row["model"].isprintable()
    assert [row["model"] for row in (await proxy.admin("GET", "usage?by=model")).json["rows"]] == ["other"]


async def test_a_model_with_no_price_is_logged_once(spawn, upstream):
    proxy = await spawn("--upstream", upstream.url, "--first-party")
    upstream.will(*[sse([event.replace(SONNET.encode(), b"novel-1") for event in stream("OK")])] * 3)
    for _ in range(3):
        await proxy.post(HELLO)
        assert (await proxy.logged())[0]["estimated"]
    proxy.process.terminate()
    await proxy.process.wait()
    assert [json.loads(line)["model"] for line in proxy.log.read_text().splitlines() if "no price" in line] == [
        "novel-1"
    ]


async def test_a_dead_session_is_diagnosed_with_no_server(spawn, upstream, tmp_path):
    config = f'{CONFIG}server = {{ledger = "books.db", capture = "captures", workers = 2}}'
    proxy = await spawn(config=config, environ={"UP": upstream.url})
    upstream.will(streams("OK"), refuses(400, "Cannot take 'the walrus plan'", request_id="req_quoted"), refuses(500))
    await proxy.post(HELLO, **ANA)
    servers = [{"type": "url", "name": "notes", "url": "https://example.com", "authorization_token": "mcp-secret"}]
    await proxy.post(ask(human("the walrus plan: provider-secret client-secret"), mcp_servers=servers), **ANA)
    await proxy.post(HELLO, **ANA | {"x_claude_code_session_id": "=other"})
    proxy.process.terminate()
    await proxy.process.wait()

    [capture] = tmp_path.glob("captures/*.json")
    assert capture.stat().st_mode & 0o777 == 0o600 and b"walrus" in capture.read_bytes()
    assert b"secret" not in capture.read_bytes() and "Healthy" in (await run("explain", capture)).stdout
    for kept in (proxy.log, *tmp_path.glob("books.db*")):
        assert b"walrus" not in kept.read_bytes() and b"secret" not in kept.read_bytes()

    story = (await run("session", "req_quoted", "--config", proxy.config)).stdout
    assert "session s-1, key ana" in story and "some_error: Cannot take '…'" in story and str(capture) in story
    turns = list(csv.DictReader((await run("session", "s-1", "-c", proxy.config, "--csv")).stdout.splitlines()))
    assert [(turn["status"], turn["costUsd"]) for turn in turns] == [("200", "0.00015"), ("400", "0")]
    sheet = await run("usage", "--ledger", tmp_path / "books.db", "--by", "session", "--csv")
    assert [line.split(",")[:2] for line in sheet.stdout.splitlines()[1:]] == [["s-1", "2"], ["'=other", "1"]]


async def test_sigterm_loses_no_row_of_any_worker(spawn, upstream, location):
    proxy = await spawn("--upstream", upstream.url, "--workers", "3", "--ledger", location)
    await asyncio.gather(*(proxy.post(HELLO) for _ in range(40)))
    proxy.process.terminate()
    await proxy.process.wait()
    [total] = json.loads((await run("usage", "--ledger", location, "--json")).stdout)["rows"]
    assert (total["requests"], total["outputTokens"]) == (40, 200)


async def test_requests_go_on_while_postgres_is_down(serve, upstream, postgres):
    proxy = await serve(upstream, ledger=postgres.new_database())
    await proxy.post(HELLO)
    with postgres.stopped():
        assert (await proxy.post(HELLO)).status == 200
        assert (await proxy.admin("GET", "usage")).status == 503
    assert len(await proxy.logged(10)) == 2


async def test_a_missing_or_wrong_ledger_is_named(tmp_path):
    (wrong := tmp_path / "notes.txt").write_text("Not a ledger. " * 20)
    absent = tmp_path / "absent.db"
    for arguments, words in [
        (("usage",), "--ledger"),
        (("usage", "--ledger", absent), "absent.db"),
        (("session", "s-1", "--ledger", wrong), "notes.txt"),
        (("serve", "--simulate", "--port", "0", "--ledger", wrong), "notes.txt"),
    ]:
        result = await run(*arguments)
        assert result.returncode == 2 and words in result.stderr and "Traceback" not in result.stderr
    assert not Path(absent).exists()
