"""gpt-oss's replies, which are messages with headers: parsed, streamed and held to a form, with no flag."""

import itertools
import json

import pytest
from serving import Server
from small_models import OTHER_END, write_successors, write_tokenizer

openai = pytest.importorskip("openai")

# The scripted model knows only its last token, so it can use each marker once. Other tokens spell the rest.
MARKERS = ["<|channel|>", "<|message|>", "<|start|>", "<|constrain|>", "<|return|>", "<|call|>", "<|end|>"]
ARGUMENTS = '{"city": "Zürich"}'
ANSWER = "<|channel|>/analysis/<|message|>/Let me /see./<|end|>/<|start|>/assistant/<|channel|>final<|message|>/Sun/ny"
CALL = (
    "<|channel|>analysis<|message|>/Ask./<|en/d|>/<|start|>assistant/<|channel|>commentary<|message|>/Wait./"
    "<|start|>assist/ant/ to/=functions./weather/<|channel|>commentary /<|constrain|>/json<|message|>"
)
SCRIPTS = {
    "?": [*ANSWER.split("/"), "<|return|>"],
    "!": [*CALL.split("/"), ARGUMENTS[:9], ARGUMENTS[9:], "<|call|>"],
    "%": ["<|channel|>commentary", " to=", "functions", ".clock", " json", "<|mess", "age|>", "oops"],
}
# The cue comes last, to pick the script. Like the model's own, it refuses two headers in an assistant's text.
TEMPLATE = (
    "{# <|channel|> <|message|> #}{{ reasoning_effort }}{% if tools %}T{% endif %}"
    "{% for message in messages %}{% set text = (message.thinking or '') ~ '/' ~ (message.content or '') %}"
    "{% if message.role != 'assistant' %}{{ message.content }}"
    "{% elif '<|channel|>analysis<|message|>' in text or '<|channel|>final<|message|>' in text %}"
    "{{ raise_exception('a header is in the text') }}"
    "{% else %}[{{ text }}{{ message.tool_calls[0].function.name if message.tool_calls }}]{% endif %}{% endfor %}"
)
FLAGS = ["--device", "cpu", "--ranks", 1, "--max-model-len", 1024, "--kv-cache-tokens", 8192]

