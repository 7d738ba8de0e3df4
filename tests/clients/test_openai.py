"""OpenAI's own package."""

import json

import openai
import pydantic
import pytest
from agent_model import ANSWER, MODEL
from openai.types.responses import Response, ResponseStreamEvent


class Verdict(pydantic.BaseModel):
    sunny: bool


@pytest.fixture
def client():
    with openai.OpenAI() as opened:
        yield opened


def respond(client, streamed, **fields):
    if not streamed:
        return client.responses.create(model=MODEL, **fields)
    with client.responses.stream(model=MODEL, **fields) as stream:
        return stream.get_final_response()


def test_chat_loop_whose_last_turn_may_not_call(client, errand, streamed):
    tools = [{"type": "function", "function": function} for function in errand.functions]
    messages, usages = [{"role": "user", "content": errand.question}], []
    for choice in ["auto", "auto", "none"]:
        fields = {"model": MODEL, "messages": messages, "tools": tools, "tool_choice": choice}
        if streamed:
            with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
                reply = stream.get_final_completion()
        else:
            reply = client.chat.completions.create(**fields)
        usages.append((reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens))
        messages.append(message := reply.choices[0].message)
        for call in message.tool_calls or []:
            result = errand.run(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert message.content == ANSWER
    errand.check(usages)


@pytest.mark.parametrize("stored", [True, False], ids=["by-id", "sent-again"])
def test_responses_loop(client, errand, streamed, stored):
    tools = [{"type": "function", **function} for function in errand.functions]
    fields, usages = {"input": [{"role": "user", "content": errand.question}]}, []
    for _ in range(3):
        response = respond(client, streamed, instructions="Be brief.", tools=tools, store=stored, **fields)
        usages.append((response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens))
        results = [
            {
                "type": "function_call_output",
                "call_id": call.call_id,
                "output": errand.run(call.name, json.loads(call.arguments)),
            }
            for call in response.output
            if call.type == "function_call"
        ]
        if stored:
            fields = {"previous_response_id": response.id, "input": results}
        else:
            fields = {"input": [*fields["input"], *response.output, *results]}
    assert (response.output_text, response.output[0].content[0].text) == (ANSWER, "Done!")
    errand.check(usages)


@pytest.mark.parametrize("fields", [{"input": cue} for cue in "1345"] + [{"input": "1", "max_output_tokens": 7}])
def test_every_event_has_the_packages_types(client, errand, fields):
    tools = [{"type": "function", **errand.functions[0]}, {"type": "custom", "name": "shell"}]
    fields = fields | {"model": MODEL, "tools": tools, "top_logprobs": 1}
    Response.model_validate(client.responses.with_raw_response.create(**fields).http_response.json())
    events = pydantic.TypeAdapter(ResponseStreamEvent)
    with client.responses.with_streaming_response.create(**fields, stream=True) as stream:
        lines = [line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: ")]
    assert len([events.validate_json(line) for line in lines]) > 6


def test_parsed_response(client):
    closing = {"logit_bias": {ord("}"): 9, ord("t"): 5, ord('"'): 3}}
    response = client.responses.parse(model=MODEL, input="3", text_format=Verdict, temperature=0, extra_body=closing)
    assert response.output_parsed == Verdict(sunny=True)


def test_stored_response_is_fetched_counted_and_deleted(client):
    response = client.responses.create(model=MODEL, input="3")
    assert client.responses.retrieve(response.id) == response
    assert client.responses.input_tokens.count(model=MODEL, input="3").input_tokens == response.usage.input_tokens
    client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)
    with pytest.raises(openai.BadRequestError, match="expired") as caught:
        client.responses.create(model=MODEL, input="3", previous_response_id=response.id)
    assert caught.value.code == "previous_response_not_found"


def test_input_items_are_paged_and_valid(client):
    first = client.responses.create(model=MODEL, input="3")
    second = client.responses.create(model=MODEL, input="a3", previous_response_id=first.id)
    items = list(client.responses.input_items.list(second.id, limit=3))
    assert [item.content[0].text for item in items] == ["a3", first.output_text, "Done!", "3"]
    for item in items:
        pydantic.TypeAdapter(openai.types.responses.ResponseItem).validate_python(item.to_dict())


def test_failure_in_a_stream_is_raised(client):
    impossible = {"allowed_token_ids": [ord("a")], "bad_words": ["aa"]}
    with pytest.raises(openai.APIError, match="rules out every token"):
        respond(client, True, input="3", extra_body=impossible)


def test_model_by_id(client):
    assert client.models.retrieve(MODEL).id == MODEL
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("team/other")
