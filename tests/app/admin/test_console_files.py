"""The console's files and sentences, without a browser."""

import json
import re
from pathlib import Path

import pytest

from proxy.app.admin import console
from proxy.app.admin.console import console_file, console_link
from proxy.messages.repairs.rules import RULE_NAMES
from proxy.money.cache.causes import CAUSES
from proxy.observe.record import FAILOVER_CAUSES, OUTCOMES
from proxy.routing.providers.formats import HEAL_CAUSES

STATIC = Path(console.__file__).with_name("static")
FILES = [path for path in STATIC.rglob("*") if path.is_file()]


def test_every_file_is_served_under_the_policy():
    for path in FILES:
        _, body, headers = console_file(f"/console/{path.relative_to(STATIC)}")
        assert body == path.read_bytes()
        assert "default-src 'none'" in headers["content-security-policy"] and "unsafe" not in str(headers)
    assert console_file("/console/") == console_file("/console/index.html")


@pytest.mark.parametrize("name", ["../console.py", "views", "views/../app.js", "/etc/passwd", "app.js\0"])
def test_nothing_else_is_served(name):
    assert console_file(f"/console/{name}") is None


def test_no_file_parses_text_as_markup_or_names_another_host():
    for path in FILES:
        assert not re.findall(r"innerHTML|outerHTML|insertAdjacentHTML|https?://(?!www\.w3\.org/)", path.read_text())


def test_the_link_keeps_any_token_in_its_fragment():
    assert console_link("http://127.0.0.1:1", "a&b #+") == "http://127.0.0.1:1/console/#token=a%26b+%23%2B"


def test_every_code_has_its_sentences():
    glossary = json.loads(console_file("/console/glossary.json")[1])
    codes = {
        "reasons": [*RULE_NAMES, *(f"healed-{cause}" for cause in HEAL_CAUSES)],
        "misses": CAUSES,
        "endings": set(OUTCOMES) - {"ok", "cancelled"},
        "failovers": [*FAILOVER_CAUSES, "429", "503"],
    }
    for table, names in codes.items():
        assert [name for name in names if not {"what", "advice"} <= glossary[table][name].keys()] == []
