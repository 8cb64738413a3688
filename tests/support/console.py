"""A small team, and the steps that tests of the console share."""

import json
from contextlib import closing

from playwright.async_api import expect

from proxy.app.admin.console import console_link
from proxy.money.ledger.writing import write_rows
from proxy.money.units import moment
from tests.support.blocks import ask, human, marked, say
from tests.support.ledgers import row
from tests.support.proxies import ADMIN_TOKEN

TEAM = """
server = {ledger = "seamline.db", viewer_token = "viewer-secret"}
providers.anthropic = {base_url = "${UP}", api_key = "upstream-secret", first_party = true}
teams.payments.budget_usd = 900
keys.ana = {key = "caller-secret", team = "payments", budget_usd = 200}
keys.ben = {key = "bens-secret", team = "=search"}
"""
HOSTILE = [
    "<img src=x onerror=alert(1)>",
    "\"'></a><script>alert(1)</script>",
    "a&key=ben#/keys?%zz",
    "__proto__",
    "x" * 90,
]


def stored(when=None, entry=None, **fields):
    made = row(when, **fields)
    usual = {"id": made.id, "time": moment(made.at).isoformat(), "path": made.path, "totalMs": 5, "costUsd": 0.001}
    named = {name: getattr(made, name) for name in ("session", "key", "status", "outcome")}
    made.entry = json.dumps(usual | named | (entry or {}), separators=(",", ":")).encode()
    return made


def store(proxy, rows):
    with closing(proxy.runtime.recorder.ledger.store.open()) as db, db.transaction():
        write_rows(db, rows)


async def visit(page, proxy, view="", token=ADMIN_TOKEN):
    await page.goto(console_link(proxy.url, token))
    await expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    if view:
        await page.get_by_role("navigation").get_by_role("link", name=view, exact=True).click()


async def turn(proxy, session, prompt="Go", system="Rules. ", key="caller-secret", headers=None, **fields):
    request = ask(human("Start"), human(marked(say(prompt))), system=[marked(say(system * 2000))], **fields)
    return await proxy.post(request, x_claude_code_session_id=session, x_api_key=key, **headers or {})


async def search(page, **fields):
    for name, value in fields.items():
        await page.locator(f"[name={name}]").fill(value)
    await page.get_by_role("button", name="Search").click()


async def settled(page):
    await expect(page.locator(".loading")).to_have_count(0)
    await expect(page.locator(".failure")).to_have_count(0)
