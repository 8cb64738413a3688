import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from proxy.messages.errors import ApiError
from proxy.messages.outline.cache import OutlineCache
from proxy.messages.outline.read import MisfitError, read_request
from tests.support.blocks import ask, dump, human, marked, model, say
from tests.support.transcripts import damaged_turns


def outcome(body, previous=None):
    try:
        outline, surrogates = read_request(body, previous)
        return replace(outline, block_count_bound=0), surrogates
    except (ApiError, MisfitError) as error:
        return type(error)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (b'{"model":', "truncated"),
        (b"[1,", "truncated"),
        (b'{"model":1,"messages":', "truncated"),
        (b'{"model":"m","messages":[],"x":"\xff"}', "UTF-8"),
        (b'{"model":"m","messages":[]}{}', "trailing"),
        (b'{"x":' + b"[" * 2_000_000 + b"]" * 2_000_000 + b"}", "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_json_is_refused_with_its_cause(body, cause):
    with pytest.raises(ApiError, match=cause):
        read_request(body)


@pytest.mark.parametrize(
    "body",
    [
        b"[]",
        b'{"messages":[]}',
        b'{"model":"m","messages":[{"role":"user","content":[1]}]}',
        b'{"model":"m","messages":[{"role":"user","content":[{"type":"tool_result","content":[{}]}]}]}',
        b'{"model":"m","messages":[],"tools":{}}',
        b'{"model":"a","messages":[],"mod\\u0065l":"b"}',
        b'{"model":"m","messages":[{"role":"user","content":"a"},1],"messages":[{"role":"user","content":"a"}]}',
    ],
)
def test_other_shapes_and_repeated_keys_are_misfits(body):
    with pytest.raises(MisfitError):
        read_request(body)


def test_the_next_turn_reuses_what_has_been_read():
    history = [human("a"), model("b"), human("c"), model("d")]
    first, _ = read_request(dump(ask(*history, human(marked(say("e"))))))
    second, _ = read_request(dump(ask(*history, human("e"), model("f"), human(marked(say("g"))))), first)
    assert second.envelope is first.envelope
    assert [new is old for new, old in zip(second.messages, first.messages, strict=False)] == [True] * 4 + [False]


@pytest.mark.parametrize(
    "messages", [b"[]", b"[ ]", b"[,]", b"[[]", b'[{"role":"user","content":"b"} ]', b'[],"x":[1]']
)
def test_other_messages_in_the_same_envelope(messages):
    start, end = b'{"model":"m","messages":', b',"stream":true}'
    for before in b"[]", b'[{"role":"user","content":"a"}]':
        previous, _ = read_request(start + before + end)
        for body in start + messages + end, start.replace(b'"m"', b'"n"') + messages + end:
            assert outcome(body, previous) == outcome(body)
    assert read_request(start + b'[{"role":"user","content":"c"}]' + end, previous)[0].envelope is previous.envelope


@given(st.integers(0, 2**32).map(random.Random), st.sampled_from([None, 1]))
def test_extending_an_outline_equals_reading_afresh(rng, indent):
    bodies = [json.dumps(request, indent=indent).encode() for request in damaged_turns(rng)]
    previous, _ = read_request(rng.choice(bodies))
    for body in bodies:
        at = rng.randrange(len(body))
        spoiled = (
            body[:at] + rng.choice([b"", b",", b"]", b'"', b"\xff", b" ", b'],"x":[']) + body[at + rng.randrange(2) :]
        )
        assert outcome(body, previous) == outcome(body)
        assert outcome(spoiled, previous) == outcome(spoiled)


@pytest.mark.parametrize("between", [b",", b", ", b'],"model":"other","x":[', b" x", b"\x0b"])
def test_what_lies_between_the_shared_ends_is_checked(between):
    body = dump(ask())
    previous, _ = read_request(body)
    end = previous.messages[-1].end
    assert outcome(body[:end] + between + body[end:], previous) in (ApiError, MisfitError)


def take_turns(cache, agents, start, **options):
    """How many of the agents find their outline, when they ask one after another over a minute."""
    outline, hits = read_request(dump(ask(human("x" * 20_000))))[0], 0
    for agent in range(agents):
        hits += cache.get(agent) is not None
        cache.put(agent, outline, start + 60 * agent / agents, **options)
        cache.expire(start + 60 * agent / agents)
    return hits


def test_a_full_cache_still_serves_as_many_agents_as_fit_and_lets_idle_ones_go():
    cache = OutlineCache(2_100_000)
    assert [take_turns(cache, 150, 60 * turn, is_kept=True) for turn in range(4)] == [0, 101, 101, 101]
    assert cache.size <= cache.capacity
    cache.touch(7, now=300)
    cache.expire(now=400)
    assert cache.get(7) and cache.size < 25_000


def test_one_off_bodies_get_little_room_and_those_that_come_back_get_all():
    cache = OutlineCache(2_100_000)
    assert take_turns(cache, 100, 0, is_kept=False) == 0 and cache.size < 200_000
    assert [take_turns(cache, 100, 60 * turn, is_kept=False) for turn in (1, 2)] == [6, 100]
