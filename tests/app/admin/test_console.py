"""The console in Chromium, on a real proxy."""

import asyncio
import csv
import re
import time
from datetime import UTC, datetime, timedelta

from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from tests.support.blocks import ask, human
from tests.support.console import HOSTILE, TEAM, search, turn, visit
from tests.support.proxies import ADMIN_TOKEN, eventually


async def test_the_link_signs_in_and_the_token_shows_nowhere(spawn, page):
    proxy, urls = await spawn("--simulate"), []
    page.on("request", lambda request: urls.append(request.url))
    await visit(page, proxy)
    await expect(page.get_by_text("No requests in this period")).to_be_visible()
    assert page.url == f"{proxy.url}/console/#/overview"
    await page.reload()
    await expect(page.get_by_text("No requests in this period")).to_be_visible()
    await page.go_back()
    assert any("/api/usage" in url for url in urls)
    assert ADMIN_TOKEN not in str([url.partition("#")[0] for url in urls]) + page.url + proxy.log.read_text()


async def test_signing_in_by_hand_leads_to_the_view_in_the_url_and_tabs_share_it(team, page):
    await page.goto(f"{team.url}/console#/keys")
    await page.get_by_label("Token or key").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("That token was refused")
    await page.keyboard.type(f"{ADMIN_TOKEN}\n")
    await expect(page.get_by_role("link", name="ana")).to_be_visible()
    other = await page.context.new_page()
    await other.goto(f"{team.url}/console/#/sessions")
    await expect(other.get_by_text("No sessions yet")).to_be_visible()
    await other.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_label("Token or key")).to_be_visible()


async def test_an_agent_that_died_at_about_three_is_found_and_explained(team, page):
    three_in_tokyo = datetime.now(UTC).replace(hour=6, minute=0, second=0) - timedelta(days=1)
    for session, key, minutes, prompt in [
        ("morning", "caller-secret", -300, "[sim: fail=400]"),
        ("bens", "bens-secret", 1, "[sim: fail=400]"),
        ("the-one", "caller-secret", 2, "Go"),
        ("the-one", "caller-secret", 4, "[sim: fail=400]"),
    ]:
        team.runtime.clock = lambda minutes=minutes: three_in_tokyo.timestamp() + minutes * 60
        await turn(team, session, prompt, key=key)
    await visit(page, team, "Sessions")
    await expect(page.locator("tbody tr")).to_have_count(3)
    await search(page, name="Ana", day=f"{three_in_tokyo:%Y-%m-%d}", time="15:00")
    await expect(page.locator("tbody tr")).to_have_count(1)
    await page.get_by_role("link", name="the-one").click()
    for words in ("Ended on an error at 15:04", "The prompt asked for this failure.", "What to do"):
        await expect(page.locator(".verdict")).to_contain_text(words)
    await expect(page.locator(".turn h2")).to_have_text("Turn 2 of 2")


async def test_an_id_leads_to_its_turn_and_the_keyboard_to_the_next(team, page):
    first = await turn(team, "0a1b2c3d-session")
    await turn(team, "0a1b2c3d-session", system="Other rules. ")
    await turn(team, "another")
    for quoted in (first.headers["seamline-request-id"], first.headers["request-id"]):
        await visit(page, team, "Sessions")
        await search(page, q=f" {quoted} ")
        await expect(page.locator(".turn h2")).to_have_text("Turn 1 of 2")
    await page.locator(".plot").press("ArrowRight")
    await expect(page.locator(".tooltip")).to_contain_text("Cache miss: system changed")
    await expect(page.locator(".turn")).to_contain_text(
        re.compile(r"The client changed system\.0, which cost \$0\.\d+")
    )
    await eventually(lambda: first.headers["seamline-request-id"] not in page.url)
    await page.reload()
    await expect(page.locator(".turn h2")).to_have_text("Turn 2 of 2")
    await page.get_by_role("navigation").get_by_role("link", name="Sessions").click()
    await search(page, q="0a1b")
    await expect(page.locator("tbody a")).to_have_text(["0a1b2c3d-session"])


async def test_finance_downloads_last_month_by_team(team, page):
    this_month = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0).timestamp()
    for key, moment in [
        ("caller-secret", this_month - 1),
        ("bens-secret", this_month - 1),
        ("bens-secret", this_month),
    ]:
        team.runtime.clock = lambda moment=moment: moment
        await turn(team, "s", key=key)
    await visit(page, team, "Report")
    await expect(page.locator("tfoot [data-title=Requests]")).to_have_text("2")
    async with page.expect_download() as started:
        await page.get_by_role("button", name="Download CSV").click()
    download = await started.value
    assert download.suggested_filename == time.strftime("seamline-%Y-%m-by-team.csv", time.gmtime(this_month - 1))
    rows = csv.DictReader((await download.path()).read_text("utf-8-sig").splitlines())
    assert {row["team"]: row["requests"] for row in rows} == {"payments": "1", "'=search": "1"}


