import hashlib
import json

import msgspec
import pytest
from msgspec.structs import replace

from proxy.messages.wire.headers import Caller
from proxy.money.cache import pieces
from proxy.money.cache.causes import CAUSES, advice
from proxy.money.cache.diagnose import UNEXPLAINED
from proxy.money.cache.fingerprint import FORMAT, fingerprint
from proxy.routing.policy.plan import sending
from tests.support.blocks import (
    OPUS,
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
from tests.support.turns import SYSTEM, TOOLS, planned, step, turn_of, why, with_message

BASH, READ, FETCH = TOOLS
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
ROUTES = table_for(f"""
default_provider = "first"
providers.first = {{base_url = "http://127.0.0.1:1", first_party = true}}
providers.gateway = {{base_url = "http://127.0.0.1:2", cache_ttl_seconds = 60}}
providers.chat = {{base_url = "http://127.0.0.1:3/v1", format = "openai-chat"}}
combos.pair.targets = ["first/{SONNET}", "gateway/{SONNET}", "first/{OPUS}"]
""")
UNREPAIRED = table_for('server.repair = "off"')


def talk(*messages, **changes):
    return step(0, **changes) | {"messages": list(messages)}


def attributed(version, *blocks):
    return [say(f"x-anthropic-billing-header: cc_version={version};"), *(blocks or SYSTEM)]


def looped(*last):
    return talk(human("Go"), model(tool_use()), *last)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (step(2), step(3)),
        (step(2), step(2)),
        (step(2), step(3, max_tokens=9, temperature=0, metadata={"user_id": "u"}, stream=True)),
        (step(2), step(3, tools=[BASH, function("Late", defer_loading=True), READ, FETCH])),
        (step(2), step(3, tools=[BASH, READ, marked(FETCH)])),
        (step(2, system="Be brief."), step(3, system=[marked(say("Be brief."))])),
        (step(2, system=attributed(1)), step(3, system=attributed(2))),
        (step(2), step(3, system=attributed(2))),
        (step(2), step(3, tool_choice={"type": "auto"}, output_config={"effort": "high"})),
        (step(2, thinking={"type": "adaptive"}), step(3, thinking={"display": "updates", "type": "adaptive"})),
        (step(2), with_message(step(3), 1, {"role": "assistant", "content": "Done 0"})),
        (step(2), with_message(step(3), 2, {"content": [{"text": "Step 1", "type": "text"}], "role": "user"})),
        (step(2), with_message(step(3), 3, model(marked(say("Done 1"))))),
        (looped(human(marked(tool_result()))), looped(human(tool_result(), marked(say("And this"))))),
        (looped(human(tool_result()), human(marked(say("A")))), looped(human(tool_result(), "A", marked(say("B"))))),
        (looped(human(tool_result(content=[marked(say("out"))]))), looped(human(marked(tool_result(content="out"))))),
        (
            talk(human("Go"), notice(marked(say("Note")))),
            talk(human("Go"), {"role": "system", "content": "Note"}, model("Ok"), human(marked(say("More")))),
        ),
        (talk(human(marked(say("Go")), "Unmarked")), talk(human(marked(say("Go")), "Another"))),
        (talk(human("Go"), model(marked(say("Half")))), talk(human("Go"), model("Half", marked(say("Rest"))))),
        (talk(human("Go"), cache_control={"type": "ephemeral"}), talk(human(marked(say("Go"))))),
    ],
)
def test_what_the_cache_does_not_see_is_not_blamed(before, after):
    assert why(before, after) == UNEXPLAINED


@pytest.mark.parametrize("style", [{"indent": 2}, {}, {"ensure_ascii": False}])
def test_spacing_is_no_change_and_hides_none(style):
    def turn(number, word="café"):
        calling = model(thought(), word, tool_use(arguments={"b": [1, 2.5], "a": "é"}))
        request = with_message(with_message(step(number), 1, calling), 2, human(tool_result(content="née")))
        return request | {"system": "Café.", "tools": [function("Bash", description="é")]}

    assert why(turn(2), json.dumps(turn(3), **style).encode()) == UNEXPLAINED
    assert why(turn(2), json.dumps(turn(3, "tea"), **style).encode())[2] == "messages.1"


