"""What 0.1.0 offered. The files beside this one were written by that release, and must never be edited."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from proxy.config import schema
from proxy.messages.reasons import WHY
from tests.support.blocks import ask
from tests.support.events import message
from tests.support.proxies import SEAMLINE, clean_environment
from tests.support.upstream import whole

HERE = Path(__file__).parent
SURFACE = json.loads((HERE / "surface.json").read_text())
REQUESTS = [json.loads(line) for line in (HERE / "requests.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_commands_and_flags(command):
    text = subprocess.check_output([*SEAMLINE, command, "--help"], env=clean_environment(COLUMNS="200"), text=True)
    assert set(SURFACE["flags"][command]) <= set(re.findall(r"-[\w-]+", text))


def test_config_keys_and_reason_codes():
    for section, keys in SURFACE["config"].items():
        assert set(keys) <= set(getattr(schema, section).__struct_fields__)
    assert set(SURFACE["reasons"]) <= WHY.keys()


async def test_metrics(proxy):
    families = text_string_to_metric_families((await proxy.get("/metrics")).body.decode())
    samples = [sample for family in families for sample in family.samples]
    for name, labels in SURFACE["metrics"].items():
        own = [sample for sample in samples if sample.name in (name, f"{name}_count")]
        assert own and all(sorted(sample.labels) == labels for sample in own), name
        assert set(SURFACE["label values"].get(name, ())) <= {v for sample in own for v in sample.labels.values()}


async def test_log_fields(proxy, upstream):
    upstream.will(whole(message("a"), request_id="req_1"))
    await proxy.post(ask())
    (entry,) = await proxy.logged()
    assert set(SURFACE["log"]["request"]) <= entry.keys()
    for part in "attempts", "usage":
        assert set(SURFACE["log"][part]) <= entry[part][0].keys()


@pytest.mark.parametrize("number", range(len(REQUESTS)))
async def test_the_bytes_sent_for_released_ids_signatures_and_texts(serve, upstream, number):
    proxy = await serve(upstream, config=(HERE / "seamline.toml").read_text())
    await proxy.post(REQUESTS[number]["received"].encode())
    # The limit's name has changed, and is no part of a cached prefix.
    released = REQUESTS[number]["sent"].replace('"max_completion_tokens"', '"max_tokens"')
    assert upstream.seen[0].body.decode() == released
