"""OpenAI's own client meets reasoning, tools and structured output, while the server switches layout without pause."""

import concurrent.futures
import contextlib
import itertools
import json
import re
import threading
from typing import Annotated, Literal

import pytest
from serving import Server
from small_models import ASSISTANT_TEMPLATE, write_assistant

# A machine that runs only the GPU's tests need not have these.
openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

CITY = {"type": "string", "enum": ["Oslo", "Zürich"]}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"], "additionalProperties": False}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
GOOD_CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Zürich"}), ("clock", {})]

GBNF = r"""
# Rules go on over lines, and some recurse.
root ::= "(" root ")"
       | Two-digits | gap "::=#" .
Two-digits ::= [/[\]&] (
  [0-9]{2}  # the end
)
gap ::= | " "
"""

# The scripted model is then all but indifferent, so only the grammar shapes its replies.
WILD = {"temperature": 100, "seed": 1, "n": 8, "max_tokens": 1000}


class Wind(pydantic.BaseModel):
    speed: Annotated[int, pydantic.Field(ge=0, le=120)]
    direction: Literal["N", "S"] | None


class Forecast(pydantic.BaseModel):
    summary: Annotated[str, pydantic.Field(max_length=6)]
    winds: Annotated[list[Wind], pydantic.Field(min_length=1, max_length=2)]


@contextlib.contextmanager
def switching_client(folder):
    flags = ["--device", "cpu", "--served-model-name", "m", "--max-model-len", 2048, "--kv-cache-tokens", 32768]
    with Server(folder, *flags) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        done = threading.Event()

        def switch():
            for layout in itertools.cycle(["ep", "tp"]):
                server.post("/layout", {"layout": layout})
                if done.wait(0.005):
                    return

        switching = pool.submit(switch)
        direct = openai.DefaultHttpxClient(trust_env=False)
        try:
            with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, http_client=direct) as client:
                yield client
        finally:
            done.set()
        switching.result()
        server.wait_until_idle()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with switching_client(write_assistant(tmp_path_factory.mktemp("assistant"))) as client:
        yield client


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = write_assistant(tmp_path_factory.mktemp("granite"))
    (folder / "chat_template.jinja").write_text(ASSISTANT_TEMPLATE.replace("<tool_call>", "<|tool_call|>"))
    with switching_client(folder) as client:
        yield client


