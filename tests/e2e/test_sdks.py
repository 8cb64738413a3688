"""The vendors' own SDKs, through the proxy to the simulator."""

import asyncio

import anthropic
import openai
import pytest

from proxy.messages.outline.advisor_shape import BETA
from tests.support.blocks import ADVISOR_TOOL, SONNET, ask, human, model, searched

REQUEST = ask(
    human("Go"), model(*searched("Gone"), "a"), human("[sim: think pause tool]"), tools=[ADVISOR_TOOL], betas=[BETA]
)
EXPECTED = ["thinking", "server_tool_use", "advisor_tool_result", "thinking", "tool_use"]


@pytest.fixture(params=[SONNET, "chat/gpt", "responses/gpt"])
async def setting(request, serve, simulator):
    proxy = await serve(
        simulator,
        config=f"""
        providers.anthropic = {{base_url = "${{UP}}", first_party = true}}
        providers.chat = {{base_url = "${{UP}}/v1", format = "openai-chat"}}
        providers.responses = {{base_url = "${{UP}}/v1", format = "openai-responses"}}
        advisor = {{mode = "fallback", model = "{SONNET}"}}
        """,
    )
    return {"base_url": proxy.url, "api_key": "made-up", "max_retries": 0}, REQUEST | {"model": request.param}


async def test_the_async_client(setting):
    options, request = setting
    async with anthropic.AsyncAnthropic(**options) as client:
        whole = await client.beta.messages.create(**request)
        async with client.beta.messages.stream(**request) as stream:
            streamed = await stream.get_final_message()
        counted = await client.messages.count_tokens(model=request["model"], messages=[human("Hi")])
    assert [block.type for block in whole.content] == [block.type for block in streamed.content] == EXPECTED
    assert streamed.usage.iterations and counted.input_tokens > 0


async def test_the_sync_client(setting):
    options, request = setting

    def use():
        with anthropic.Anthropic(**options) as client, client.beta.messages.stream(**request) as stream:
            return stream.get_final_message(), client.beta.messages.create(**request), list(client.models.list())

    streamed, whole, models = await asyncio.to_thread(use)
    assert [block.type for block in whole.content] == [block.type for block in streamed.content] == EXPECTED
    assert SONNET in [listed.id for listed in models]


async def test_a_cut_stream_raises(setting):
    options, request = setting
    async with anthropic.AsyncAnthropic(**options) as client:
        with pytest.raises(anthropic.APIStatusError, match="before its answer was complete"):
            async with client.messages.stream(**ask(human("[sim: cut]"), model=request["model"])) as stream:
                await stream.get_final_message()


async def test_the_openai_sdk_reads_the_simulator(simulator):
    async with openai.AsyncOpenAI(base_url=f"{simulator.url}/v1", api_key="made-up") as client:
        chunks = await client.chat.completions.create(model="gpt", messages=[human("[sim: words=2]")], stream=True)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == "The simulator"
        assert (await client.responses.create(model="gpt", input="[sim: words=2]")).output_text == "The simulator"
