"""The proxy's Advisor for clients that declare none, over several turns with thinking on."""

import anthropic
import pytest

from tests.support.blocks import OPUS, SONNET, ask, human, model, tool_result
from tests.support.claude import answered, refusals

BINDING = "claude-opus-5-5"  # binds its thinking to all that precedes it
ADVICE = b"toolu_seamline1_"  # the id under which the executor sees it, in the call and in the result
ROUTES = [BINDING, SONNET, "chat/gpt", "responses/gpt"]


@pytest.fixture
async def proxy(serve, simulator):
    config = f"""
        providers.anthropic = {{base_url = "${{UP}}", first_party = true}}
        providers.chat = {{base_url = "${{UP}}/v1", format = "openai-chat"}}
        providers.responses = {{base_url = "${{UP}}/v1", format = "openai-responses"}}
        advisor = {{mode = "always", model = "{OPUS}", undeclared = true}}
    """
    return await serve(simulator, config=config)


@pytest.mark.parametrize("route", ROUTES)
async def test_claude_code_strips_the_advice_and_goes_on(claude, proxy, simulator, route):
    assert answered(await claude(proxy, "[sim: think tool=Read:notes.txt advisor]", "--model", route))
    assert ADVICE in simulator.received[-1].body
    for prompt in "[sim: think]", "[sim: think advisor]", "[sim: think tool=Read:notes.txt]":
        assert answered(await claude(proxy, prompt, "-c", "--model", route))
    assert ADVICE not in simulator.received[-1].body
    assert await proxy.metric("advisor_exchanges_total", outcome="proxy-advised") == 2
    assert await proxy.metric("requests_total") == await proxy.metric("requests_total", outcome="ok")
    # Thinking that followed the stripped advice is refused once after each consultation, and then left out.
    assert len(refusals(simulator)) == (2 if route == BINDING else 0)


@pytest.mark.parametrize("route", ROUTES)
async def test_the_sdk_replays_the_advice_and_keeps_its_thinking(proxy, simulator, route):
    messages = []
    async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key="made-up", max_retries=0) as client:

        async def turn(message):
            messages.append(message)
            async with client.beta.messages.stream(
                **ask(*messages, model=route, thinking={"type": "adaptive"})
            ) as stream:
                content = (await stream.get_final_message()).content
            messages.append(model(*content))
            return content

        content = await turn(human("[sim: think advisor tool]"))
        assert [block.type for block in content[1:3]] == ["server_tool_use", "advisor_tool_result"]
        await turn(human(tool_result(content[-1].id)))
        await turn(human("[sim: think advisor]"))
        await turn(human("[sim: think]"))
    assert simulator.received[-1].body.count(ADVICE) == 4 and not refusals(simulator)
    assert await proxy.metric("advisor_decisions_total", decision="advisor-tool-offered") == 4
