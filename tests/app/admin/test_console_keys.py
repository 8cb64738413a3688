"""Keys and roles in the console, in Chromium."""

import time
from urllib.parse import quote

import pytest
from playwright.async_api import expect

from tests.support.blocks import function
from tests.support.console import HOSTILE, TEAM, settled, store, stored, turn, visit
from tests.support.proxies import eventually

OKTA = """
keys."okta:dee" = {team = "search"}
[issuers.okta]
issuer = "http://127.0.0.1:9"
audience = "seamline"
require = {}
budget_usd = 40
"""


async def test_what_cannot_be_read_for_sure_is_refused_at_its_field(team, page):
    await visit(page, team, "Keys")
    before = team.config.read_text()
    await page.get_by_role("button", name="New key").click()
    for name, typed, words in [
        *(("budgetUsd", text, "digits and a point") for text in ("12,50", "0,5", "1k", "abc", "1e3", "-1")),
        ("budgetUsd", "1.500", "1500 or 1.50"),
        ("sessionBudgetUsd", "99999999999", "1,000,000,000"),
        *(("tokensPerMinute", text, "only digits") for text in ("100k", "100.000", "0")),
        ("models", ",", "at least one"),
        ("team", "${HOME}", "may not contain"),
        ("team", "Payments", "teams.payments"),
        ("providers", "nobody", "No provider is named"),
        ("paths", "v1/files", "starts with a slash"),
        ("name", "..", "cannot be"),
    ]:
        await page.locator("[name=name]").fill("cleo")
        field = page.locator(f"[name={name}]")
        await field.fill(typed)
        await field.press("Enter")
        await expect(field.locator("..")).to_contain_text(words)
        await expect(field).to_be_focused()
        await field.fill("")
    assert team.config.read_text() == before
    await page.locator("[name=name]").fill("cleo")
    await page.locator("[name=priority]").select_option("low")
    await page.locator("[name=budgetUsd]").fill("$12.50")
    await page.keyboard.press("Enter")
    await expect(page.locator(".limits")).to_have_text("Limits: $12.50 a month · Low priority")
    for key in ("Escape", "Escape", "Escape", "Enter"):
        await page.keyboard.press(key)
    await expect(page.locator(".secret")).to_be_visible()


async def test_a_key_that_changed_in_another_tab_is_not_overwritten(team, page):
    await visit(page, team, "Keys")
    await page.get_by_role("button", name="Edit ana").click()
    await team.admin("PATCH", "keys/ana", {"budgetUsd": 900})
    await page.get_by_label("Budget period").select_option("week")
    await page.get_by_role("button", name="Save").click()
    await expect(page.locator("dialog")).to_contain_text("This key has changed: Budget ($) is now 900")
    await expect(page.get_by_label("Budget period")).to_have_value("week")
    await expect(page.get_by_label("Budget ($)", exact=True)).to_have_value("900")
    assert (await team.admin("GET", "keys/ana")).json["budgetPeriod"] == "month"
    await page.get_by_role("button", name="Save").click()
    await expect(page.get_by_role("row").filter(has_text="ana")).to_contain_text("This week")
    await expect(page.get_by_role("button", name="Edit ana")).to_be_focused()

    await page.get_by_role("button", name="Revoke ben").click()
    await team.admin("POST", "keys/ben/rotate")
    await page.get_by_role("button", name="Revoke key").click()
    await expect(page.locator("dialog")).to_contain_text("it has a new secret")
    assert (await team.admin("GET", "keys/ben")).status == 200


async def test_a_key_is_rotated_and_disabled_and_an_override_shuts_nobody_out(serve, simulator, page):
    pytest.importorskip("jwt")
    team = await serve(simulator, config=TEAM + OKTA)
    await visit(page, team, "Keys")
    await page.get_by_role("button", name="Rotate ana").click()
    await page.get_by_role("button", name="Rotate key").click()
    secret = (await page.locator(".secret").inner_text()).rpartition("=")[2]
    await page.get_by_role("button", name="Done").click()
    assert [(await turn(team, "s", key=key)).status for key in (secret, "caller-secret")] == [200, 401]
    await page.get_by_role("button", name="Edit ana").click()
    await page.get_by_label("Disabled").check()
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("row").filter(has_text="ana")).to_contain_text("Disabled")
    assert (await turn(team, "s", key=secret)).status == 401

    await expect(page.get_by_role("row").filter(has_text="okta:dee")).to_contain_text("of $40.00")
    await expect(page.get_by_role("button", name="Rotate okta:dee")).to_have_count(0)
    await page.get_by_role("button", name="Delete okta:dee").click()
    await expect(page.locator("dialog")).to_contain_text("This shuts nobody out")
    await page.get_by_role("button", name="Delete override").click()
    await expect(page.locator("#notices")).to_contain_text("disabled")


