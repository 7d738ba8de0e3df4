"""LiteLLM, through each of the APIs that it can speak to a server."""

import json
import os

import litellm
import pytest
from agent_model import ANSWER, MODEL

litellm.disable_hf_tokenizer_download = True
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # of its own types


@pytest.mark.parametrize("provider", ["hosted_vllm", "openai", "openai/responses", "anthropic"])
def test_loop(server, errand, streamed, provider):
    fields = {
        "model": f"{provider}/{MODEL}",
        "api_base": server.url if provider == "anthropic" else f"{server.url}/v1",
        "api_key": os.environ["OPENAI_API_KEY"],
        "tools": [{"type": "function", "function": function} for function in errand.functions],
    }
    messages, usages = [{"role": "user", "content": errand.question}], []
    for _ in range(3):
        if streamed:
            chunks = litellm.completion(
                messages=messages, stream=True, stream_options={"include_usage": True}, **fields
            )
            reply = litellm.stream_chunk_builder(list(chunks))
        else:
            reply = litellm.completion(messages=messages, **fields)
        usages.append((reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens))
        messages.append(message := reply.choices[-1].message)
        for call in message.tool_calls or []:
            result = errand.run(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert message.content == ANSWER
    errand.check(usages)


@pytest.mark.parametrize("provider", ["hosted_vllm", "openai/responses", "anthropic"])
def test_long_prompt_is_recognised(server, provider):
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(
            model=f"{provider}/{MODEL}",
            api_base=server.url if provider == "anthropic" else f"{server.url}/v1",
            api_key=os.environ["OPENAI_API_KEY"],
            messages=[{"role": "user", "content": "3" * 5000}],
        )
