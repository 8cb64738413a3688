"""Generated conversations and edits, with the simulator's cache as the judge of where the prefix broke."""

import copy
import json
import random
from collections import Counter

from proxy.simulator.cache import PromptCache, prefixes
from proxy.simulator.transcript import Transcript, content_blocks
from tests.support.blocks import (
    SONNET,
    dump,
    function,
    human,
    marked,
    model,
    notice,
    say,
    thought,
    tool_result,
    tool_use,
)
from tests.support.mending import table_for
from tests.support.turns import why

UNEDITED = table_for('server = {repair = "off", tool_search = false}')
SETTINGS = {
    "speed": "fast",
    "tool_choice": {"type": "any"},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "low"},
}


def words(rng):
    return f'"é\n{rng.random()}'


def exchange(rng):
    ids = [f"t{rng.getrandbits(40)}" for _ in range(rng.choice((0, 1, 1, 4)))]
    reply = [thought(text=words(rng))] * rng.randrange(2) + [words(rng)]
    calls = [tool_use(call, arguments={"a": words(rng), "b": 1}) for call in ids]
    results = [tool_result(call, words(rng)) for call in ids]
    prompts = [words(rng) for _ in range(rng.randrange(not ids, 3))]
    return [model(*reply, *calls), human(*results, *prompts), *[notice(words(rng))] * (rng.random() < 0.2)]


def conversation(rng):
    return {
        "model": SONNET,
        "tools": [function(f"T{n}", description=words(rng) * 300) for n in range(rng.randint(2, 4))],
        "system": [say(words(rng)) for _ in range(rng.randint(1, 3))],
        "messages": [human(words(rng)), *(one for _ in range(rng.randrange(6)) for one in exchange(rng))],
    }


def edit(rng, request):
    part = rng.choice(("tools", "system", "messages", "messages", "blocks", "blocks", "settings"))
    if part == "settings":
        request.update([rng.choice(list(SETTINGS.items()))])
        return
    items = rng.choice(request["messages"])["content"] if part == "blocks" else request[part]
    fresh = {"tools": function(f"N{rng.getrandbits(20)}"), "messages": human(words(rng))}.get(part, say(words(rng)))
    at, action = rng.randrange(len(items)), rng.choice(("add", "remove", "replace", "move"))
    if action == "add":
        items.insert(at, fresh)
    elif action == "replace":
        items[at] = fresh | ({"name": items[at]["name"]} if part == "tools" else {})
    elif len(items) > 1:
        item = items.pop(at)
        if action == "move":
            items.insert(rng.randrange(len(items) + 1), item)


def as_sent(rng, request):
    """With the marker at the end, in any of the forms that mean the same."""
    request = copy.deepcopy(request)
    messages = []
    for message in request["messages"]:
        blocks = message["content"]
        for block in blocks:
            if block["type"] == "tool_result" and rng.random() < 0.3:
                block["content"] = [say(block["content"])]
        cut = rng.randrange(len(blocks)) if message["role"] == "user" and rng.random() < 0.3 else 0
        messages += [message | {"content": part} for part in (blocks[:cut], blocks[cut:]) if part]
    messages[-1]["content"][-1] = marked(messages[-1]["content"][-1])
    for message in messages:
        if [set(block) for block in message["content"]] == [{"type", "text"}] and rng.random() < 0.5:
            message["content"] = message["content"][0]["text"]
    if rng.random() < 0.3:
        request["tools"].insert(rng.randrange(2), function("Late", defer_loading=True))
    attribution = [say(f"x-anthropic-billing-header: {rng.random()}")] * rng.randrange(2)
    return request | {"messages": messages, "system": attribution + request["system"]}


def places(request):
    """The name of each block that the cache sees, in order."""
    first = request["system"][0]["text"].startswith("x-anthropic")
    return [
        *(f"tools.{tool['name']}" for tool in request["tools"] if not tool.get("defer_loading")),
        *(f"system.{n}" for n in range(first, len(request["system"]))),
        *(f"messages.{n}" for n, one in enumerate(request["messages"]) for _ in content_blocks(one["content"])),
    ]


def pair(seed):
    rng = random.Random(seed)
    before = conversation(rng)
    after = copy.deepcopy(before)
    if rng.random() < 0.7:
        edit(rng, after)
    after["messages"] += [one for _ in range(rng.choice((1, 1, 2, 5, 6))) for one in exchange(rng)]
    before, after = as_sent(rng, before), as_sent(rng, after)
    return before, after, [rng.choice((dump(one), json.dumps(one, indent=1).encode())) for one in (before, after)]


def test_the_block_named_is_where_the_simulators_cache_broke():
    seen = Counter()
    for seed in range(300):
        before, after, bodies = pair(seed)
        cause, _, where = why(*bodies, UNEDITED)
        seen[cause] += 1
        cache = PromptCache()
        left = cache.usage(Transcript(before), "")["cache_creation_input_tokens"]
        read = cache.usage(Transcript(after), "")["cache_read_input_tokens"]
        assert left and (read == left) == (cause == "unexplained"), (seed, cause, where)

        old, new = ([prefix.key for prefix in prefixes(Transcript(one), "")] for one in (before, after))
        broke = next((at for at, key in enumerate(old) if new[at : at + 1] != [key]), None)
        if cause in ("unexplained", "marker-missing"):
            assert broke is None, seed
        elif cause == "settings-changed":
            assert where.partition(".")[0] in after.keys() & SETTINGS and broke is not None, seed
        else:
            # A block that is gone has its name only in the earlier request, or that of the message it was in.
            names = {*places(before)[broke : broke + 1], *places(after)[broke : broke + 1]}
            if where.startswith("messages"):
                names = {*places(after)[broke : broke + 1]}
                was = places(before)
                if broke and (was[broke] == was[broke - 1] or len(after["messages"]) < len(before["messages"])):
                    names.add(places(after)[broke - 1])
            assert where in names, (seed, cause)
    assert len(seen) == 6 and min(seen.values()) >= 5, seen
