"""The manual names everything that users can set or see, and its links lead somewhere."""

import re
import subprocess
from pathlib import Path

import pytest

from proxy.config import schema
from proxy.messages.reasons import ADVISOR_DECISIONS
from proxy.messages.repairs.healing import HEALS
from proxy.messages.repairs.rules import RULE_NAMES
from proxy.observe.metrics import Metrics
from tests.support.proxies import SEAMLINE, clean_environment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SECTIONS = [*schema.Section.__subclasses__(), schema.Key, schema.Issuer]
SECTIONS.remove(schema.Config)


def test_every_public_name_is_documented():
    names = {
        "configuration": [key for section in SECTIONS for key in section.__struct_fields__],
        "repairs": [*RULE_NAMES, *(heal.cause for heal in HEALS)],
        "advisor": ADVISOR_DECISIONS,
        "monitoring": [
            *re.findall(r"# TYPE (\w+)", Metrics().render().decode()),
            *re.findall(r"alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yml").read_text()),
        ],
    }
    for page, wanted in names.items():
        text = (ROOT / f"docs/{page}.md").read_text()
        assert wanted and [name for name in wanted if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def help_of(*command):
    return subprocess.check_output([*SEAMLINE, *command, "--help"], env=clean_environment(), text=True)


def test_every_command_and_every_flag_of_serve_is_documented():
    text = (ROOT / "docs/configuration.md").read_text()
    commands = re.findall(r"^  (\w+)  ", help_of(), re.MULTILINE)
    flags = set(re.findall(r"--[a-z-]+", help_of("serve")))
    assert "serve" in commands and [name for name in commands if f"`seamline {name}" not in text] == []
    assert "--port" in flags and [flag for flag in flags if f"`{flag}" not in text] == []


def test_help_shows_no_value_for_a_switch():
    assert re.search(r"--simulate +Answer", help_of("serve"))
