"""Ten times the damage takes about ten times the work. Work is lines run, which a busy machine does not change."""

import sys

import pytest

from tests.support.blocks import (
    ADVISOR_TOOL,
    SEARCH_TOOL,
    advises,
    ask,
    asks,
    browsed,
    citing,
    function,
    human,
    marked,
    model,
    picture,
    say,
    searched,
    thought,
    tool_result,
    tool_use,
)
from tests.support.mending import plan

GO, NEXT = human("Go"), human("Next")
EFFORT = {"role": "system", "content": [], "output_config": {"effort": "low"}}
BLANK = marked(say(""))


def each(count, build):
    return [item for number in range(count) for item in build(f"srvtoolu_{number}")]


def history(*messages):
    return ask(GO, *messages, NEXT, tools=[ADVISOR_TOOL, SEARCH_TOOL])


DAMAGE = {
    "markers in a result": lambda n: history(model(tool_use()), human(tool_result("t1", [marked(say("a"))] * n))),
    "nested splits": lambda n: history(
        *each(n, lambda id_: [model(asks(id_))]), *[NEXT] * n, *each(n, lambda id_: [model(advises(id_))])[::-1]
    ),
    "empty messages among settings": lambda n: history(*[EFFORT, model("")] * n),
    "markers that pass thinking": lambda n: history(model(*[thought()] * n, *[BLANK] * n, "a")),
    "markers that pass messages": lambda n: history(*[model(thought())] * n, *[model(BLANK)] * n, model("a")),
    "missing results": lambda n: history(model(*each(n, lambda id_: [tool_use(id_)]))),
    "orphan searches": lambda n: history(model(*each(n, lambda id_: searched("Bash", call_id=id_)[1:]))),
    "lost sources": lambda n: history(model(*each(n, lambda id_: [browsed(id_, id_)[1], citing("a", id_, 1)]))),
    "images in errors": lambda n: history(
        model(*each(n, lambda id_: [tool_use(id_)])),
        human(*each(n, lambda id_: [tool_result(id_, [picture(b"\xff\xd8\xff")], is_error=True)])),
    ),
    "repeated tools": lambda n: ask(tools=[marked(function("Bash"))] * n),
}


def lines_run(request):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        made, _ = plan(request)
    finally:
        sys.settrace(before)
    assert made.repairs
    return count


@pytest.mark.parametrize("name", DAMAGE)
def test_work_grows_in_step(name):
    assert lines_run(DAMAGE[name](200)) < 11 * lines_run(DAMAGE[name](20))