def request(content, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": content}], "temperature": 0, **fields}


def summary(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason


def ask(client, content, **fields):
    """Each choice's reasoning, text, calls and finish, which must be the same whole and streamed."""
    whole = client.chat.completions.create(**request(content, **fields))
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request(content, **fields), stream=True):
        state.handle_chunk(chunk)
    summaries = [summary(choice) for choice in whole.choices]
    assert [summary(choice) for choice in state.current_completion_snapshot.choices] == summaries
    return summaries


def test_models_completions_and_errors(client):
    (model,) = client.models.list()
    assert client.completions.create(model=model.id, prompt="a", max_tokens=2, temperature=0).choices[0].text == "xx"
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        client.completions.create(model="another", prompt="1")
    with pytest.raises(openai.BadRequestError, match="logit_bias"):
        client.chat.completions.create(**request("?", logit_bias={"999999": 1}))


def test_logprobs_cover_reasoning_and_answer(client):
    with client.chat.completions.stream(**request("?", logprobs=True)) as stream:
        (choice,) = stream.get_final_completion().choices
    text = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert text == b"<think>\nLet me see.\n</think>\n\nSunny"


def test_reasoning_is_set_apart(client):
    assert ask(client, "?") == [("Let me see.", "Sunny", [], "stop")]
    assert ask(client, "?", max_tokens=2) == [("Let me ", "", [], "length")]
    assert ask(client, "?", extra_body={"include_reasoning": False}) == [("", "Sunny", [], "stop")]
    raw = "<think>\nLet me see.\n</think>\n\nSunny"
    assert ask(client, "?", extra_body={"separate_reasoning": False}) == [("", raw, [], "stop")]


def test_the_prompt_says_whether_the_reply_is_reasoning(client):
    assert ask(client, "a", reasoning_effort="high") == [("Let me see.", "Sunny", [], "stop")]
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert ask(client, "a", extra_body=off) == [("", "Sunny", [], "stop")]
    assert ask(client, "I wrote <think> once", max_tokens=2) == [("", "xx", [], "length")]


def test_final_message_is_continued(client):
    continued = {"max_tokens": 2, "extra_body": {"continue_final_message": True, "return_token_ids": True}}
    reply = client.chat.completions.create(**request("a b ", **continued))
    assert bytes(reply.prompt_token_ids) == b"|user:a b "
    assert ask(client, "<think>So", **continued) == [("xx", "", [], "length")]


def test_tool_calls(client):
    calls = [("weather", {"city": "Zürich"}), ("clock", {})]
    assert ask(client, "!", tools=[WEATHER, CLOCK]) == [("", "Checking.", calls, "tool_calls")]
    assert ask(client, "!", tools=[WEATHER], parallel_tool_calls=False) == [("", "Checking.", calls[:1], "tool_calls")]
    assert ask(client, "?", tools=[WEATHER]) == [("Let me see.", "Sunny", [], "stop")]


def test_call_cut_by_a_stop_string_is_not_one_to_run(client):
    for stop, finish in [("Zürich", "stop"), ("</tool_call>", "tool_calls")]:
        (choice,) = client.chat.completions.create(**request("!", tools=[WEATHER], stop=stop)).choices
        assert (len(choice.message.tool_calls), choice.finish_reason) == (1, finish)


def test_loose_forms_of_messages(client):
    messages = [{"role": "user", "content": ["a", {"type": "text", "text": "b"}]}, {"role": "tool", "content": None}]
    ids = {"return_token_ids": True}
    reply = client.chat.completions.create(model="", messages=messages, max_tokens=1, extra_body=ids)
    assert bytes(reply.prompt_token_ids).decode() == "|user:a\nb|tool:"


def test_arguments_stream_as_they_come_and_ids_differ(client):
    chunks = client.chat.completions.create(**request("!", tools=[WEATHER]), stream=True)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or []]
    assert [(part.index, part.function.name, part.function.arguments) for part in parts] == [
        (0, "weather", '{"ci'),
        (0, None, 'ty": "Zürich"}'),
        (1, "clock", "{}"),
    ]
    assert len({part.id for part in parts}) == 3


def test_granites_marker_is_a_special_token(granite):
    assert ask(granite, "%", tools=[WEATHER]) == [("", "", [("weather", {"city": "Oslo"})], "tool_calls")]
    assert ask(granite, "%")[0][1].startswith('[{"arguments"')


def test_no_calls_unless_they_are_wanted(client):
    assert ask(client, "!")[0][1].startswith("Checking.\n<tool_call>")
    assert ask(client, "!", tools=[WEATHER], tool_choice="none", max_tokens=3) == [("", "Checking.\n\0x", [], "length")]
    shown = client.chat.completions.create(**request("?", tools=[CLOCK], tool_choice="none"))
    assert shown.usage.prompt_tokens == len(json.dumps([CLOCK]) + "|user:?")


