"""What the console's figures say and where they lead, in Chromium."""

import re
import time
from contextlib import closing

from playwright.async_api import expect

from proxy.money.bills import Bill
from proxy.money.units import DAY, moment
from proxy.money.usage import Pass
from tests.support.blocks import ask, function, human
from tests.support.browser import browser_page
from tests.support.console import TEAM, search, settled, store, stored, turn, visit
from tests.support.proxies import ADMIN_TOKEN

CLAUDE_CODE = {"user_agent": "claude-cli/2.1.358 (external, cli)"}
THIS_MONTH = time.strftime("%Y-%m", time.gmtime())


def ago(seconds):
    return f"{moment(int((time.time() - seconds) * 1e6)):%Y-%m-%d %H:%M:%S}"


def card(page, title):
    return page.locator("section.card").filter(has=page.get_by_role("heading", name=title, exact=True))


async def test_own_credentials_and_estimates_stand_apart_on_the_page_and_in_the_sheet(serve, simulator, page):
    team = await serve(simulator, config=TEAM + 'keys.own = {key = "k", own_credential = true, budget_usd = 0}')
    company = stored(key="ana", team="Équipe", cost=2 * 10**9, entry={"estimated": True})
    store(team, [company, stored(key="own", cost=5 * 10**9, is_own=True)])
    await visit(page, team)
    await expect(page.locator(".stat").first).to_have_text(
        "Company's cost$2.00So far todayBesides $5.00 on own credentials"
    )
    await page.get_by_role("link", name="Team", exact=True).click()
    await expect(card(page, "Spend by team")).to_contain_text("Équipe$2.00")
    await page.get_by_role("navigation").get_by_role("link", name="Keys").click()
    await expect(page.locator("tbody tr").last).to_contain_text(re.compile(r"Besides \$5.00.*Own credential only"))
    await page.goto(f"{team.url}/console/#/report?month={THIS_MONTH}")
    await expect(page.locator("tfoot")).to_contain_text("Total$2.00$5.00$2.00")
    async with page.expect_download() as started:
        await page.get_by_role("button", name="Download CSV").click()
    names, own, ours = (await (await started.value).path()).read_text().splitlines()
    assert names.startswith("\ufeffteam,") and names.endswith(",estimatedUsd,companyCostUsd,ownCostUsd")
    assert re.fullmatch("No team,.*,0,0,5", own) and re.fullmatch("Équipe,.*,2,2,0", ours)


async def test_turns_with_no_marker_are_not_called_healthy(team, page):
    for _ in range(3):
        await team.post(ask(human("Words. " * 5000)), x_claude_code_session_id="bare")
    await visit(page, team)
    await expect(card(page, "Lost to cache misses")).to_contain_text(re.compile(r"Nothing is cached.*cost \$0\.\d"))
    await page.get_by_role("link", name="ana on").click()
    await expect(page.locator("tbody .badge")).to_have_text("Nothing cached")
    await page.get_by_role("link", name="bare").click()
    await expect(page.locator(".happenings")).to_contain_text("Nothing is cached")


async def test_only_the_avoidable_part_of_an_uncached_cost_is_called_a_loss(team, page):
    def turns(session, cost):
        one = Pass("first", session, 50_000, 2000, cost=cost)
        return [stored(session=session, model=session, bill=Bill([one], cost)) for _ in range(5)]

    store(team, [*turns("sonnet", 180_000_000), *turns("free", 0)])
    await visit(page, team)
    # Of $0.75 for input, one write and four reads would have cost $0.25.
    await expect(card(page, "Lost to cache misses")).to_contain_text(re.compile(r"250K .* \$0\.90\..*about \$0\.50 "))


async def test_a_cause_and_a_place_lead_to_the_dearest_session_at_its_turn(team, page):
    for session, system in [("dear", "Many more rules. "), ("cheap", "Rules. ")]:
        for tool in ("Fetch", "Fetch", "mcp__db", "mcp__db"):
            await turn(team, session, system=system, tools=[function(tool + session)], headers=CLAUDE_CODE)
    await turn(team, "dear", "[sim: fail=400]", tools=[function("Fetch")])
    await page.set_viewport_size({"width": 1280, "height": 600})
    await visit(page, team)
    await page.get_by_role("link", name="Place").click()
    await expect(card(page, "Lost to cache misses").locator("li a")).to_have_text(
        ["tools.mcp__dbdear", "tools.mcp__dbcheap"]
    )
    await settled(page)
    await expect(page.get_by_role("link", name="Place")).to_be_focused()
    assert await page.evaluate("() => scrollY") > 100
    await page.get_by_role("link", name="Cause").click()
    await page.get_by_role("link", name="Tools changed").click()
    await expect(page.locator("tbody a")).to_have_text(["dear", "cheap"])
    await page.get_by_role("link", name="dear", exact=True).click()
    await expect(page.locator(".turn h2")).to_have_text("Turn 3 of 5")
    await expect(page.locator(".turn h2")).to_be_in_viewport()
    await expect(page.locator(".turn")).to_contain_text(
        re.compile("Claude Code changed tools.mcp__dbdear.*MCP servers")
    )
    await page.get_by_role("link", name="← Sessions").click()
    await expect(page.locator(".chip").first).to_contain_text("tools changed")


