"""Coverage-guided fuzzing, outside CI. Needs `pip install atheris`.

    python -m tests.fuzz TARGET -max_total_time=120

A finding is saved as `crash-*`, and belongs in the tests once it is fixed.
"""

import contextlib
import json
import random
import re
import sys
import tempfile
from itertools import pairwise, product
from pathlib import Path

import atheris
from msgspec.structs import replace

with atheris.instrument_imports(include=["proxy"], exclude=["proxy.simulator"]):
    from proxy.messages.errors import ApiError
    from proxy.messages.outline.read import MisfitError, read_request
    from proxy.messages.repairs.healing import HEALS, Refusal, diagnose
    from proxy.messages.repairs.session_file import mend_session
    from proxy.messages.stream.joiner import Joiner
    from proxy.messages.stream.message import assemble
    from proxy.messages.stream.pairing import Watch
    from proxy.messages.wire import pictures
    from proxy.messages.wire.splice import decode_items, edit_array, edit_object, fields, items, value_end
    from proxy.routing.providers.bedrock import Frames
    from proxy.routing.translate.formats import FORMATS
    from tests.app.cli.test_mend import MINTED, saved, session
    from tests.support.blocks import advises, asks, png, say, searched, thought, tool_use
    from tests.support.events import chat_stream, openai_stream, stream
    from tests.support.frames import exception_frame, frame, framed, strings
    from tests.support.mending import plan, table_for
    from tests.support.transcripts import damaged_turns, odd_json, refused_turns