def test_escapes_are_no_change_when_the_marker_moves_on():
    def escaped(*messages):
        return json.dumps(talk(*messages), separators=(",", ":")).encode()

    before, after = escaped(human(marked(say("é")))), escaped(human("é"), model("A"), human(marked(say("B"))))
    assert why(before, after) == UNEXPLAINED


@pytest.mark.parametrize(
    ("changes", "cause", "where"),
    [
        ({"model": OPUS, "tools": [BASH]}, "model-changed", f"{SONNET} to {OPUS}"),
        ({"tools": [BASH, function("Read", description="New"), FETCH], "system": "X"}, "tools-changed", "tools.Read"),
        ({"tools": [BASH, function("New"), READ, FETCH]}, "tools-changed", "tools.New"),
        ({"tools": [*TOOLS, function("New")]}, "tools-changed", "tools.New"),
        ({"tools": [BASH, FETCH]}, "tools-changed", "tools.Read"),
        ({"tools": [BASH, READ]}, "tools-changed", "tools.Fetch"),
        ({"tools": [READ, FETCH, BASH]}, "tools-changed", "tools.Bash"),
        ({"tools": [FETCH, BASH, READ]}, "tools-changed", "tools.Fetch"),
        ({"tools": [BASH, READ | {"defer_loading": True}, FETCH]}, "tools-changed", "tools.Read"),
        ({"system": [SYSTEM[0], say("It is Tuesday.")], "speed": "fast"}, "system-changed", "system.1"),
        ({"system": attributed(1, SYSTEM[0], say("It is Tuesday."))}, "system-changed", "system.2"),
        ({"system": [*SYSTEM, say("More")]}, "system-changed", "system.2"),
        ({"system": SYSTEM[:1]}, "system-changed", "system.1"),
        ({"speed": "fast"}, "settings-changed", "speed"),
        ({"tool_choice": {"type": "any"}}, "settings-changed", "tool_choice"),
        ({"thinking": {"type": "adaptive"}}, "settings-changed", "thinking.type"),
        ({"output_config": {"effort": "low"}}, "settings-changed", "output_config.effort"),
        ({"context_management": {"edits": []}}, "settings-changed", "context_management"),
    ],
)
def test_a_change_before_the_messages_is_named(changes, cause, where):
    assert why(step(2), step(3, **changes)) == (cause, "client", where)


def test_betas_count_as_a_set():
    def with_betas(*betas):
        return turn_of(step(2), betas=betas)

    assert why(with_betas("a", "b"), with_betas("b", "a")) == UNEXPLAINED
    assert why(with_betas("a"), with_betas("a", "b")) == ("settings-changed", "client", "anthropic-beta: b")


def test_the_beta_for_an_hours_cache_is_no_part_of_the_key():
    with_it = turn_of(step(2), betas=("extended-cache-ttl-2025-04-11",))
    assert why(with_it, step(3)) == why(step(1), with_it) == UNEXPLAINED


@pytest.mark.parametrize(
    ("name", "effort", "thinking"),
    [
        ("claude-opus-4-8", "high", "disabled"),
        ("claude-3-5-haiku-20241022", "high", "disabled"),
        ("claude-opus-5", "high", "adaptive"),
        ("claude-opus-5-20260601", "high", "adaptive"),
        ("claude-sonnet-5-5", "high", "adaptive"),
        ("us.anthropic.claude-opus-5-5-v1", "medium", "adaptive"),
        ("claude-haiku-5.5", "medium", "adaptive"),
    ],
)
def test_stating_the_models_own_default_is_no_change(name, effort, thinking):
    def is_change(**settings):
        return why(step(2, model=name), step(3, model=name, **settings), UNREPAIRED) != UNEXPLAINED

    assert [one for one in ("medium", "high") if not is_change(output_config={"effort": one})] == [effort]
    assert [one for one in ("adaptive", "disabled") if not is_change(thinking={"type": one})] == [thinking]