CITY = {"type": "object", "properties": {"city": {"enum": ["Zürich", "Oslo"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}


def tools(**more):
    functions = [{"name": "weather", "parameters": CITY, **more}, {"name": "clock"}]
    return [{"type": "function", "function": function} for function in functions]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    pieces = [piece for piece in itertools.chain(*SCRIPTS.values()) if piece != "<|end|>"]
    write_tokenizer(folder, TEMPLATE, pieces, MARKERS)
    ids = {piece: OTHER_END + 1 + index for index, piece in enumerate(pieces)} | {"<|end|>": OTHER_END}
    scripts = [[ord(cue), *(ids[piece] for piece in script)] for cue, script in SCRIPTS.items()]
    write_successors(folder, [*scripts, [ord("}"), ids["<|call|>"]]])
    (folder / "generation_config.json").unlink()
    with Server(folder, "--served-model-name", "m", *FLAGS) as server:
        server.ids = ids
        yield server


@pytest.fixture(scope="module")
def chats(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=direct) as client:
        yield client.chat.completions


def ask(cue, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": cue}], "temperature": 0, "max_tokens": 60} | fields


def calls_in(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


def whole_and_streamed(chats, request):
    with chats.stream(**request) as stream:
        return [*chats.create(**request).choices, *stream.get_final_completion().choices]


def test_channels_are_told_apart(chats):
    for choice in whole_and_streamed(chats, ask("?")):
        assert (choice.message.reasoning_content, choice.message.content) == ("Let me see.", "Sunny")
        assert choice.finish_reason == "stop"
    assert chats.create(**ask("?")).usage.completion_tokens_details.reasoning_tokens == 6
    assert chats.create(**ask("?", stop=["e", "ny"])).choices[0].message.content == "Sun"
    together = chats.create(**ask("?"), extra_body={"separate_reasoning": False}).choices[0].message.content
    assert together == "".join(SCRIPTS["?"][:-1])


@pytest.mark.parametrize("limit", range(1, 12))
def test_no_header_shows_in_a_reply_that_is_cut_short(chats, limit):
    message = chats.create(**ask("?", max_tokens=limit)).choices[0].message
    assert "Let me see.".startswith(getattr(message, "reasoning_content", ""))
    assert "Sunny".startswith(message.content or "")


def test_a_response_has_logprobs_only_for_its_text(server):
    reasoning, message = server.post("/v1/responses", {"input": "?", "temperature": 0, "top_logprobs": 1})["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == ("Let me see.", "Sunny")
    assert [entry["token"] for entry in message["content"][0]["logprobs"]] == ["Sun", "ny"]


def test_a_budget_ends_the_reasoning(chats):
    message = chats.create(**ask("?"), extra_body={"thinking_token_budget": 1}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me ", "Sunny")


def test_a_budget_ends_reasoning_that_begins_again(server, chats):
    again = {server.ids["<|channel|>final<|message|>"]: -100, server.ids["<|channel|>analysis<|message|>"]: 5}
    message = chats.create(**ask("?", logit_bias=again), extra_body={"thinking_token_budget": 1}).choices[0].message
    # The script goes on from the header's last token, whatever the channel is.
    assert (message.reasoning_content.strip(), message.content.split("\n")[0]) == ("Let me", "Let me see.")


def test_a_call_takes_nothing_from_the_budget(chats):
    (choice,) = chats.create(**ask("!", tools=tools()), extra_body={"thinking_token_budget": 3}).choices
    assert (choice.finish_reason, calls_in(choice)) == ("tool_calls", [("weather", json.loads(ARGUMENTS))])


def test_a_call_follows_reasoning_and_words_for_the_user(chats):
    for choice in whole_and_streamed(chats, ask("!", tools=tools())):
        assert (choice.message.reasoning_content, choice.message.content) == ("Ask.", "Wait.")
        assert (choice.finish_reason, calls_in(choice)) == ("tool_calls", [("weather", json.loads(ARGUMENTS))])


def test_the_other_apis_have_the_same_parts(server):
    output = server.post(
        "/v1/responses", {"input": "!", "temperature": 0, "tools": [{"type": "function", "name": "weather"}]}
    )["output"]
    assert [item.get("arguments") or item["content"][0]["text"] for item in output] == ["Ask.", "Wait.", ARGUMENTS]
    assert {item["status"] for item in output} == {"completed"}
    message = server.post("/v1/messages", ask("!", tools=[{"name": "weather", "input_schema": CITY}]))
    assert [block["type"] for block in message["content"]] == ["thinking", "text", "tool_use"]
    assert (message["content"][-1]["input"], message["stop_reason"]) == (json.loads(ARGUMENTS), "tool_use")


@pytest.mark.parametrize("strict", [False, True])
def test_arguments_are_json_whatever_the_model_would_write(chats, strict):
    bias = {ord("{"): 1, ord("}"): 2}
    (choice,) = chats.create(**ask("%", tools=tools(strict=strict), logit_bias=bias)).choices
    assert (choice.finish_reason, calls_in(choice)) == ("tool_calls", [("clock", {})])


def test_a_form_begins_after_the_reasoning(chats):
    bias = {ord("f"): 1, ord("{"): 1, ord("\n"): -1, ord(" "): -1}
    for more in {}, {"tools": tools()}:
        (choice,) = chats.create(**ask("?", response_format=FORMAT, logit_bias=bias, max_tokens=200, **more)).choices
        assert (choice.message.reasoning_content, choice.finish_reason) == ("Let me see.", "stop")
        assert json.loads(choice.message.content)["city"] in ["Zürich", "Oslo"]

    named = {"type": "function", "function": {"name": "clock"}}
    (choice,) = chats.create(**ask("?", tools=tools(), tool_choice=named, max_tokens=200)).choices
    assert choice.message.reasoning_content == "Let me see."
    assert (choice.message.content, calls_in(choice)) == (None, [("clock", {})])


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({"response_format": FORMAT}, {"answer"}),
        ({"tools": tools(), "tool_choice": "required"}, {"call"}),
        ({"tools": tools(), "response_format": FORMAT}, {"answer", "call"}),
    ],
)
def test_the_grammar_alone_makes_good_replies(chats, fields, kinds):
    wild = {"temperature": 100, "seed": 1, "n": 24, "max_tokens": 300}
    seen = set()
    for choice in chats.create(**ask("x", **fields | wild)).choices:
        if choice.finish_reason == "length":
            continue
        seen.add("call" if calls_in(choice) else "answer")
        if calls_in(choice):
            assert choice.message.content is None
            assert calls_in(choice) in [
                [("clock", {})],
                *([("weather", {"city": city})] for city in ["Zürich", "Oslo"]),
            ]
        else:
            assert json.loads(choice.message.content)["city"] in ["Zürich", "Oslo"]
    assert set() < seen <= kinds


def test_no_header_names_a_tool_that_may_not_be_called(server):
    request = ask("%", tools=tools(), return_token_ids=True, max_tokens=8)
    for choice, calls in ("auto", True), ("none", False):
        tokens = server.post("/v1/chat/completions", request | {"tool_choice": choice})["choices"][0]["token_ids"]
        assert (server.ids[" to="] in tokens) == calls


def test_efforts_are_the_models_own(server, chats):
    for effort, own in ("minimal", "low"), ("medium", "medium"), ("xhigh", "high"):
        tokens = server.post("/tokenize", ask("?", reasoning_effort=effort))["tokens"]
        assert server.post("/detokenize", {"tokens": tokens})["prompt"] == own + "?"
    with pytest.raises(openai.BadRequestError, match="always reasons"):
        chats.create(**ask("?", reasoning_effort="none"))


THINKS, ANSWERS = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
CLOCK = {"tool_calls": [{"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}]}


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"content": "".join(SCRIPTS["?"][:-1])}, "Let me see./Sunny"),
        ({"content": "", "reasoning_content": f"Hm.{ANSWERS}Yes"}, "Hm.\nYes/"),
        ({"content": f"a{ANSWERS}b{ANSWERS}c{THINKS}d", "reasoning_content": "r"}, "r\na\nb/c\nd"),
        ({"content": f"<|channel|>fi{THINKS}nal<|message|>"}, "/<|channel|>fi\nnal<|message|>"),
        ({"content": f"{THINKS}Ask.", "reasoning_content": ANSWERS} | CLOCK, "Ask./clock"),
    ],
)
def test_headers_in_an_earlier_reply_are_taken_out(server, message, shown):
    user = {"role": "user", "content": THINKS}
    tokens = server.post("/tokenize", {"messages": [user, {"role": "assistant"} | message, user]})["tokens"]
    assert server.post("/detokenize", {"tokens": tokens})["prompt"] == f"{THINKS}[{shown}]{THINKS}"


def test_a_name_that_no_header_can_hold_is_refused(chats):
    for name in "a b", "a" * 300:
        with pytest.raises(openai.BadRequestError, match="cannot spell the name"):
            chats.create(**ask("?", tools=[{"type": "function", "function": {"name": name}}], tool_choice="required"))
