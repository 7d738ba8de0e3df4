"""Anthropic's own package."""

import anthropic
import pydantic
import pytest
from agent_model import ANSWER, MODEL
from anthropic.types import Message, RawMessageStreamEvent


class Verdict(pydantic.BaseModel):
    sunny: bool


@pytest.fixture
def client():
    with anthropic.Anthropic() as opened:
        yield opened


def ask(text, **fields):
    return {"model": MODEL, "max_tokens": 8192, "messages": [{"role": "user", "content": text}]} | fields


def tools_of(errand):
    return [
        {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
        for function in errand.functions
    ]


def usage_of(message):
    usage = message.usage
    prompt = usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens
    return prompt, usage.cache_read_input_tokens


def test_loop(client, errand, streamed):
    fields = {"model": MODEL, "system": "Be brief.", "tools": tools_of(errand)}
    fields |= {"messages": [{"role": "user", "content": errand.question}]}
    usages, reasons = [], []
    for _ in range(3):
        if streamed:
            with client.messages.stream(**fields, max_tokens=8192) as stream:
                message = stream.get_final_message()
        else:
            message = client.messages.create(**fields, max_tokens=8192)
        usages.append(usage_of(message))
        reasons.append(message.stop_reason)
        assert client.messages.count_tokens(**fields).input_tokens == usages[-1][0]
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": errand.run(block.name, block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        fields["messages"] += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    assert (message.content[0].thinking, message.content[1].text) == ("Done!", ANSWER)
    assert reasons == ["tool_use", "tool_use", "end_turn"]
    errand.check(usages)


def test_the_packages_own_loop(client, errand, streamed):
    tools = [anthropic.beta_tool(errand.weather), anthropic.beta_tool(errand.clock)]
    turns = client.beta.messages.tool_runner(**ask(errand.question), tools=tools, stream=streamed)
    messages = [turn.get_final_message() if streamed else turn for turn in turns]
    assert messages[-1].content[-1].text == ANSWER
    errand.check([usage_of(message) for message in messages])


@pytest.mark.parametrize("fields", [ask("1"), ask("5"), ask("1", max_tokens=7), ask("3", stop_sequences=["at"])])
def test_every_event_has_the_packages_types(client, errand, fields):
    fields = fields | {"tools": tools_of(errand)}
    Message.model_validate(client.messages.with_raw_response.create(**fields).http_response.json())
    events = pydantic.TypeAdapter(RawMessageStreamEvent)
    with client.messages.with_streaming_response.create(**fields, stream=True) as stream:
        lines = [line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: ")]
    assert len([events.validate_json(line) for line in lines]) > 6


def test_parsed_message(client):
    closing = {"temperature": 0, "logit_bias": {ord("}"): 9, ord("t"): 5, ord('"'): 3}}
    message = client.messages.parse(**ask("3"), output_format=Verdict, extra_body=closing)
    assert message.parsed_output == Verdict(sunny=True)


def test_errors(client):
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(**ask("3"))
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**ask("3" * 5000))
    impossible = {"allowed_token_ids": [ord("a")], "bad_words": ["aa"]}
    with pytest.raises(anthropic.APIStatusError, match="rules out every token"):
        list(client.messages.create(**ask("3"), stream=True, extra_body=impossible))