async def test_the_main_conversation_decides_and_advice_fits_the_error(team, page):
    def failed(seconds, status, attempts=(), **fields):
        tried = [{"provider": "anthropic", "model": name, "purpose": "request", "status": status} for name in attempts]
        entry = {"attempts": tried, "agent": fields.get("agent")}
        return stored(ago(seconds), entry, session="s", status=status, outcome="upstream-error", **fields)

    advised = {"advisedBy": ["second/gpt-5"], "queuedMs": 1500}
    store(team, [
        stored(ago(9), advised, session="s"), failed(8, 529, ["opus", "opus", "sonnet"]), failed(7, 422, agent="a1"),
        stored(ago(6), {"renewal": True}, session="s", is_renewal=True),
    ])  # fmt: skip
    await visit(page, team, "Sessions")
    await expect(page.locator("tbody .badge")).to_have_text(["Ended on an error · 529", "1 subagent error"])
    await page.get_by_role("link", name="s", exact=True).click()
    await expect(page.locator(".verdict")).to_contain_text("Every target that was tried failed")
    await expect(page.locator(".happenings h3")).to_have_text([
        "The provider failed", "Failed over from anthropic/opus to anthropic/sonnet",
        "Subagent a1: The provider refused the request", "Cache renewed",
    ])  # fmt: skip
    await expect(page.locator(".happenings")).to_contain_text("clients do not retry it")
    await expect(page.locator(".stats")).to_contain_text("Turns3With 1 subagent and 1 renewal")
    await page.locator(".plot").press("Home")
    await expect(page.locator(".facts")).to_contain_text(re.compile("Advised bysecond/gpt-5.*Queued1.5 s"))


async def test_a_link_opens_its_turn_in_a_long_session_or_says_that_it_is_not_found(team, page):
    rows = [stored(ago(20_000 - n), session="long") for n in range(10_020)]
    store(team, rows)
    await page.goto(f"{team.url}/console/#/session?id=long&turn={rows[4].id}")
    await expect(page.get_by_label("Token or key")).to_be_visible()
    await page.goto(f"{team.url}/console/#token={ADMIN_TOKEN}")
    await expect(page.locator(".turn h2")).to_have_text("Turn 5 of 10,020")
    await expect(page.locator(".stat").first).to_contain_text("$10.02")
    await page.goto(f"{team.url}/console/#/session?id=long&turn={rows[-1].id[:-3]}")
    await expect(page.locator(".turn")).to_contain_text("Turn not found")
    assert page.url.endswith(rows[-1].id[:-3])
    await page.locator(".plot").press("Home")
    await expect(page.locator(".turn h2")).to_have_text("Turn 21 of 10,020")
    await page.goto(f"{team.url}/console/#/session?id=lon")
    await page.get_by_role("link", name="Search for ids").click()
    await expect(page.locator("tbody a")).to_have_text(["long"])


async def test_paging_shows_each_session_once_and_back_keeps_the_place(team, page):
    store(team, [stored(ago(500 - n), session=f"s{n}") for n in range(120)])
    await visit(page, team, "Sessions")
    for moved, began, shown in [("s3", None, 100), ("s5", ago(400), 120)]:
        await expect(page.get_by_role("button", name="Show more")).to_be_visible()
        store(team, [stored(began, session=moved)])
        await page.get_by_role("button", name="Show more").click()
        await expect(page.locator("tbody a")).to_have_count(shown)
    assert sorted(await page.locator("tbody a").all_inner_texts()) == sorted(f"s{n}" for n in range(120))
    await page.get_by_role("link", name="s10", exact=True).click()
    await expect(page.locator(".turn h2")).to_be_visible()
    await page.go_back()
    await expect(page.get_by_role("link", name="s10", exact=True)).to_be_focused()
    await expect(page.get_by_role("link", name="s10", exact=True)).to_be_in_viewport()


