"""OpenAI's Responses API: what reaches the template, the items and events that come back, and the store."""

import json
import random

import pytest
from agent_model import ANSWER, CONTEXT, SCRIPTS, named_events, serving_agent, shown_to_template
from serving import wait_until

RESPONSES = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Sky", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock"}
SHELL = {"type": "custom", "name": "shell"}
TOOLS = [WEATHER, SHELL, {"type": "namespace", "name": "time", "tools": [CLOCK]}]
TEXT_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}


def text_of(item):
    return item[TEXT_KEYS[item["type"]]] if item["type"] in TEXT_KEYS else item["content"][0]["text"]


def summary(response):
    return [(item["type"], item.get("name"), text_of(item), item["status"]) for item in response["output"]]


def follow(events):
    """Checks that the events build the response that they end with, one item at a time."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    done, item, text = [], None, ""
    for event in events[2:-1]:
        assert event["output_index"] == len(done)
        if event["type"] == "response.output_item.added":
            assert item is None
            item, text = event["item"], ""
        elif event["type"] == "response.output_item.done":
            assert (event["item"]["id"], text_of(event["item"])) == (item["id"], text)
            done.append(event["item"])
            item = None
        else:
            assert event["item_id"] == item["id"]
            text += event.get("delta", "")
            assert event.get("text", event.get("arguments", event.get("input", text))) == text
    response = events[-1]["response"]
    assert (events[-1]["type"], response["output"], item) == (f"response.{response['status']}", done, None)
    return response


def respond(server, given, **fields):
    body = {"input": given, "temperature": 0, "max_output_tokens": 40} | fields
    whole = server.post(RESPONSES, body)
    assert summary(follow(named_events(server, RESPONSES, body))) == summary(whole)
    return whole


def test_reasoning_text_and_call(agent):
    response = respond(agent, "1", tools=TOOLS, metadata={"a": "b"})
    assert summary(response) == [
        ("reasoning", None, "Need the sky.", "completed"),
        ("message", None, "Looking.", "completed"),
        ("function_call", "weather", '{"city": "Zürich"}', "completed"),
    ]
    assert (response["status"], response["tools"], response["metadata"]) == ("completed", TOOLS, {"a": "b"})
    usage = response["usage"]
    assert (usage["output_tokens"], usage["output_tokens_details"]) == (10, {"reasoning_tokens": 4})


def test_custom_tools_and_namespaces(agent):
    assert summary(respond(agent, "4", tools=TOOLS)) == [("custom_tool_call", "shell", 'ls "a"', "completed")]
    response = respond(agent, "5", tools=TOOLS)
    assert [entry[1:3] for entry in summary(response)] == [
        ("clock", "{}"),
        (None, "And"),
        ("weather", '{"city": "Oslo"}'),
        (None, "So much."),
    ]
    assert [item.get("namespace") for item in response["output"]] == ["time", None, None, None]


def test_cut_reply_is_incomplete(agent):
    response = respond(agent, "1", tools=TOOLS, max_output_tokens=7)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert summary(response)[-1] == ("function_call", "weather", '{"ci', "incomplete")
    for cut, text in ({"max_output_tokens": 1}, "ls"), ({"stop": '"a\\'}, "ls "):
        assert summary(respond(agent, "4", tools=TOOLS, **cut)) == [("custom_tool_call", "shell", text, "incomplete")]


def test_any_reply_is_a_chats_and_can_be_continued(agent):
    dice = random.Random(2)
    functions = [{"type": "function", "function": {"name": "weather", "description": "Sky", "parameters": CITY}}]
    for seed in range(60):
        cue = dice.choice(list(SCRIPTS))
        fields = {"seed": seed, "temperature": dice.choice([0, 2, 2.4]), "stop": dice.choice([None, "ci", "oo"])}
        limit = dice.randint(1, 14)
        response = respond(agent, cue, tools=[WEATHER], max_output_tokens=limit, **fields)
        chat = {"messages": [{"role": "user", "content": cue}], "tools": functions, "max_tokens": limit} | fields
        message = agent.post("/v1/chat/completions", chat)["choices"][0]["message"]
        texts = {
            kind: [text for of, _, text, _ in summary(response) if of == kind]
            for kind in ["reasoning", "message", "function_call"]
        }
        assert "".join(texts["reasoning"]) == message.get("reasoning_content", "")
        assert "".join(texts["message"]) == (message["content"] or "")
        assert texts["function_call"] == [call["function"]["arguments"] for call in message.get("tool_calls", [])]
        agent.post(RESPONSES, {"previous_response_id": response["id"], "input": "3", "max_output_tokens": 1})


def test_items_become_a_chats_messages(agent):
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "b"}, {"type": "input_text", "text": "c"}]},
        {"role": "user", "content": "d"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "e"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "f"}]},
        {"type": "function_call", "call_id": "1", "name": "clock", "namespace": "time", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "shell", "input": "ls"},
        {"type": "function_call_output", "call_id": "1", "output": "g"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "h"}]},
    ]
    body = {"instructions": "a", "input": items, "tools": TOOLS, "text": {"verbosity": "low"}}
    messages, tools, verbosity = shown_to_template(agent, RESPONSES, body)
    calls = [
        {"id": "1", "type": "function", "function": {"name": "time.clock", "arguments": {}}},
        {"id": "2", "type": "function", "function": {"name": "shell", "arguments": {"input": "ls"}}},
    ]
    assert messages == [
        {"role": "system", "content": "a\n\nb\nc"},
        {"role": "user", "content": "d"},
        {"role": "assistant", "content": "f", "reasoning_content": "e", "tool_calls": calls},
        {"role": "tool", "content": "g", "tool_call_id": "1"},
        {"role": "tool", "content": "h", "tool_call_id": "2"},
    ]
    assert ([tool["function"]["name"] for tool in tools], verbosity) == (["weather", "shell", "time.clock"], "low")


def test_results_follow_the_order_of_their_calls(agent):
    def turn(results):
        calls = [{"type": "function_call", "call_id": name, "name": "f", "arguments": "{}"} for name in "bca"]
        return [*calls, *({"type": "function_call_output", "call_id": name, "output": name} for name in results)]

    messages, _, _ = shown_to_template(agent, RESPONSES, {"input": [*turn("?abc"), *turn("cb")]})
    assert [message["content"] for message in messages] == ["", *"bca?", "", *"bc"]


def test_wrapped_reasoning_has_only_what_the_reply_shows(agent):
    fields = {"include": ["reasoning.encrypted_content"], "instructions": "Secret."}
    assert respond(agent, "3", **fields)["output"][0]["encrypted_content"] == "moebius:Done!"
    hidden = respond(agent, "3", include_reasoning=False, top_logprobs=1, **fields)
    assert "Done" not in json.dumps([hidden, agent.get(f"{RESPONSES}/{hidden['id']}")])


def test_input_items_are_listed_in_pages(agent):
    first = respond(agent, "3", instructions="No item.")
    given = [{"id": "same", "role": "user", "content": text} for text in "ab"] + [{"id": first["output"][1]["id"]}]
    path = f"{RESPONSES}/{respond(agent, given, previous_response_id=first['id'])['id']}"
    items = agent.get(f"{path}/input_items?order=asc")["data"]
    assert [text_of(item) for item in items] == ["3", "Done!", ANSWER, "a", "b", ANSWER]
    assert (items[1:3], items[3]["type"], items[3]["content"][0]["type"]) == (first["output"], "message", "input_text")

    page = agent.get(f"{path}/input_items?limit=2")
    assert (page["data"], page["has_more"]) == (items[:3:-1], True)
    page = agent.get(f"{path}/input_items?limit=4&after={page['last_id']}")
    assert (page["data"], page["has_more"], page["first_id"]) == (items[3::-1], False, items[3]["id"])
    assert agent.get(f"{path}/input_items?order=asc&after={items[2]['id']}")["data"] == []
    assert shown_to_template(agent, RESPONSES, {"input": [{"id": items[3]["id"]}]})[0][0]["content"] == "a"

    for query in "limit=0", "limit=101", "limit=1x", "order=up", "after=same":
        status, reply = agent.request("GET", f"{path}/input_items?{query}")
        assert (status, reply["error"]["param"]) == (400, query.split("=")[0])
    assert agent.request("GET", f"{path}?stream=true")[0] == 400
    assert agent.request("GET", f"{path}/other")[0] == 404


def test_every_way_to_continue_gives_one_prompt(agent):
    first = respond(agent, "1", tools=TOOLS, instructions="Gone.", include=["reasoning.encrypted_content"])
    question, output = {"role": "user", "content": "1"}, first["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "2"}
    ways = [
        {"previous_response_id": first["id"], "input": [result]},
        {"input": [question, *output, result]},
        {"input": [question, output[0] | {"content": None}, *output[1:], result]},
        {"input": [question, *({"type": "item_reference", "id": item["id"]} for item in output), result]},
    ]
    expected, *others = (shown_to_template(agent, RESPONSES, way)[0] for way in ways)
    assert [message["role"] for message in expected] == ["user", "assistant", "tool"]
    assert expected[1]["reasoning_content"] == "Need the sky."
    assert others == [expected] * 3


def test_structured_output_and_logprobs(agent):
    form = {"type": "json_schema", "name": "city", "schema": CITY["properties"]["city"]}
    assert json.loads(summary(respond(agent, "1", text={"format": form}))[1][2]) in ("Oslo", "Zürich")
    (part,) = respond(agent, "3", top_logprobs=2)["output"][1]["content"]
    assert "".join(entry["token"] for entry in part["logprobs"]) == ANSWER
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}


def test_truncation_drops_the_oldest_turns(agent):
    turns = [{"role": role, "content": "y" * 300} for _ in range(10) for role in ("user", "assistant")]
    body = {"instructions": "Stay.", "input": [*turns, {"role": "user", "content": "3"}], "max_output_tokens": 10**6}
    error = agent.request("POST", RESPONSES, body)[1]["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    response = agent.post(RESPONSES, body | {"truncation": "auto"})
    assert summary(response)[1][2] == ANSWER
    assert CONTEXT / 2 < response["usage"]["input_tokens"] < CONTEXT


def test_truncation_leaves_room_for_the_reply(agent):
    turns = [("user", "y" * 100), ("assistant", "y"), ("user", "y" * (CONTEXT - 126) + "3")]
    given = [{"role": role, "content": text} for role, text in turns]
    assert respond(agent, given)["usage"]["output_tokens"] == 1
    assert summary(respond(agent, given, truncation="auto"))[1][2] == ANSWER


def test_an_error_quotes_the_request_as_it_is(agent):
    expected = agent.request("POST", "/v1/completions", {"model": "a`b"})
    assert agent.request("POST", RESPONSES, {"model": "a`b", "input": "3"}) == expected


def test_failure_ends_the_stream_and_is_not_stored(agent):
    *_, error, last = named_events(agent, RESPONSES, {"input": "3", "allowed_token_ids": [97], "bad_words": ["aa"]})
    assert (error["type"], error["param"], last["type"]) == ("error", "allowed_token_ids", "response.failed")
    assert agent.request("GET", f"{RESPONSES}/{last['response']['id']}")[0] == 404


def test_store_keeps_keys_apart_and_is_bounded(tmp_path):
    flags = ["--api-key", "a", "--admin-api-key", "b", "--response-store-mib", 1]
    with serving_agent(tmp_path, "--ranks", 1, *flags) as server:

        def call(key, method, path="", body=None):
            headers = {"Authorization": "Bearer wrong", "x-api-key": key}
            response, data = server.exchange(method, RESPONSES + path, body, headers)
            return response.status, json.loads(data)

        def store(**fields):
            return call("a", "POST", body={"input": "3"} | fields)[1]

        first = store()
        path = f"/{first['id']}"
        assert call("b", "GET", path)[0] == call("b", "DELETE", path)[0] == 404
        assert call("b", "GET", f"{path}/input_items")[0] == 404
        assert call("b", "POST", body={"previous_response_id": first["id"]})[0] == 400
        assert call("b", "POST", body={"input": [{"id": first["output"][0]["id"]}]})[0] == 400
        assert call("a", "GET", path) == (200, first)
        assert call("a", "GET", f"/{store(store=False)['id']}")[0] == 404

        large = [store(metadata={"a": "a" * 400_000}) for _ in range(3)]
        assert [call("a", "GET", f"/{each['id']}")[0] for each in (first, large[0], large[2])] == [404, 404, 200]


def test_response_expires(tmp_path):
    with serving_agent(tmp_path, "--ranks", 1, "--response-store-seconds", 1) as server:
        name = server.post(RESPONSES, {"input": "3"})["id"]
        wait_until(lambda: server.request("GET", f"{RESPONSES}/{name}")[0] == 404, "the response to expire")
        error = server.request("POST", RESPONSES, {"previous_response_id": name})[1]["error"]
        assert (error["code"], "expired" in error["message"]) == ("previous_response_not_found", True)


def test_limits_count_what_a_request_continues(agent):
    many = [*[{"type": "reasoning"}] * 8200, {"role": "user", "content": "3"}]
    first = agent.post(RESPONSES, {"input": many})
    status, reply = agent.request("POST", RESPONSES, {"previous_response_id": first["id"], "input": many})
    assert (status, reply["error"]["param"]) == (400, "input")
    assert agent.request("DELETE", f"{RESPONSES}/{first['id']}")[1]["deleted"]


@pytest.mark.parametrize(
    ("fields", "at_fault"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": 5}, "input"),
        ({"input": [{"role": "user", "content": "a"}] * 16385}, "input"),
        ({"input": ["a"]}, "input[0]"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "call_id": "1", "name": "f"}]}, "input[0].arguments"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id"),
        ({"input": [{"id": "msg_" + "0" * 33}]}, "input[0].id"),
        ({"instructions": 5}, "instructions"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"n": 2}, "n"),
        ({"return_token_ids": True}, "return_token_ids"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"truncation": "a"}, "truncation"),
        ({"metadata": 5}, "metadata"),
        ({"reasoning": {"effort": 5}}, "reasoning.effort"),
        ({"text": {"verbosity": "a"}}, "text.verbosity"),
        ({"text": {"format": {"type": "a"}}}, "text.format.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}, "strict": True}}}, "text.format"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [CLOCK, CLOCK]}, "tools[1].name"),
        ({"tools": [CLOCK | {"parameters": 5}]}, "tools[0].parameters"),
        (
            {"tools": [SHELL | {"format": {"type": "grammar", "syntax": "a", "definition": ""}}]},
            "tools[0].format.syntax",
        ),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": {"type": "allowed_tools", "tools": [WEATHER]}}, "tool_choice.tools"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_field(agent, fields, at_fault):
    status, reply = agent.request("POST", RESPONSES, {"input": "3"} | fields)
    assert (status, reply["error"]["param"]) == (400, at_fault)
    assert f"`{at_fault}`" in reply["error"]["message"] or "was not found" in reply["error"]["message"]