async def test_a_key_is_created_edited_and_revoked(team, page):
    await visit(page, team, "Keys")
    await page.get_by_role("button", name="New key").click()
    await page.get_by_label("Name").fill("ana")
    await page.keyboard.press("Enter")
    await expect(page.locator("dialog .mistake")).to_contain_text("ana")
    await page.get_by_label("Name").fill("cleo")
    await page.get_by_label("Budget ($)", exact=True).fill("12.5")
    await page.get_by_label("Models").fill("claude-opus-*, claude-haiku-*")
    await page.keyboard.press("Enter")
    secret = (await page.locator(".secret").inner_text()).rpartition("=")[2]
    await page.get_by_role("button", name="Done").click()
    row = page.get_by_role("row").filter(has_text="cleo")
    await expect(row).to_contain_text("$0.00 of $12.50")
    assert (await turn(team, "s", key=secret)).status == 200 and secret not in await page.content()

    await page.get_by_role("button", name="Edit cleo").click()
    await page.get_by_label("Budget ($)", exact=True).fill("0")
    await page.get_by_label("Models").fill("")
    await page.keyboard.press("Enter")
    await expect(row).to_contain_text("Budget spent")
    assert (await turn(team, "s", key=secret, model="claude-sonnet-4-6")).status == 429

    await page.get_by_role("button", name="Revoke cleo").click()
    await page.get_by_role("button", name="Revoke key").click()
    await expect(row).to_have_count(0)
    assert (await turn(team, "s", key=secret)).status == 401


async def test_hostile_names_stay_text_and_fit_a_phone(serve, simulate, page):
    priced = TEAM + '[prices."*"]\ninput = 1\noutput = 1'
    team = await serve(await simulate(is_gateway=True), config=priced)  # which takes any model's name
    await page.set_viewport_size({"width": 360, "height": 700})
    for name in HOSTILE:
        request = ask(human("Go"), model=name)
        assert (await team.post(request, x_claude_code_session_id=name, x_claude_code_agent_id=name)).status == 200

    async def check(name):
        await expect(page.get_by_text(name).first).to_be_visible()
        assert await page.locator("main img, main script").count() == 0
        assert await page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")

    await visit(page, team)
    await check(HOSTILE[0])
    for view in ("overview?by=model", "report?by=model&month=" + time.strftime("%Y-%m", time.gmtime())):
        await page.goto(f"{team.url}/console/#/{view}")
        await check(HOSTILE[1])
    for name in HOSTILE:
        await page.get_by_role("navigation").get_by_role("link", name="Sessions").click()
        await page.get_by_role("link", name=name, exact=True).click()
        await expect(page.get_by_role("heading", level=1)).to_have_text(name)
        await check(name)


async def test_a_session_of_two_thousand_turns_is_whole_and_a_small_page(serve, upstream, page):
    proxy = await serve(upstream, log_format="off")
    for _ in range(40):
        await asyncio.gather(*(proxy.post(ask(), x_claude_code_session_id="long") for _ in range(50)))
    await visit(page, proxy, "Sessions")
    await page.get_by_role("link", name="long").click()
    await expect(page.locator(".turn h2")).to_have_text("Turn 2,000 of 2,000")
    await page.locator(".plot").press("Home")
    await expect(page.locator(".turn h2")).to_have_text("Turn 1 of 2,000")
    assert await page.locator("main *").count() < 300


async def test_loading_and_failure_are_shown_and_can_be_retried(team, page):
    await visit(page, team)
    await expect(page.get_by_role("main").get_by_role("link", name="Keys")).to_be_visible()  # its own call is over
    held = []
    await page.route("**/api/keys?*", lambda route: held.append(route), times=1)
    await page.get_by_role("navigation").get_by_role("link", name="Keys").click()
    await expect(page.get_by_role("status", name="Loading")).to_be_visible()
    await (await eventually(lambda: held))[0].abort()
    await expect(page.get_by_role("alert")).to_contain_text("Seamline cannot be reached")
    await page.get_by_role("button", name="Try again").click()
    await expect(page.get_by_role("link", name="ana")).to_be_visible()


async def test_the_guard_lets_the_console_write_and_stops_another_site(serve, simulator, page, stack):
    proxy = await serve(simulator, config='providers.anthropic = {base_url = "${UP}", api_key = "upstream-secret"}')

    async def blank(request):
        return web.Response(content_type="text/html")

    app = web.Application()
    app.router.add_get("/", blank)
    site = await stack.enter_async_context(TestServer(app, host="127.0.0.1"))
    await page.goto(str(site.make_url("/")))
    async with page.expect_response("**/v1/messages") as answered:
        send = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body: JSON.stringify(body)}) && null"
        await page.evaluate(send, [f"{proxy.url}/v1/messages", ask()])
    assert (await answered.value).status == 403 and not simulator.received

    await visit(page, proxy, "Keys")
    await page.get_by_role("button", name="New key").click()
    await page.keyboard.type("first\n")
    await expect(page.get_by_role("heading", name="The key for first")).to_be_visible()
