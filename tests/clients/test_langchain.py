"""LangChain's agent, through each of the APIs that it can speak to a server."""

import pytest
from agent_model import ANSWER, MODEL
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

MODELS = {
    "chat": lambda: ChatOpenAI(model=MODEL, stream_usage=True),
    "responses": lambda: ChatOpenAI(model=MODEL, use_responses_api=True),
    "responses-by-id": lambda: ChatOpenAI(model=MODEL, use_responses_api=True, use_previous_response_id=True),
    "messages": lambda: ChatAnthropic(model=MODEL),
}


@pytest.mark.parametrize("api", MODELS)
def test_loop(errand, streamed, api):
    agent = create_agent(MODELS[api](), tools=[errand.weather, errand.clock], system_prompt="Be brief.")
    question = {"messages": [{"role": "user", "content": errand.question}]}
    if streamed:
        updates = list(agent.stream(question, stream_mode=["messages", "values"]))
        assert sum(mode == "messages" for mode, _ in updates) > 10
        state = updates[-1][1]
    else:
        state = agent.invoke(question)
    replies = [message for message in state["messages"] if message.type == "ai"]
    assert replies[-1].text == ANSWER
    usages = [reply.usage_metadata for reply in replies]
    errand.check([(usage["input_tokens"], usage["input_token_details"]["cache_read"]) for usage in usages])