def test_calls_and_results_go_back_through_the_template(client):
    (choice,) = client.chat.completions.create(**request("!", tools=[WEATHER], parallel_tool_calls=False)).choices
    messages = [
        {"role": "developer", "content": "Be brief"},
        choice.message.model_dump() | {"reasoning": "Hm"},
        {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": [{"type": "text", "text": "7"}]},
    ]
    ids = {"return_token_ids": True}
    reply = client.chat.completions.create(model="m", messages=messages, tools=[CLOCK], max_tokens=1, extra_body=ids)
    prompt = json.dumps([CLOCK]) + "|system:Be brief|assistant:Hmweather(Zürich)Checking.|tool:7"
    assert bytes(reply.prompt_token_ids).decode() == prompt


@pytest.mark.parametrize("dialect", ["client", "granite"])
def test_required_and_named_tools_are_enforced(request, dialect):
    client = request.getfixturevalue(dialect)
    wild = {"tools": [WEATHER, CLOCK], "reasoning_effort": "none", **WILD, "n": 5}
    replies = ask(client, "a", tool_choice="required", **wild)
    for _, text, calls, finish in replies:
        assert (text, finish) == ("", "tool_calls")
        assert all(call in GOOD_CALLS for call in calls)
    assert {min(len(calls), 2) for _, _, calls, _ in replies} == {1, 2}
    wild["n"] = 2
    for _, _, calls, _ in ask(client, "a", tool_choice="required", parallel_tool_calls=False, **wild):
        assert len(calls) == 1
    for reply in ask(client, "a", tool_choice={"type": "function", "function": {"name": "clock"}}, **wild):
        assert reply == ("", "", [("clock", {})], "stop")


def test_strict_tools_bind_only_once_a_call_begins(client):
    strict = [{"type": "function", "function": CLOCK["function"] | {"strict": True}}]
    assert ask(client, "?", tools=strict) == [("Let me see.", "Sunny", [], "stop")]
    assert ask(client, "!", tools=strict, parallel_tool_calls=False) == [
        ("", "Checking.", [("clock", {})], "tool_calls")
    ]


def test_schema_is_enforced_through_switches(client):
    fields = request("a", response_format=Forecast, reasoning_effort="none", extra_body={"return_layout": True}, **WILD)
    choices = client.chat.completions.parse(**fields).choices
    assert len({choice.message.parsed.model_dump_json() for choice in choices}) == WILD["n"]
    for seed in range(100):
        if any({"tp", "ep"} <= set(choice.layouts) for choice in choices):
            return
        choices = client.chat.completions.parse(**fields | {"seed": seed}).choices
    pytest.fail("no reply met a switch")


def test_format_applies_after_the_reasoning(client):
    (choice,) = client.chat.completions.parse(**request("?", response_format=Wind)).choices
    assert choice.message.reasoning_content == "Let me see."
    assert choice.message.parsed.speed == 0
    required = ask(client, "?", tools=[CLOCK], tool_choice="required", parallel_tool_calls=False)
    assert required == [("Let me see.", "", [("clock", {})], "tool_calls")]


def test_a_guided_reply_cannot_end_in_its_reasoning(client):
    eager = {"logit_bias": {"260": 100}, "extra_body": {"guided_regex": "ab"}, "reasoning_effort": "high"}
    assert ask(client, "a", **eager) == [("Let me see.", "ab", [], "stop")]


def test_answer_is_calls_or_the_schema(client):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    replies = ask(client, "a", tools=[CLOCK], response_format=schema, reasoning_effort="none", **WILD | {"n": 16})
    assert {json.loads(text) if text else calls[0][0] for _, text, calls, _ in replies} == {"Oslo", "Zürich", "clock"}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[a-f]{3}/\d\.€"}}, r"[a-f]{3}/\d\.€"),
        ({"structured_outputs": {"choice": ["yes", 'yes\n"sir"', "</s>"]}}, 'yes|yes\n"sir"|</s>'),
        ({"structured_outputs": {"grammar": 'start: "(" start ")" | "."'}}, r"\(*\.\)*"),
        ({"structured_outputs": {"json": PARAMETERS, "disable_any_whitespace": True}}, '{"city":"(Oslo|Zürich)"}'),
        ({"guided_json": json.dumps(CITY)}, '"Oslo"|"Zürich"'),
        ({"guided_grammar": GBNF}, r"\(*([/\[\]&][0-9]{2}| ?::=#.)\)*"),
        ({"ebnf": 'root ::= "a" | "b"'}, "a|b"),
        ({"guided_choice": ["a", "b"]}, "a|b"),
        ({"regex": "[01]{4}"}, "[01]{4}"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {str(ord("}")): 100}, "temperature": 0}, "{}"),
    ],
)
def test_other_constraints(client, fields, pattern):
    for choice in client.completions.create(model="m", prompt="a", extra_body=fields, **WILD).choices:
        assert re.fullmatch(pattern, choice.text, re.DOTALL)
        assert choice.finish_reason == "stop"