def test_a_turn_that_an_earlier_release_stored_is_not_blamed_for_what_it_left_out():
    turn = turn_of(step(2, model="claude-opus-5-5", output_config={"effort": "high"}))
    head = replace(turn.client.head, settings={}, is_complete=False)
    assert why(replace(turn, client=replace(turn.client, head=head)), turn) == UNEXPLAINED


@pytest.mark.parametrize("is_result", [False, True])
def test_citations_are_a_setting(is_result):
    def shown(enabled):
        document = {"type": "document", "source": {"type": "text", "data": "A"}, "citations": {"enabled": enabled}}
        last = [tool_result(content=[document])] if is_result else [tool_result(), document]
        return talk(human("Step 0"), model(tool_use()), human(*last, marked(say("Read it"))))

    assert why(step(0), shown(False)) == why(shown(True), shown(True)) == UNEXPLAINED
    assert why(step(0), shown(True)) == why(shown(True), shown(False)) == ("settings-changed", "client", "citations")


def test_a_first_image_in_a_result_is_no_change():
    assert why(talk(human(marked(say("Go")))), looped(human(marked(tool_result(content=[IMAGE]))))) == UNEXPLAINED


@pytest.mark.parametrize(
    ("name", "minutes"), [("gpt-5.6-sol", 30), ("gpt-6-luna", 30), ("gpt-5.2", 1440), ("o3", 1440)]
)
def test_an_edit_comes_before_a_guessed_expiry(name, minutes):
    def cause(idle, **changes):
        return why(step(2, model=f"chat/{name}"), step(3, model=f"chat/{name}", **changes), ROUTES, 60 * idle)[0]

    assert (cause(minutes - 1), cause(minutes + 1)) == ("unexplained", "expired")
    assert cause(7, system="Other") == cause(minutes + 1, system="Other") == "system-changed"


def test_a_configured_lifetime_is_no_guess():
    table = table_for(
        'providers.chat = {base_url = "http://127.0.0.1:3", format = "openai-chat", cache_ttl_seconds = 300}'
    )
    assert why(step(2, model="chat/gpt"), step(3, model="chat/gpt", system="Other"), table, 301)[0] == "expired"


def test_the_first_image_changes_every_message():
    shown = with_message(step(3), 6, human(IMAGE, marked(say("Step 3"))))
    assert why(step(2), shown) == ("settings-changed", "client", "images")
    assert why(with_message(step(2), 2, human(IMAGE, "Step 1")), step(3))[::2] == ("history-changed", "messages.2")


@pytest.mark.parametrize(
    ("before", "after", "index"),
    [
        (step(2), with_message(step(3), 3, model("Trimmed")), 3),
        (step(2), with_message(step(3), 4, human("Another")), 4),
        (step(2), with_message(step(3), 2, human("Step 1", "Added")), 2),
        (with_message(step(2), 2, human("Step 1", "Dropped")), step(3), 2),
        (step(3), step(4) | {"messages": step(4)["messages"][:2] + step(4)["messages"][4:]}, 2),
        (step(3), step(1), 3),
        (
            talk(human("Go"), model(tool_use(arguments={"a": 1, "b": 2})), human(marked(tool_result()))),
            talk(human("Go"), model(tool_use(arguments={"b": 2, "a": 1})), human(marked(tool_result()))),
            1,
        ),
        (
            looped(human(tool_result()), human("A"), model("B"), human(marked(say("C")))),
            looped(human(tool_result(), "A"), model("Edited"), human(marked(say("C")))),
            3,
        ),
    ],
)
def test_an_edited_message_is_named(before, after, index):
    assert why(before, after) == ("history-changed", "client", f"messages.{index}")


def test_a_marker_must_be_within_the_look_back():
    assert why(step(2), step(11)) == UNEXPLAINED
    assert why(step(2), step(12))[:2] == ("marker-missing", "client")
    assert why(step(2), with_message(step(12), 4, human(marked(say("Step 2"))))) == UNEXPLAINED
    unmarked = with_message(step(3), 6, human("Step 3"))
    assert why(step(2), unmarked) == ("marker-missing", "client", "no marker after what was cached")
    assert why(step(2), unmarked | {"system": [SYSTEM[0], say("It is Monday.")]})[2] == "no marker"
    assert why(step(2), unmarked | {"cache_control": {"type": "ephemeral"}}) == UNEXPLAINED


