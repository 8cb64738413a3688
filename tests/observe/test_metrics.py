from proxy.money.bills import Bill
from proxy.money.usage import Pass
from proxy.observe.metrics import Metrics
from proxy.observe.record import Attempt, Record
from tests.support.blocks import ask, dump, function, human, model
from tests.support.ledgers import ANA, CONFIG, HELLO


def spender(**fields):
    return Record("", "/", 0, 0, bill=Bill([Pass("first", "m", input=10, cost=10**9)]), **fields)


async def test_a_keys_series_start_with_its_first_request(serve, upstream):
    proxy = await serve(upstream, config=CONFIG + 'keys.unused.key = "another-secret"')
    assert b'key="ana"' not in (await proxy.scrape()).body
    await proxy.post(HELLO, **ANA)
    page = (await proxy.scrape()).body
    assert b'seamline_limited_total{key="ana",limit="budget"} 0.0' in page and b'key="unused"' not in page


async def test_tool_search_is_counted_with_an_estimate_of_what_it_deferred(proxy, upstream):
    tools = [function("Bash", description="Run. " * 4000), *(function(f"lookup_{number}") for number in range(14))]
    await proxy.post(ask())
    for history in [], [human("Hi"), model("Hello")]:  # the second turn follows the first one's precedent
        await proxy.post(ask(*history, human("Hi"), tools=tools), x_claude_code_session_id="s")
    deferred = sum(len(dump(tool)) for tool in upstream.seen[-1].json["tools"] if tool.get("defer_loading"))
    assert await proxy.metric("tool_search_total", action="injected") == 2
    assert 0 < await proxy.metric("deferred_tokens_estimated_total") == 2 * -(-deferred // 4)


def test_people_are_counted_under_their_issuer():
    metrics = Metrics()
    people = [spender(key=f"okta:{name}@example.com", key_label="okta") for name in ("a", "b")]
    people[0].count("limited", people[0].key, "requests")
    people[1].count("limited", people[1].key_label, "requests")
    metrics.observe(people)
    page = metrics.render().decode()
    assert 'seamline_limited_total{key="okta",limit="requests"} 2.0' in page and "@example.com" not in page
    assert 'seamline_cost_usd_total{key="okta",model="m",provider="first"} 2.0' in page


def test_a_renewal_is_spend_and_no_request():
    metrics, attempts = Metrics(), [Attempt("first", "m", "renewal", 200, ms=10)]
    metrics.observe([spender(key="ana", is_renewal=True, first_byte=0.01, overhead=0.001, attempts=attempts)])
    lines = metrics.render().decode().splitlines()
    counted = {line.partition("{")[0] for line in lines if line.startswith("seamline") and not line.endswith(" 0.0")}
    assert counted == {
        "seamline_cost_usd_total",
        "seamline_tokens_total",
        "seamline_build_info",
        "seamline_workers 1.0",
    }
