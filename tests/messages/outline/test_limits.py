import json
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.messages.errors import ApiError
from proxy.messages.outline.counts import MOST_BLOCKS, MOST_MESSAGES
from proxy.messages.outline.read import MisfitError, read_request
from proxy.messages.wire import nesting

MESSAGE = b'{"role":"user","content":"a"}'
BLOCK = b'{"type":"text","text":"a"}'


def body(*messages, more=b""):
    return b'{"model":"m","messages":[%b]%b}' % (b",".join([MESSAGE, *messages]), more)


def holding(content):
    return b'{"role":"user","content":[%b]}' % content


def repeated(item, count):
    return b",".join([item] * count)


FLOODS = {
    "one message": lambda n: body(holding(repeated(BLOCK, n))),
    "a result": lambda n: body(holding(b'{"type":"tool_result","content":[%b]}' % repeated(BLOCK, n - 1))),
    "citations": lambda n: body(holding(b'{"type":"text","text":"a","citations":[%b]}' % repeated(b"{}", n - 1))),
    "a search": lambda n: body(
        holding(b'{"type":"tool_search_tool_result","content":{"tool_references":[%b]}}' % repeated(BLOCK, n - 1))
    ),
    "tools": lambda n: body(more=b',"tools":[%b]' % repeated(b"{}", n)),
    "system": lambda n: body(more=b',"system":[%b]' % repeated(BLOCK, n)),
}


@pytest.mark.parametrize("place", FLOODS)
@pytest.mark.parametrize("previous", [None, body()], ids=["afresh", "extending"])
def test_one_block_too_many_is_refused(place, previous):
    with pytest.raises(ApiError, match="more than 250,000 blocks"):
        read_request(FLOODS[place](MOST_BLOCKS + 1), previous and read_request(previous)[0])


def test_the_limits_themselves_pass():
    assert len(read_request(FLOODS["one message"](MOST_BLOCKS))[0].messages[1].blocks) == MOST_BLOCKS
    full, _ = read_request(body(repeated(MESSAGE, MOST_MESSAGES - 1)))
    for previous in None, full:
        with pytest.raises(ApiError, match="more than 100,000 messages"):
            read_request(body(repeated(MESSAGE, MOST_MESSAGES)), previous)


def test_blocks_add_up_over_the_turns():
    turn, previous = holding(repeated(b'{"type":"x"}', 50_000)), None
    for count in range(1, 6):
        previous, _ = read_request(body(*[turn] * count), previous)
    with pytest.raises(ApiError, match="blocks"):
        read_request(body(*[turn] * 5, holding(BLOCK)), previous)


def test_commas_in_text_are_not_blocks():
    assert read_request(body(holding(b'{"type":"text","text":"%b"}' % (b"{}," * 400_000))))[0].block_count_bound == 1


@pytest.mark.parametrize(("item", "error"), [(MESSAGE, ApiError), (b"1", MisfitError)])
def test_a_flood_takes_little_memory(item, error):
    flood = body(repeated(item, 1_500_000))
    tracemalloc.start()
    try:
        with pytest.raises(error):
            read_request(flood)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


DEEP = {
    "a member": (1, lambda deep: body(more=b',"x":%b' % deep)),
    "a tool": (3, lambda deep: body(more=b',"tools":[{"x":%b}]' % deep)),
    "a message": (3, lambda deep: body(b'{"role":"user","content":"a","x":%b}' % deep)),
    "an input": (5, lambda deep: body(holding(b'{"type":"tool_use","input":%b}' % deep))),
    "content": (5, lambda deep: body(holding(b'{"type":"x","content":%b}' % deep))),
}


def nested(depth):
    return b'{"]":' * depth + b"1" + b',"b":"["}' * depth


@pytest.mark.parametrize("place", DEEP)
@pytest.mark.parametrize("previous", [None, body()], ids=["afresh", "extending"])
def test_nesting_has_the_same_limit_everywhere(place, previous):
    above, build = DEEP[place]
    previous = previous and read_request(previous)[0]
    assert read_request(build(nested(700)), previous)
    with pytest.raises(ApiError, match="nested too deeply"):
        read_request(build(nested(nesting.DEEPEST + 1 - above)), previous)


def test_the_smallest_message_that_is_too_deep():
    with pytest.raises(ApiError, match="nested too deeply"):
        read_request(body(b'{"role":"","content":"","":%b}' % (b"[" * 998 + b"]" * 998)))


def test_a_misfit_has_the_nesting_limit_too():
    with pytest.raises(ApiError, match="nested too deeply"):
        read_request(nested(nesting.DEEPEST + 1))


@given(st.integers(0, 2**32).map(random.Random))
def test_depth_is_measured_outside_strings_wherever_the_slices_fall(rng):
    value, depth = "", rng.randint(1, 12)
    for _ in range(depth):
        noise = "".join(rng.choices('\\"[]{}n\n', k=8))
        value = rng.choice([[noise, value], {noise: value}])
    text = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nesting, "_SLICE", rng.randint(1, 20))
        nesting.check_nesting(text, nesting.DEEPEST - depth)
        with pytest.raises(RecursionError):
            nesting.check_nesting(text, nesting.DEEPEST - depth + 1)
