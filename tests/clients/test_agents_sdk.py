"""OpenAI's Agents SDK, which uses /v1/responses and makes its tools strict."""

import asyncio

import agents
import openai
import pytest
from agent_model import ANSWER, MODEL


@pytest.mark.parametrize("stored", [False, True], ids=["sent-again", "by-id"])
def test_loop(errand, streamed, stored):
    async def run():
        # Given by name, the part of a model's name before the slash would be taken for a provider.
        async with openai.AsyncOpenAI() as client:
            tools = [agents.function_tool(errand.weather), agents.function_tool(errand.clock)]
            model = agents.OpenAIResponsesModel(MODEL, client)
            agent = agents.Agent(name="guide", instructions="Be brief.", model=model, tools=tools)
            if not streamed:
                return await agents.Runner.run(agent, errand.question, auto_previous_response_id=stored)
            result = agents.Runner.run_streamed(agent, errand.question, auto_previous_response_id=stored)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    assert result.final_output == ANSWER
    usages = [response.usage for response in result.raw_responses]
    errand.check([(usage.input_tokens, usage.input_tokens_details.cached_tokens) for usage in usages])