async def test_a_phone_in_los_angeles(team):
    long = "a-team-with-a-very-long-name-that-differs-at-the-end-"
    store(team, [stored("2026-11-02 07:30", session="late"), stored("2026-11-02 08:30", session="next-day")])
    store(team, [stored(ago(n * 3 * DAY / 1e6), team=f"{long}{n}", cost=20_000 * 9**n) for n in range(2)])
    options = {"timezone_id": "America/Los_Angeles", "has_touch": True, "viewport": {"width": 320, "height": 640}}
    async with browser_page(**options) as page:
        await visit(page, team, "Sessions")
        await search(page, day="2026-11-01")  # it has 25 hours
        await expect(page.locator("tbody a")).to_have_text(["late"])
        await expect(page.locator("[data-title='Hit ratio']")).to_be_visible()
        colours = set()
        for days in (7, 1):
            await page.goto(f"{team.url}/console/#/overview?by=team&days={days}")
            await expect(page.locator(".legend li")).to_have_count(2 if days == 7 else 1)
            colours.add(await page.locator(".legend li", has_text=f"{long}0").locator("i").get_attribute("class"))
        assert len(colours) == 1
        await page.locator(".plot").tap()
        await expect(page.locator(".tooltip")).to_contain_text("$0.00002")
        assert await page.locator(".plot text").evaluate_all("all => all.every((text) => text.getBBox().x >= 0)")
        await page.goto(f"{team.url}/console/#/report")
        await expect(page).to_have_url(re.compile(r"month=\d{4}-\d\d"))
        await page.get_by_label("Month").select_option(THIS_MONTH)
        name = page.get_by_role("link", name=f"{long}0")
        assert await name.evaluate("(a) => a.scrollWidth <= a.clientWidth && a.offsetWidth < innerWidth")


async def test_savings_name_their_line_of_config_and_who_loses(team, page):
    store(team, [stored(key="ana")])
    today, dollar = int(time.time() * 1e6 // DAY), 10**9
    with closing(team.runtime.recorder.ledger.store.open()) as db:
        account = [("keep-warm", "ana", 9, 0), ("keep-warm", "ci", -6, 0), ("markers", "ana", 0, 4)]
        db.insert("savings", [(today, lever, key, "", a * dollar, b * dollar) for lever, key, a, b in account])
    target = {"name": "first/opus", "combos": [], "coolingSeconds": 0, "headroom": {"input-tokens": 0.25}}
    waiting = [{"key": "ci", "priority": "low", "requests": 7}]
    await page.route("**/api/targets", lambda route: route.fulfill(json={"targets": [target | {"waiting": waiting}]}))
    await visit(page, team)
    for words in ("saved $3.00", '$4.00 more by adding cache markers, with add_markers = "on"', "ci lost $6.00"):
        await expect(card(page, "Cache savings")).to_contain_text(words)
    await expect(card(page, "Targets")).to_contain_text("25% of input tokens leftWaiting: ci (7, low priority)")


async def test_a_first_run_on_ones_own_credential_shows_that_spend_and_leads_to_its_month(serve, simulator, page):
    proxy = await serve(simulator)
    store(proxy, [stored(key="", model=name, cost=n * 10**9, is_own=True) for name, n in [("small", 2), ("large", 5)]])
    await visit(page, proxy)
    await expect(page.locator(".stat").first).to_have_text("Cost on own credentials$7.00So far today")
    await expect(card(page, "Spend by model").locator("li")).to_have_text(["large$5.00", "small$2.00"])
    await page.get_by_role("link", name="Model", exact=True).click()
    await expect(page.locator(".legend li")).to_have_text(["large", "small"])
    await page.get_by_role("navigation").get_by_role("link", name="Report").click()
    await page.get_by_role("link", name="so far").click()
    await expect(page.locator("tfoot")).to_contain_text("$7.00")


async def test_a_period_that_spans_new_year_names_both_years(team, page):
    await page.clock.set_fixed_time("2027-01-01T12:00:00Z")
    await visit(page, team)
    await expect(page.locator(".heading")).to_contain_text(re.compile(r"Dec 3, 2026\s.\sJan 1, 2027, UTC"))


async def test_back_finds_a_ranking_as_long_as_it_was_left(team, page):
    store(team, [stored(key=f"key-{n}", cost=(9 - n) * 10**9) for n in range(8)])
    await visit(page, team)
    await page.get_by_role("button", name="Show 2 more").click()
    await page.get_by_role("link", name="key-7").click()
    await expect(page.locator(".chip").first).to_contain_text("Key key-7")
    await page.go_back()
    await expect(page.get_by_role("link", name="key-7")).to_be_focused()


async def test_a_session_that_was_refused_unread_keeps_its_model_and_axes_count_in_whole_units(team, page):
    refused = stored(session="s", model="", cost=0, outcome="rejected", status=401)
    store(team, [stored(ago(5), session="s", cost=180_000_000), refused])
    await visit(page, team)
    await expect(page.locator(".plot text").filter(has_text="$")).to_have_text(
        ["$0", "$0.05", "$0.10", "$0.15", "$0.20"]
    )
    await page.get_by_role("navigation").get_by_role("link", name="Sessions").click()
    await expect(page.locator("tbody td").first).to_contain_text("claude-sonnet-4-6")
    await page.get_by_role("link", name="s", exact=True).click()
    await expect(page.locator(".plot text").nth(1)).to_have_text("1")
