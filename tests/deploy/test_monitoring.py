"""The dashboard and the alerts, against a real Prometheus."""

import asyncio
import json
import math
import re
import subprocess
from pathlib import Path

import aiohttp
import pytest
import yaml

from tests.support.blocks import ADVISOR_TOOL, OPUS, ask, human, marked, model, say, searched, thought
from tests.support.proxies import eventually, program

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/seamline.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
ALERTS = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
MIXED_TRAFFIC = [
    ask(human(marked(say("word " * 1000)), "[sim: pause]"), tools=[ADVISOR_TOOL], stream=True),
    ask(human("Go"), model(*searched("Gone"), "a"), human("More")),
    ask(human("Go"), model(thought("not base64"), "a"), human("More")),
    ask(human("[sim: advisor]"), tools=[ADVISOR_TOOL], model="pair"),
    ask(human("[sim: fail=529]")),
]


def promtool(*arguments, stdin=None):
    done = subprocess.run([program("promtool"), *map(str, arguments)], input=stdin, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_alerts_fire_when_they_should():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    promtool("test", "rules", DEPLOY / "prometheus/alerts.test.yml")
    tested = re.findall(r"alertname: (\w+)", (DEPLOY / "prometheus/alerts.test.yml").read_text())
    assert tested == [rule["alert"] for rule in ALERTS]


@pytest.mark.parametrize("rule", ALERTS, ids=lambda rule: rule["alert"])
def test_an_alert_says_where_and_links_to_its_runbook(rule):
    assert re.search(r"\$labels\.(instance|provider|key)", rule["annotations"]["summary"])
    page, anchor = rule["annotations"]["runbook_url"].split("#")
    assert anchor == rule["alert"].lower() and f"### `{rule['alert']}`" in (DEPLOY.parent / page).read_text()


@pytest.mark.parametrize("workers", ["1", "2"])
async def test_every_metric_in_use_exists_from_start_up(spawn, workers):
    page = (await (await spawn("--simulate", "--workers", workers)).get("/metrics")).body
    used = set(re.findall(r"seamline_\w+", str(QUERIES) + str(ALERTS)))
    assert used <= set(re.findall(r"^seamline_\w+", page.decode(), re.MULTILINE))
    assert re.search(rb'^seamline_repairs_total{applied="true",rule="advisor-split"} 0.0$', page, re.MULTILINE)
    promtool("check", "metrics", stdin=page)


async def test_every_panel_shows_data(spawn, simulator, stack, tmp_path, unused_tcp_port_factory):
    binary, port = program("prometheus"), unused_tcp_port_factory()
    config = f"""
    providers.anthropic = {{base_url = "{simulator.url}", first_party = true}}
    providers.down.base_url = "http://127.0.0.1:{unused_tcp_port_factory()}"
    providers.chat = {{base_url = "{simulator.url}/v1", format = "openai-chat"}}
    combos.pair.targets = ["down/{OPUS}", "chat/gpt"]
    advisor = {{mode = "fallback", model = "{OPUS}"}}
    """
    proxy = await spawn("--workers", "2", config=config)
    scrape = {"job_name": "seamline", "scrape_interval": "200ms", "static_configs": [{"targets": [proxy.url[7:]]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"
    prometheus = await asyncio.create_subprocess_exec(binary, *flags, cwd=tmp_path, stderr=subprocess.DEVNULL)
    stack.push_async_callback(prometheus.wait)
    stack.callback(prometheus.kill)

    async def values(query):
        query = query.replace("$__rate_interval", "1m").replace("$instance", ".*")
        try:
            async with proxy.session.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}) as response:
                results = (await response.json())["data"]["result"]
        except aiohttp.ClientError:  # still starting
            return []
        return [(r["metric"], value) for r in results if not math.isnan(value := float(r["value"][1]))]

    await eventually(lambda: values("seamline_open_streams"))
    # Each kind of event happens once, so a panel has data only if its counter was there at zero before.
    for request in MIXED_TRAFFIC:
        await proxy.post(request)
    # Tokens are the exception: their series start with a model's first answer, so it takes a second.
    await eventually(lambda: values('seamline_tokens_total{kind="cache_write"} > 0'))
    await proxy.post(ask(human(marked(say("word " * 1000)))))
    waiting = list(QUERIES)

    async def all_have_data():
        waiting[:] = [query for query in waiting if not await values(query)]
        return not waiting

    try:
        await eventually(all_have_data)
    finally:
        assert not waiting
    decisions = await values(next(query for query in QUERIES if "advisor_decisions" in query))
    assert any("shadowed" in labels["decision"] for labels, _ in decisions)