def test_parallel_calls_take_one_position():
    calls, results = [tool_use(f"t{n}") for n in range(30)], [tool_result(f"t{n}") for n in range(30)]
    assert why(step(0), talk(human("Step 0"), model(*calls), human(*results[:-1], marked(results[-1])))) == UNEXPLAINED


@pytest.mark.parametrize(("ttl", "lifetime", "words"), [(None, 60, "1m"), ("5m", 300, "5m"), ("1h", 3600, "1h")])
def test_an_entry_lives_as_long_as_its_marker_or_its_provider_says(ttl, lifetime, words):
    before = talk(human(marked(say("Step 0"), ttl)), system="Hi", model=f"gateway/{SONNET}")
    after = step(1, system="Hi", model=f"gateway/{SONNET}", tools=[BASH])
    assert why(before, after, ROUTES, lifetime - 1)[0] == "tools-changed"
    cause, by, where = why(before, after, ROUTES, lifetime + 1)
    assert (cause, by) == ("expired", "idle") and where.endswith(f"TTL {words}")


def test_the_proxy_owns_up_to_its_choice_of_target():
    first, gateway, opus = (turn_of(step(2, model="pair"), ROUTES, target=n) for n in range(3))
    assert why(first, gateway) == ("target-changed", "seamline", "first to gateway")
    named = turn_of(step(3, model=f"gateway/{SONNET}"), ROUTES)
    assert why(first, named)[2] == "first to gateway (the client named another model)"
    assert why(first, opus) == ("model-changed", "seamline", f"{SONNET} to {OPUS}")
    assert why(first, turn_of(step(3), ROUTES)) == UNEXPLAINED


def test_the_proxy_owns_up_to_its_edit_of_the_tools():
    tools = [BASH, *(function(f"Tool{n}") for n in range(12))]
    injected, plain = turn_of(step(2, tools=tools)), turn_of(step(3, tools=tools), may_inject=False)
    assert why(injected, plain) == ("tools-changed", "seamline", "tools.Tool0 (tool-search-injected)")
    edited = [*tools[:-1], function("Tool11", description="Deferred, so no part of the prompt")]
    assert why(injected, step(3, tools=edited)) == UNEXPLAINED


def test_the_proxy_owns_up_to_a_repair_and_counts_as_the_client_does():
    def unsigned(number):
        return with_message(step(number), 3, model(thought(signature=""), "Done 1"))

    def damaged(number):
        first, *rest = unsigned(number)["messages"]
        return talk(first, model(), *rest)

    assert why(damaged(2), damaged(3)) == UNEXPLAINED
    assert why(damaged(2), with_message(damaged(3), 3, human("Edited"))) == ("history-changed", "client", "messages.3")
    unrepaired = turn_of(unsigned(2), UNREPAIRED)
    assert why(unrepaired, unsigned(3)) == ("history-changed", "seamline", "messages.3 (foreign-thinking)")
    assert why(unrepaired, with_message(unsigned(3), 4, human("Edited")))[1] == "seamline"


def test_the_attribution_line_is_a_gateways_last_suspect():
    before, after = (step(n, system=attributed(n), model=f"gateway/{SONNET}") for n in (2, 3))
    assert why(before, after, ROUTES) == ("system-changed", "client", "system.0")
    assert why(before, with_message(after, 1, model("Edited")), ROUTES)[0] == "history-changed"


def test_an_openai_style_provider_needs_no_marker():
    before, after = (step(n, system=attributed(n), model="chat/gpt") for n in (2, 30))
    assert why(turn_of(before, ROUTES, betas=("a",)), after, ROUTES) == UNEXPLAINED
    assert why(before, with_message(after, 1, model("Edited")), ROUTES) == ("history-changed", "client", "messages.1")


