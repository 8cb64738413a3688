"""House rules that are easy to break by accident."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A layer may import only from those before it.
LAYERS = """errors marks wire outline config repairs stream translate providers routing policy misses state upstream
ledger observe admit runtime http relay turn admin routes process cli"""
PURE = ("errors", "marks", "wire", "outline", "repairs", "stream", "translate", "routing", "policy", "misses")
INPUT_OUTPUT = {"asyncio", "socket", "ssl", "os", "pathlib", "aiohttp", "httptools", "redis", "logging"}


def imports(layer):
    for path in [*ROOT.glob(f"proxy/{layer}.py"), *ROOT.glob(f"proxy/{layer}/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


def own_imports(layer):
    return {name[1] for name in imports(layer) if name[0] == "proxy"} - {layer, "__version__"}


@pytest.mark.parametrize("layer", LAYERS.split())
def test_imports_run_one_way(layer):
    allowed = LAYERS.split()[: LAYERS.split().index(layer)] + (["simulator"] if layer in ("admin", "cli") else [])
    assert list(imports(layer)) and own_imports(layer) <= set(allowed)


@pytest.mark.parametrize("layer", PURE)
def test_protocol_logic_does_no_input_or_output(layer):
    assert not {name[0] for name in imports(layer)} & INPUT_OUTPUT


def test_the_simulator_shares_no_code_with_what_it_judges():
    assert list(imports("simulator")) and not own_imports("simulator")