async def test_a_silent_server_times_out_and_a_cancelled_write_is_told(team, page):
    await page.clock.install()
    await visit(page, team, "Keys")
    held = []
    await page.route("**/api/keys/*", lambda route: held.append(route))
    await page.get_by_role("button", name="Revoke ben").click()
    await page.get_by_role("button", name="Revoke key").click()
    await page.get_by_role("button", name="Cancel").click()
    await expect(page.locator("#notices")).to_contain_text("may still be made")
    await page.get_by_role("button", name="Edit ana").click()
    await page.get_by_label("Team").fill("typed")
    await (await eventually(lambda: held)).pop().continue_()
    await expect(page.locator("#notices")).to_contain_text("Revoke ben: this was done after all")
    await expect(page.get_by_label("Team")).to_have_value("typed")
    await page.get_by_role("button", name="Save").click()
    await eventually(lambda: held)
    await page.clock.fast_forward(21_000)
    await expect(page.locator("dialog")).to_contain_text("did not answer in 20 seconds. The change may still")


async def test_a_viewer_has_no_control_that_writes_and_a_developer_sees_only_their_own(team, page):
    for key, system in [("caller-secret", "Rules. "), ("caller-secret", "Other. "), ("bens-secret", "Rules. ")]:
        await turn(team, f"of-{key[:4]}", system=system, key=key)
    await visit(page, team, "Keys", token="viewer-secret")
    await expect(page.get_by_role("link", name="ben")).to_be_visible()
    await expect(page.locator("main button")).to_have_count(0)

    await visit(page, team, token="caller-secret")
    for words in ("of $200.00", "Your team's budget", "of $900.00", "System changed"):
        await expect(page.locator("main")).to_contain_text(words)
    await settled(page)
    await expect(page.get_by_role("link", name="Keys")).to_be_hidden()
    await page.get_by_role("navigation").get_by_role("link", name="Sessions").click()
    await expect(page.locator("tbody a")).to_have_text(["of-call"])
    await page.get_by_role("link", name="of-call").click()
    await expect(page.locator(".turn")).to_contain_text("The client changed system.0")
    await page.get_by_role("navigation").get_by_role("link", name="Report").click()
    async with page.expect_download():
        await page.get_by_role("button", name="Download CSV").click()
    await page.goto(f"{team.url}/console/#/keys")
    await expect(page.get_by_text("needs an admin's token")).to_be_visible()


async def test_hostile_keys_teams_and_tools_stay_text_on_a_phone_and_the_keyboard_reaches_them(team, page):
    await page.set_viewport_size({"width": 320, "height": 640})
    for name in HOSTILE:
        secret = (await team.admin("PUT", f"keys/{quote(name, safe='')}", {"team": name})).json["key"]
        for tools in ([function("Bash")], [function("Bash"), function("x" * 60)]):
            await turn(team, name, key=secret, tools=tools)

    async def check(name):
        await expect(page.locator("main").get_by_text(name).first).to_be_visible()
        await settled(page)
        assert await page.locator("main img, main script, dialog img, dialog script").count() == 0
        assert await page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")

    await visit(page, team)
    for view in ("overview?by=team&misses=where", f"report?by=key&month={time.strftime('%Y-%m', time.gmtime())}"):
        await page.goto(f"{team.url}/console/#/{view}")
        await check(HOSTILE[0])
    for name in HOSTILE:
        await page.get_by_role("navigation").get_by_role("link", name="Keys").press("Enter")
        await page.get_by_role("link", name=name, exact=True).press("Enter")
        await expect(page.locator("tbody a")).to_have_text([name])
        await check(f"Key {name}")
    await page.get_by_role("navigation").get_by_role("link", name="Keys").press("Enter")
    await page.get_by_role("link", name=HOSTILE[2], exact=True).focus()
    for key in ("Tab", "Tab", "Enter", "Control+a", "t", "Enter"):
        await page.keyboard.press(key)
    await expect(page.locator("dialog")).to_have_count(0)
    await check(HOSTILE[1])
    await expect(page.get_by_role("button", name=f"Edit {HOSTILE[2]}")).to_be_focused()
    assert (await team.admin("GET", f"keys/{quote(HOSTILE[2], safe='')}")).json["team"] == "t"

    await visit(page, team, token=secret)
    await check("Your budget")


async def test_a_key_is_not_called_active_once_its_teams_budget_is_spent(team, page):
    store(team, [stored(key="okta:eve", team="payments", cost=901 * 10**9)])
    await visit(page, team, "Keys", token="viewer-secret")
    await expect(page.get_by_role("row").filter(has_text="ana")).to_contain_text("Team's budget spent")
    await expect(page.get_by_role("row").filter(has_text="ben")).to_contain_text("Active")
    await expect(page.locator("section.card")).to_contain_text("payments$901.00 of $900.00")
    await page.get_by_role("link", name="$901.00").click()
    await expect(page.locator(".chip").first).to_contain_text("Team payments")


async def test_a_keys_spend_says_how_much_of_it_the_report_leaves_out(team, page):
    store(team, [stored(key="ana", cost=10**9), stored(key="ana", cost=0, unpriced=3 * 10**9)])
    await visit(page, team, "Keys")
    row = page.get_by_role("row").filter(has_text="ana")
    await expect(row).to_contain_text("$4.00 of $200.00")
    await expect(row).to_contain_text("About $3.00 of it has no price")
