"""`seamline session` and `seamline usage`, on rows that a proxy wrote."""

import asyncio
import csv
import json
import re
import subprocess
from contextlib import closing

import pytest

from proxy.money.ledger.store import Store
from proxy.money.ledger.writing import write_rows
from tests.support.blocks import ADVISOR_TOOL, SONNET, ask, function, human, marked, model, say, searched, tool_use
from tests.support.ledgers import row
from tests.support.proxies import SEAMLINE, clean_environment
from tests.support.upstream import streams

CONFIG = 'providers.anthropic = {base_url = "${UP}", api_key = "upstream-secret", first_party = true}'
CLAUDE_CODE = {"x_claude_code_session_id": "0a1b-whole", "user_agent": "claude-cli/2.1.358 (external, cli)"}


async def seamline(proxy, *arguments):
    await proxy.logged()
    command = [*SEAMLINE, *arguments, "--ledger", proxy.runtime.recorder.ledger.store.location]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, env=clean_environment())
    return done.stdout + done.stderr


def turn(rules, prompt="Go"):
    history = human("Find it"), model(*searched("Gone"), "Found"), human(marked(say(prompt)))
    return ask(*history, tools=[function("Bash")], system=[marked(say(rules * 2000))])


async def test_a_session_tells_its_misses_reasons_renewals_and_end(serve, simulator):
    proxy = await serve(simulator, config=CONFIG)
    for request in (turn("Rules. "), turn("Other rules. "), turn("Other rules. ", "[sim: fail=400]")):
        await proxy.post(request, **CLAUDE_CODE)
    await proxy.post(ask(), "/v1/messages/count_tokens", **CLAUDE_CODE)
    await proxy.post(ask(human("[sim: fail=400]")), x_claude_code_agent_id="helper", **CLAUDE_CODE)
    first = (await proxy.logged(5))[-1]
    renewal = row(session="0a1b-whole", is_renewal=True)
    renewal.entry = json.dumps(first | {"id": renewal.id, "renewal": True, "reasons": []}).encode()
    with closing(Store(proxy.runtime.recorder.ledger.store.location).open()) as db:
        write_rows(db, [renewal])

    shown = await seamline(proxy, "session", "0a1b-whole")
    assert re.findall(r"^ *(\w+) +\d{4}-", shown, re.M) == ["1", "2", "3", "count_tokens", "4", "renewal"]
    assert re.search(r"Claude Code changed system\.0, which cost \$0\.\d+\.\n  What to do: Resume", shown)
    for words in (
        "tool-search-pair, in turn 1 and 2 more",
        "ended on an error, in turn 3",
        "Turn 4, by subagent helper",
    ):
        assert words in shown
    assert "These begin so: 0a1b-whole." in await seamline(proxy, "session", "0a1b")
    [place] = csv.DictReader((await seamline(proxy, "usage", "--by", "where", "--csv")).splitlines())
    assert (place["where"], place["misses"]) == ("system.0", "1")
    repaired = (await proxy.admin("GET", "requests?reason=tool-search-pair")).json["requests"]
    assert len(repaired) == 3


async def test_a_session_that_caches_nothing_says_so_and_whose_money_it_was(serve, simulator):
    proxy = await serve(simulator)
    for _ in range(2):
        await proxy.post(ask(human("Words. " * 5000)), **CLAUDE_CODE)
    shown = await seamline(proxy, "session", "0a1b-whole")
    assert re.search(r"Nothing is cached: [\d,]+ input tokens were paid at full price", shown)
    assert "ran on the caller's own credential" in shown


@pytest.mark.parametrize("beside", [[], [tool_use("y", "Bash")]], ids=["resumed", "ends on the advice"])
async def test_advice_on_the_companys_key_is_not_counted_as_the_callers_own(serve, upstream, beside):
    config = f"""default_provider = "first"
    providers.first = {{base_url = "${{UP}}", api_key = "company-secret"}}
    keys.ana = {{key = "ana-key", own_credential = true}}
    advisor = {{mode = "always", model = "first/{SONNET}"}}"""
    proxy = await serve(upstream, config=config)
    upstream.will(streams(tool_use("x", "advisor"), *beside, stop="tool_use"), streams("Advice", output_tokens=900))
    await proxy.post(ask(tools=[ADVISOR_TOOL, function("Bash")], stream=True), seamline_key="ana-key", **CLAUDE_CODE)
    by_key, by_session = [(await proxy.admin("GET", f"usage?by={by}")).json["rows"][0] for by in ("key", "session")]
    [shown] = csv.DictReader((await seamline(proxy, "session", "0a1b-whole", "--csv")).splitlines())
    assert 0 < by_key["ownCostUsd"] == by_session["ownCostUsd"] == float(shown["ownCostUsd"]) < by_key["costUsd"] / 2


async def test_a_session_shows_the_guess_for_a_model_with_no_price(serve, simulator):
    proxy = await serve(simulator, config='providers.local = {base_url = "${UP}/v1", format = "openai-chat"}')
    for _ in range(2):
        await proxy.post(ask(human("Words. " * 5000), model="llama"), **CLAUDE_CODE)
    names, shown, _ = (await seamline(proxy, "session", "0a1b-whole", "--csv")).splitlines()
    assert ",lostUsd,unpricedUsd," in names
    assert float(next(csv.DictReader([names, shown]))["unpricedUsd"]) == (await proxy.logged(2))[1]["unpricedUsd"]
    told = await seamline(proxy, "session", "0a1b-whole")
    assert re.search(r"About \$0\.\d+ more ran on models with no price", told) and "Nothing is cached" not in told
