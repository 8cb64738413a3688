"""The dashboard and the alerts, against a real Prometheus."""

import asyncio
import json
import re
import subprocess
from pathlib import Path

import aiohttp
import pytest
import yaml

from proxy.observe.entry import Entry
from proxy.observe.record import Attempt
from tests.support.blocks import ADVISOR_TOOL, OPUS, ask, function, human, marked, model, say, searched, thought
from tests.support.proxies import ADMIN_TOKEN, Client, eventually, new_session, program

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/seamline.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"]}
ALERTS = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
ZERO_WHEN_HEALTHY = ("open_streams", "loop_lag", "ledger_dropped")
ALIVE_WHEN_IDLE = re.compile(r"^up|process_|seamline_(loop_lag|worker|build_info)")
ON_FIRST_USE = re.compile(r"seamline_(budget|queue|provider_headroom)")
# These take a rate limit, an outage or minutes of silence, so their metrics are set directly.
STAGED = re.compile(r"seamline_(queue|provider_headroom|renewal|cache_saved|deferred|advisor_failures)")
MIXED_TRAFFIC = [
    ask(human(marked(say("word " * 1000)), "[sim: pause]"), tools=[ADVISOR_TOOL], stream=True),
    ask(human("Go"), model(*searched("Gone"), "a"), human("More")),
    ask(human("Go"), model(thought("not base64"), "a"), human("More")),
    ask(human("[sim: advisor]"), tools=[ADVISOR_TOOL], model="pair"),
    ask(human("Go"), tools=[function(f"lookup_{number}") for number in range(14)]),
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


def test_every_log_field_is_documented():
    page = (DEPLOY.parent / "docs/monitoring.md").read_text()
    fields = (*Entry.__struct_encode_fields__, *Attempt.__struct_encode_fields__)
    assert [name for name in fields if f"`{name}`" not in page] == []


@pytest.mark.parametrize("workers", ["1", "2"])
async def test_every_metric_in_use_exists_from_start_up(spawn, workers):
    page = (await (await spawn("--simulate", "--workers", workers)).get("/metrics")).body
    used = set(re.findall(r"(?:seamline|process)_\w+", str(QUERIES) + str(ALERTS)))
    missing = used - set(re.findall(r"^\w+", page.decode(), re.MULTILINE))
    assert [name for name in missing if not ON_FIRST_USE.match(name)] == []
    assert re.search(rb'^seamline_repairs_total{applied="true",rule="advisor-split"} 0.0$', page, re.MULTILINE)
    promtool("check", "metrics", stdin=page)


@pytest.fixture
def scrape(stack, tmp_path, unused_tcp_port):
    """Starts Prometheus on a proxy, and gives a function from a query to its labels and values."""

    async def start(proxy):
        job = {"job_name": "seamline", "scrape_interval": "200ms", "static_configs": [{"targets": [proxy.url[7:]]}]}
        job["authorization"] = {"credentials": ADMIN_TOKEN}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        address = f"127.0.0.1:{unused_tcp_port}"
        flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
        server = await asyncio.create_subprocess_exec(
            program("prometheus"), *flags, cwd=tmp_path, stderr=subprocess.DEVNULL
        )
        stack.push_async_callback(server.wait)
        stack.callback(server.kill)

        async def values(query):
            query = query.replace("$__rate_interval", "2m").replace("$instance", ".*")
            try:
                async with proxy.session.get(f"http://{address}/api/v1/query", params={"query": query}) as response:
                    results = (await response.json())["data"]["result"]
            except aiohttp.ClientError:  # still starting
                return []
            return [(result["metric"], float(result["value"][1])) for result in results]

        await eventually(lambda: values("rate(seamline_requests_total[1m])"))
        return values

    return start


async def panel_values(values, title):
    return [found for target in PANELS[title]["targets"] for found in await values(target["expr"])]


async def test_an_idle_proxy_reads_zero_and_a_stopped_one_reads_nothing(spawn, scrape):
    proxy = await spawn("--simulate")
    values = await scrape(proxy)
    for query in QUERIES:
        found = [value for _, value in await values(query)]
        assert found and (ALIVE_WHEN_IDLE.search(query) or not any(found)), query
    # The machine's load decides the alerts on a worker's CPU and lag.
    rules = [rule for rule in ALERTS if not re.search("loop_lag|worker_busy", rule["expr"])]
    assert [rule["alert"] for rule in rules if await values(rule["expr"])] == []

    proxy.process.terminate()
    await eventually(lambda: values("up == 0"))
    assert [query for query in QUERIES if await values(query)] == [PANELS["Up"]["targets"][0]["expr"]]


async def test_the_panels_of_rarer_events_show_their_metrics(serve, upstream, scrape):
    proxy = await serve(upstream, config='providers.anthropic = {base_url = "${UP}", queue_seconds = 60}')
    metrics, values = proxy.runtime.metrics, await scrape(proxy)
    metrics.queue_seconds.labels("anthropic", "normal").observe(3)
    await proxy.post(ask())
    metrics.queue_waiting.labels("anthropic", "low").set(2)
    metrics.headroom.labels("anthropic", OPUS, "requests").set(0.25)
    metrics.count("renewals", ("read",))
    metrics.count("advisor_failures", ("other", "auth"))
    metrics.count("cache_saved_usd", ("keep-warm",))
    for name in "renewal_cost_usd", "deferred_tokens_estimated":
        metrics.count(name, ())
    await all_show_data(values, filter(STAGED.search, QUERIES))


async def all_show_data(values, queries):
    waiting = list(queries)

    async def have_data():
        waiting[:] = [query for query in waiting if not any(value > 0 for _, value in await values(query))]
        return not waiting

    try:
        await eventually(have_data)
    finally:
        assert not waiting


async def test_every_panel_shows_traffic(spawn, simulator, scrape, unused_tcp_port_factory):
    config = f"""
    server.ledger = "seamline.db"
    providers.anthropic = {{base_url = "{simulator.url}", api_key = "upstream-secret", first_party = true}}
    providers.down.base_url = "http://127.0.0.1:{unused_tcp_port_factory()}"
    providers.chat = {{base_url = "{simulator.url}/v1", format = "openai-chat"}}
    combos.pair.targets = ["down/{OPUS}", "chat/gpt"]
    advisor = {{mode = "fallback", model = "{OPUS}"}}
    keys.ana = {{key = "caller-secret", budget_usd = 100}}
    keys.closed = {{key = "closed-secret", budget_usd = 0}}
    """
    proxy = await spawn("--workers", "2", config=config)
    values = await scrape(proxy)
    # Each kind of event happens once, so a panel has data only if its counter was there at zero before.
    for request in MIXED_TRAFFIC:
        await proxy.post(request)

    async def all_rows():
        return len(rows := await proxy.logged(100)) == len(MIXED_TRAFFIC) and rows

    reasons = {reason for row in await eventually(all_rows) for reason in row["reasons"]}
    # The series of a key or a model are the exception: they start with its first request, so it takes a second.
    assert (await proxy.post(ask(), x_api_key="closed-secret")).status == 429
    await eventually(lambda: values('seamline_limited_total{key="closed"} > 0'))
    assert (await proxy.post(ask(), x_api_key="closed-secret")).status == 429
    await eventually(lambda: values('seamline_tokens_total{kind="cache_write"} > 0'))
    for system in ("Rules. ", "Rules. ", "Other rules. "):
        await proxy.post(ask(human(marked(say("Go"))), system=system * 2000), x_claude_code_session_id="s")
        await proxy.logged()  # so that another worker finds this turn
    async with new_session() as session:  # one connection, so that the same worker has the last turn at hand
        for _ in range(2):
            await Client(session, proxy.url).post(ask(human("Go " * 9000)), x_claude_code_session_id="long")
    queries = [query for query in QUERIES if not STAGED.search(query)]
    await all_show_data(values, [query for query in queries if not any(name in query for name in ZERO_WHEN_HEALTHY)])

    # A panel's link carries a reason, which must be one that the rows have.
    for title in "Repairs by rule", "Heals", "Advisor decisions", "Tool search":
        assert PANELS[title]["fieldConfig"]["defaults"]["links"][0]["url"].endswith("reason=${__field.labels.reason}")
        linked = {labels["reason"] for labels, _ in await panel_values(values, title)}
        assert linked and linked <= reasons
    decisions = await values(next(query for query in QUERIES if "advisor_decisions" in query))
    assert any("shadowed" in labels["decision"] for labels, _ in decisions)
