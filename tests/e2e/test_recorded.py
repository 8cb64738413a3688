"""Exchanges recorded from the live API, if `RECORDED_EXCHANGES` names a gzipped JSON Lines file of them.

Each line has `name`, `request`, `status`, `stream` and `response`.
"""

import gzip
import json
import os

import pytest

from tests.support.mending import refusal
from tests.support.upstream import sse, whole


@pytest.fixture(scope="module")
def exchanges():
    if not (path := os.environ.get("RECORDED_EXCHANGES")):
        pytest.skip("needs RECORDED_EXCHANGES: the repository holds no live traffic")
    with gzip.open(path) as lines:
        return list(map(json.loads, lines))


def test_the_simulator_accepts_what_the_api_accepted(exchanges):
    verdicts = {e["name"]: refusal(json.loads(e["request"])) for e in exchanges if e["status"] == 200}
    assert verdicts and {name: words for name, words in verdicts.items() if words} == {}


async def test_they_pass_byte_for_byte(exchanges, proxy, upstream):
    for exchange in exchanges:
        request, response = exchange["request"].encode(), exchange["response"].encode()
        upstream.will(sse([response]) if exchange["stream"] else whole(response, exchange["status"]))
        got = await proxy.post(request)
        assert (upstream.seen[0].body, got.body) == (request, response), exchange["name"]