def test_threads():
    def thread(request, **headers):
        return turn_of(request, headers={"session-id": "s"} | headers).thread

    assert thread(step(0)) == thread(step(5, system="Other"))
    assert thread(step(0)) == thread(talk(human("<system-reminder>It is Monday.</system-reminder>", "Step 0")))
    others = thread(step(0), **{"agent-id": "a"}), thread(step(0), **{"session-id": "t"}), thread(talk(human("New")))
    assert len({thread(step(0)), *others}) == 4


@pytest.mark.parametrize("header", [b"x-api-key", b"authorization"])
def test_a_credential_names_the_thread_only_if_nothing_else_does(header):
    def threads(key, *headers):
        callers = [Caller([(header, b"Bearer " + secret), *headers]) for secret in (b"walrus", b"walrus", b"seal")]
        turns = [fingerprint(sending(*planned(step(1))), key, caller) for caller in callers]
        assert b"walrus" not in msgspec.msgpack.encode(turns)
        return len({turn.thread for turn in turns})

    assert (threads(""), threads("ana"), threads("", (b"x-claude-code-session-id", b"s"))) == (2, 1, 1)


def test_what_cannot_miss_is_not_kept():
    assert turn_of({"model": SONNET, "messages": [human("Hi")]}) is None
    assert turn_of(step(2), headers={"request-class": "compaction"}) is None
    assert turn_of(step(2, thread={"type": "continue", "id": "t"})) is None
    assert turn_of(talk(human("Go"), model(marked(say("Done"))), human("Answer in <summary> tags"))) is None
    assert turn_of(talk(human("Go"), model("Done"), human(marked(say("What is <summary> for?"))))) is not None


def test_no_text_is_kept():
    secret = "swordfish"
    request = talk(
        human(secret),
        model(thought("", secret), tool_use(arguments={secret: secret})),
        human(marked(tool_result(content=secret))),
        system=secret,
        tools=[function("Bash", description=secret)],
        output_config={"format": {"type": "json_schema", "schema": {"title": secret}}},
        metadata={"user_id": secret},
    )
    turn = turn_of(request)
    assert turn.edited and secret.encode() not in msgspec.msgpack.encode(turn)


def test_a_later_turn_hashes_only_what_is_new(monkeypatch):
    first = planned(step(40))
    fingerprint(sending(*first), "", Caller(()))
    hashed, digest = [], pieces.digest
    monkeypatch.setattr(pieces, "digest", lambda data: hashed.append(bytes(data)) or digest(data))
    turn = turn_of(step(41), previous=first[0].outline)
    assert len(hashed) == 3 and turn == turn_of(step(41))


@pytest.mark.parametrize(
    "body",
    [
        dump(step(1, system=None, tools=None, thinking={}, output_config=None, cache_control=None)),
        dump(step(1, system=[], tools=[{}], tool_choice=None)),
        dump(step(1, system=[{"type": "odd"}])),
        dump(step(1, system=5)),
        dump(talk(human(), {"role": "odd", "content": "x"}, human(marked({"type": "tool_result", "content": []})))),
        dump(talk(human("Go"), model(*["A"] * 300), human({"type": "text", "text": 5, "cache_control": None}))),
        json.dumps(step(1, speed=1)).replace('"speed": 1', '"speed": 1e999').encode(),
        dump(step(1)).replace(b"Step 1", rb"\ud83d"),
    ],
)
def test_odd_requests_have_a_fingerprint(body):
    assert why(body, body, UNREPAIRED)[0] in ("unexplained", "marker-missing")


def test_the_remedy_depends_on_whose_edit_it_was():
    assert advice("tools-changed", "client") == CAUSES["tools-changed"]
    assert "Seamline" in advice("tools-changed", "seamline").remedy


def test_the_stored_form_changes_only_with_its_version():
    fields = msgspec.msgpack.decode(
        msgspec.msgpack.encode(turn_of(step(2, thinking={"type": "adaptive"}), betas=("a",)))
    )
    del fields[9:], fields[7][1][4:]  # fields may be added at the end of the fingerprint, and of its head
    stored = msgspec.msgpack.encode(fields)
    assert (FORMAT, hashlib.sha256(stored).hexdigest()[:16]) == (1, "a12f5241bba3f863")