GATEWAY = table_for('[providers.gateway]\nbase_url = "http://127.0.0.1:1"\ntool_search = "expand"')
REQUESTS = [odd_json(damaged_turns(rng)[-1], rng) for rng in map(random.Random, range(60))]
REFUSED = [odd_json(refused_turns(rng)[0], rng) for rng in map(random.Random, range(30))]
REFUSALS = (
    "Invalid `signature` in `thinking` block; `tool_use` ids must be unique; text content blocks must be non-empty",
    "The final block in an assistant message cannot be `thinking`; Could not process image",
    "Tool reference 'tool_search_tool_bm25' not found; Could not find search result for citation index",
    "cache_control may not be specified within `tool_result.content`; Invalid document index in document citation",
    "image dimensions exceed max allowed size: 2000 pixels",
    "image exceeds 5 MB maximum: 99 bytes > 50 bytes",
)
OUTLINES = [read_request(body)[0] for body in REQUESTS]
STREAMS = [
    b"".join(stream(*blocks)).replace(b"\n", newline)
    for blocks in ([thought(), "a b", asks(), advises(), tool_use()], [advises(), "a"], [asks(), "a"])
    for newline in (b"\n", b"\r\n")
]
VALUES = [b"null", b"true", b"-1", b"1e999", b'""', b'" "', rb'"\ud83d"', b"[]", b"[1]", b"[{}]", b"{}"]
CALL = {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{}"}}
THOUGHT = {"reasoning": "a", "reasoning_details": [{"type": "t", "text": "a"}]}
ITEMS = [{"type": "reasoning", "summary": [{"text": "a"}], "encrypted_content": "a"}, {"type": "function_call"}]
ANSWERS = [
    b"".join(chat_stream(THOUGHT, {"content": "b"}, {"tool_calls": [CALL]})),
    b"".join(openai_stream(*({"type": "response.output_item.done", "item": item} for item in ITEMS))),
    b"".join(openai_stream({"type": "response.completed", "response": {"usage": {"input_tokens": 1}}})),
]
FRAMES = [
    b"".join(framed(stream("a b"))) + exception_frame("throttlingException", "x"),
    strings(event_type="chunk") + b'|{"bytes":"e30="}',
]


def splicer(data):
    """An edit to the bytes equals the same edit to the value."""
    try:
        value = json.loads(data.decode())
        (fields if isinstance(value, dict) else decode_items)(data)
    except (ValueError, RecursionError):
        return
    if isinstance(value, list):
        assert edit_array(data, items(data)) == data or not value
        assert json.loads(edit_array(data, items(data)[::-2])) == value[::-2]
    else:
        changes = dict(zip([*value][:2], [None, b"1"], strict=False)) | {"new": b"1"}
        expected = {key: item for key, item in value.items() if key not in changes}
        assert json.loads(edit_object(data, **changes)) == expected | {k: 1 for k, v in changes.items() if v}


def request(data):
    """An earlier outline changes nothing, no stage faults, the result is JSON, and a second mend is none."""
    fresh = outline(data)
    assert all(outline(data, previous) == fresh for previous in OUTLINES)
    if fresh is None:
        return
    json.loads(plan(data, GATEWAY)[1])
    once = plan(data)[1]
    json.loads(once)
    assert plan(once)[1] is once


def heals(data):
    """Whatever a refusal teaches can be applied, and the result is JSON that needs no further mend."""
    if outline(data) is None:
        return
    draft = plan(data)[0].draft
    for words in REFUSALS:
        once = plan(data, lessons=diagnose(Refusal(400, words, "", draft, {}), HEALS, injected=False))[1]
        json.loads(once)
        assert plan(once)[1] is once


def image_files(data):
    """No file makes the readers of image headers raise."""
    assert (pictures.longest_side(data) or 0) >= 0 and pictures.is_whole(data) in (True, False)


def outline(data, previous=None):
    with contextlib.suppress(ApiError, MisfitError):
        read, surrogates = read_request(data, previous)
        return replace(read, block_count_bound=0), surrogates


def events(data):
    """What the client gets does not depend on how the stream was cut into reads."""

    def relay(reads):
        joiner = Joiner(1 << 20)
        joiner.begin_leg("provider", Watch(checks=True, has_advisor=True), may_pause=False)
        return b"".join(map(joiner.feed, reads))

    whole = relay([data])
    # A surplus blank line waits for the next event, and so shares its fate.
    assert re.split(rb"[\r\n]+", relay(cut(data)).strip()) == re.split(rb"[\r\n]+", whole.strip())
    assemble(whole)


def answers(data):
    """Whatever an OpenAI-style provider sends becomes whole events of JSON."""
    for chosen, stops in product(FORMATS.values(), ([], ["a", "bc"])):
        translator = chosen.translator("provider", "model", {}, 1 << 20, stops=stops)
        out = b"".join(map(translator.feed, cut(data))) + translator.end()
        for event in out.split(b"\n\n")[:-1]:
            json.loads(event.partition(b"\ndata: ")[2])


def frames(data):
    """Bedrock's frames become whole events, however they are cut. Resealing gets a mutation past the checksums."""
    for raw in data, frame(*data.partition(b"|")[::2]) * 2:
        whole = Frames("provider", 1 << 20).feed(raw)
        assert b"".join(map(Frames("provider", 1 << 20).feed, cut(raw))) == whole
        assert re.fullmatch(rb"(event: [\w.-]+\ndata: [^\r\n]*\n\n)*", whole)


def sessions(data):
    """A session file is refused or mended, and mending it again changes nothing."""
    with contextlib.suppress(ApiError):
        once = mend_session(data).content
        assert mend_session(once)[0] == once


def cut(data):
    rng = random.Random(data)
    points = sorted(rng.randint(0, len(data)) for _ in range(12))
    return [data[start:end] for start, end in pairwise([0, *points, len(data)])]


def mutate(data, most, seed):
    """Random bytes seldom stay JSON, so half of the time one value is swapped for another."""
    rng = random.Random(seed)
    starts = [found.end() for found in re.finditer(rb'"\s*:\s*\[?', data)]
    with contextlib.suppress(ValueError, IndexError):
        if rng.random() < 0.5:
            start, other = rng.choice(starts), rng.choice(starts)
            value = rng.choice([data[other : value_end(data, other)], rng.choice(VALUES)])
            return (data[:start] + value + data[value_end(data, start) :])[:most]
    return atheris.Mutate(data, most)


TARGETS = {
    "splicer": (splicer, [rb'{ "a" : [1, "]\\"], "\u0062": {"c": -1e2} }', b'[ {"a":1} , "x",null ]']),
    "request": (request, REQUESTS),
    "heals": (heals, REFUSED),
    "images": (image_files, [png(), b"GIF89a\1\0\1\0\0;", b"\xff\xd8\xff\xe0\0\2\xff\xc0", b"RIFF\0\0\0\0WEBPVP8X"]),
    "events": (events, STREAMS),
    "answers": (answers, ANSWERS),
    "frames": (frames, FRAMES),
    "sessions": (sessions, [saved(session([MINTED, say("a"), *searched("A")]))]),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"Name a target: {', '.join(TARGETS)}.")
    target, seeds = TARGETS[sys.argv.pop(1)]
    corpus = tempfile.mkdtemp(prefix="seamline-fuzz-")
    for number, seed in enumerate(seeds):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, corpus], target, custom_mutator=mutate)
    atheris.Fuzz()
