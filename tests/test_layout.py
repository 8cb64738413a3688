"""House rules that are easy to break by accident."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "proxy"
FLOORS = {
    "messages": 1,
    "config": 1,
    "simulator": 1,
    "routing": 2,
    "money": 2,
    "net": 2,
    "observe": 3,
    "serve": 4,
    "app": 5,
}
PURE = ("messages", "routing/translate", "routing/policy", "money/cache")
INPUT_OUTPUT = {"asyncio", "socket", "ssl", "os", "pathlib", "aiohttp", "httptools", "redis", "logging"}


def imports(folder):
    for path in (PACKAGE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_every_module_is_in_an_area():
    found = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert found == {*FLOORS, "__init__.py", "__main__.py"}


@pytest.mark.parametrize("area", FLOORS)
def test_an_area_imports_only_from_lower_floors(area):
    used = {name[1] for name in imports(area) if name[0] == "proxy"} - {area, "__version__"}
    assert {other for other in used if FLOORS[other] >= FLOORS[area]} == set()


@pytest.mark.parametrize("folder", PURE)
def test_protocol_logic_does_no_input_or_output(folder):
    used = {name[0] for name in imports(folder)}
    assert used and not used & INPUT_OUTPUT


def test_only_the_program_uses_the_simulator():
    users = {area for area in FLOORS if ["proxy", "simulator"] in [name[:2] for name in imports(area)]}
    assert users == {"app", "simulator"}
