import pytest

from proxy.observe.redact import upstream_error
from tests.support.blocks import dump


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
