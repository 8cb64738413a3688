"""`seamline demo --console`, as a newcomer runs it."""

import asyncio
import signal
from subprocess import PIPE

from playwright.async_api import expect

from proxy.messages.repairs.healing import HEALS, INJECTION
from proxy.messages.repairs.rules import RULE_NAMES
from proxy.money.cache.causes import CAUSES
from proxy.observe.record import FAILOVER_CAUSES, OUTCOMES
from tests.support.browser import browser_page
from tests.support.proxies import SEAMLINE, Client, clean_environment, new_session


async def test_the_team_shows_every_kind_of_event_and_leaves_nothing_behind(tmp_path, stack):
    command = *SEAMLINE, "demo", "--console"
    environment = clean_environment(TMPDIR=str(tmp_path))
    demo = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE, env=environment)
    stack.callback(lambda: demo.returncode is None and demo.kill())
    link = (await asyncio.wait_for(demo.stdout.readline(), 300)).decode().strip()
    assert link, await demo.stderr.read()
    url, token = link.split("/console/#token=")
    proxy = Client(await stack.enter_async_context(new_session()), url)

    async def values(path, table, field):
        return {row[field] for row in (await proxy.get(f"/api/{path}", authorization=f"Bearer {token}")).json[table]}

    assert await values("usage?by=cause", "rows", "cause") == {None, *CAUSES}
    assert await values("events", "repairs", "rule") == set(RULE_NAMES)
    assert await values("events", "heals", "cause") == {INJECTION, *(heal.cause for heal in HEALS)}
    assert await values("events", "heals", "outcome") == {"healed"}
    assert await values("events", "failovers", "cause") == set(FAILOVER_CAUSES)
    for outcome in set(OUTCOMES) - {"overloaded", "fault"}:
        assert await proxy.metric("requests_total", outcome=outcome), outcome
    for limit in ("budget", "session-budget", "requests"):
        assert await proxy.metric("limited_total", limit=limit), limit
    assert await proxy.metric("faults_total") == 0
    levers = (await proxy.get("/api/savings?by=lever", authorization=f"Bearer {token}")).json["rows"]
    assert [(row["lever"], row["savedUsd"] > 0) for row in levers] == [("keep-warm", True), ("markers", True)]
    assert levers[0]["couldSaveUsd"] > 0 and await proxy.metric("renewals_total", outcome="read")

    async with browser_page() as page:
        await page.goto(link)
        for words in ("Simulated team", "Cooling"):
            await expect(page.get_by_text(words)).to_be_visible()
        await page.get_by_role("navigation").get_by_role("link", name="Report").click()
        await expect(page.get_by_text("demo-payments")).to_be_visible()
        await page.get_by_role("navigation").get_by_role("link", name="Keys").click()
        for status in ("Active", "Nearly spent", "Budget spent", "Expired"):
            await expect(page.get_by_text(status).first).to_be_visible()
        await page.get_by_role("link", name="ana").click()
        await page.get_by_role("row").filter(has_text="Ended on an error").get_by_role("link").click()
        await expect(page.locator(".verdict")).to_contain_text("prompt is too long")
        for kind in ("error", "miss", "failover", "heal", "repair"):
            await expect(page.locator(f".plot .mark.{kind}")).to_be_visible()
            await expect(page.locator(f".happenings .icon.{kind}").first).to_be_visible()
        await expect(page.get_by_text("With 3 subagents")).to_be_visible()

    demo.send_signal(signal.SIGINT)
    _, errors = await asyncio.wait_for(demo.communicate(), 60)
    assert demo.returncode == 0 and b"Traceback" not in errors and not list(tmp_path.iterdir())
