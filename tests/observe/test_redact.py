import json
import re

import pytest

from proxy.observe.redact import upstream_error
from tests.support.blocks import dump
from tests.support.upstream import refuses


def kept(message, request=None):
    return upstream_error(dump({"type": "error", "error": {"type": "odd", "message": message}}), request)["message"]


@pytest.mark.parametrize(
    "message",
    [
        "messages.3: `tool_use` ids were found without `tool_result` blocks immediately after: toolu_01A.",
        "Tool reference 'mcp__notes__search' not found in available tools",
        "messages.0.role: Input should be 'user' or 'assistant'",
        "Unsupported parameter: 'max_tokens' isn't supported with this model. Use 'max_completion_tokens' instead.",
        "Invalid 'messages[2].content'. Unsupported value: 'messages[0].role' does not support 'system'.",
        "This model does not support effort level 'xhigh'.",
        "prompt is too long: 210000 tokens > 200000 maximum",
    ],
)
def test_the_upstreams_own_words_stay(message):
    assert kept(message, dump({"messages": [{"content": "Is the prompt too long?"}]})) == message


@pytest.mark.parametrize(
    "quote",
    [
        "'walrus'",
        '"the walrus said \\"hi\\", walrus"',
        "'it's the walrus'",
        "`the walrus`",
        "\u201cthe walrus\u201d",
        '"a walrus that never ends',
        '{"type": "text", "text": "walrus"}',
        "[type=string_type, input_value=walrus]",
        "'line\nwalrus'",
        "sk-ant-oat01-walrus",
    ],
)
def test_quotes_and_credentials_go(quote):
    message = kept(f"messages.0: cannot take {quote}")
    assert message.startswith("messages.0: cannot take ") and "walrus" not in message


def test_an_unmarked_quote_is_found_in_the_request():
    request = dump({"messages": [{"content": "Our merger with the walrus company closes soon"}]})
    assert kept("Bad text: merger with the walrus company closes. Try again", request) == "Bad text: … Try again"


def test_any_body_gives_a_short_printable_message():
    assert kept("\x1b[2J" + "long " * 1000) == ("\ufffd[2J" + "long " * 100)[:300]
    assert upstream_error(b"<h1>Bad\r\nGateway\xff</h1>", None) == {"type": "", "message": "<h1>Bad Gateway\ufffd</h1>"}


ECHOES = [
    "我们下周收购北方公司。",
    "パスワードはwalrus",
    "รหัสผ่านของฉัน",
    "секретная сделка завтра утром",
    "la contraseña del búnker está aquí",
    "our <b>merger</b> & its\nsecret\tdate",
    "\U0001f9ad\U0001f512\U0001f4b0\U0001f92b",
    "https://intranet.example/merger/walrus",
    "correcthorsebatterystaple",
    "swordfish",
    "fire Bob",
]
WRITERS = [
    dump,
    lambda request: json.dumps(request).encode(),
    lambda request: re.sub(rb"(?<=\\u)\w{4}", lambda digits: digits[0].upper(), json.dumps(request).encode()),
    lambda request: dump(request).replace(b"<", rb"\u003c").replace(b"&", rb"\u0026").replace(b"/", rb"\/"),
]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("prompt", ECHOES)
def test_an_echo_goes_however_it_was_written(prompt, write):
    request = write({"messages": [{"content": prompt}]})
    for echo in prompt, json.dumps(prompt)[1:-1].replace(r"\n", " ").replace(r"\t", " "):
        assert kept(f"Blocked content: {echo} Try again", request) == "Blocked content: … Try again"


def test_one_word_beyond_ascii_is_an_echo():
    assert kept("Blocked word: слияние.", dump({"content": "Наше слияние завтра"})) == "Blocked word: …"


def test_the_start_of_a_long_request_is_searched_too():
    request = dump({"messages": [{"content": "Our merger closes on Friday"}, {"content": "word " * 400_000}]})
    assert kept("Blocked: merger closes on Friday", request) == "Blocked: …"


async def test_a_row_keeps_no_echo_of_a_request_of_another_shape(proxy, upstream):
    upstream.will(refuses(400, "Not a list: our merger closes on Friday"))
    await proxy.post({"model": "m", "messages": "our merger closes on Friday"})
    assert (await proxy.logged())[0]["upstreamError"]["message"] == "Not a list: …"


@pytest.mark.parametrize("status", [429, 529])
async def test_a_busy_upstreams_echo_goes_each_time(proxy, upstream, status):
    for _ in range(2):
        upstream.will(refuses(status, "Slow down: our merger closes on Friday"))
        await proxy.post({"model": "m", "messages": "our merger closes on Friday"})
    assert [row["upstreamError"]["message"] for row in await proxy.logged(2)] == ["Slow down: …"] * 2


def test_a_message_that_once_held_no_echo_is_known_as_the_upstreams_own():
    stock = set()
    for seconds, prompt in (7, "Hello"), (12, "Why do I see rate limit reached?"):
        message = f"Your rate limit reached its end, wait {seconds}s"
        assert upstream_error(dump({"message": message}), dump({"content": prompt}), stock)["message"] == message


def test_the_upstreams_own_words_stay_in_a_script_without_spaces():
    assert kept("内容被拦截、下周收购北方公司", dump({"content": "我们下周收购北方公司"})) == "内容被拦截、…"


def test_names_from_the_request_stay():
    call = {"id": "toolu_01A09q90qw90lq917835lq9", "name": "mcp__notes__search_all"}
    request = dump({"model": "claude-sonnet-4-6", "context_management": {}, "messages": [call, "Fix authentication"]})
    message = f"context_management: claude-sonnet-4-6 needs authentication for {call['name']} at {call['id']}."
    assert kept(message, request) == message


@pytest.mark.parametrize("words", ["Failed to parse input at pos 12: ", "error parsing tool call: raw="])
def test_what_the_model_wrote_goes(words):
    assert kept(f"{words}'<tool_call>' it's\nexport PASSWORD=walrus") == f"{words}…"
