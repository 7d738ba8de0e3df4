"""Each format for tool calls is picked from the template, parsed, enforced and replayed, for OpenAI's own client."""

import json
import re
from typing import Annotated, Literal

import pytest
from serving import Server
from small_models import END, OTHER_END, write_successors, write_tokenizer

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

ARGUMENTS = {"zip": "150", "days": 3}
JSON = json.dumps(ARGUMENTS)
# What the model writes for those arguments. Its template has this too, and anything after "|||".
CALLS = {
    "qwen3_coder": "<tool_call>\n<function=plan>\n<parameter=zip>\n150\n</parameter>\n<parameter=days>\n3\n"
    "</parameter>\n</function>\n</tool_call>",
    "mimo": "<tool_call>\n<function=plan>\n<parameter=zip>150</parameter>\n<parameter=days>3</parameter>\n"
    "</function>\n</tool_call>|||<parameter=example_parameter_1>value_1",
    "glm45": "<tool_call>plan\n<arg_key>zip</arg_key>\n<arg_value>150</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>3</arg_value>\n</tool_call>",
    "glm47": "<tool_call>plan<arg_key>zip</arg_key><arg_value>150</arg_value><arg_key>days</arg_key>"
    "<arg_value>3</arg_value></tool_call>",
    "hy_v3": "<tool_calls>\n<tool_call>plan<tool_sep>\n<arg_key>zip</arg_key>\n<arg_value>150</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n</tool_calls>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="plan">\n<parameter name="zip">150</parameter>\n'
    '<parameter name="days">3</parameter>\n</invoke>\n</minimax:tool_call>',
    "deepseek_v32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="plan">\n'
    '<｜DSML｜parameter name="zip" string="true">150</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>plan\n"
    f"```json\n{JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>plan<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.plan:4<|tool_call_argument_begin|>"
    f"{JSON}<|tool_call_end|><|tool_calls_section_end|>",
}
WITH_JSON = ["deepseek_v3", "deepseek_v31", "kimi_k2"]
MARKER = r"(｜DSML｜|</?[a-z_:]+>|<[|｜]tool[^>]*>)"

# The script follows its last byte.
TEMPLATE = (
    "{# <think> SIGNS #}{% if tools %}T{% endif %}{% if thinking is defined %}{{ thinking }}{% endif %}"
    "{% for message in messages %}{% for call in message.tool_calls %}{{ call.function.name }}(ARGUMENTS){% endfor %}"
    "{{ message.content }}{% endfor %}{{ ending }}"
)
ONLY_OBJECTS = "{% for name, value in call.function.arguments | items %}{{ name }}={{ value }};{% endfor %}"
ONLY_TEXT = "{{ '' + call.function.arguments }}"

FLAGS = ["--device", "cpu", "--ranks", 1, "--max-model-len", 1024, "--kv-cache-tokens", 4096]
ASK = [{"role": "user", "content": "?"}]
WILD = {"temperature": 100, "seed": 1, "n": 3, "max_tokens": 900}


class Stop(pydantic.BaseModel):
    hour: Annotated[int, pydantic.Field(ge=0, le=23)]


class Trip(pydantic.BaseModel):
    note: Annotated[str, pydantic.Field(min_length=1, max_length=3)]
    by: Literal["7", "bus"] | None
    stop: Stop | None
    back: bool


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


PROPERTIES = {"zip": {"$ref": "#/$defs/Code"}, "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}
PLAN = tool("plan", {"properties": PROPERTIES, "$defs": {"Code": {"type": ["string", "null"]}}})
TRIP = openai.pydantic_function_tool(Trip, name="trip")
CLOCK = tool("clock", {})


def cut(text):
    """Into distinct tokens of several bytes. A marker is one of its own where it can be."""
    pieces = []
    for piece in filter(None, re.split(MARKER, text)):
        while pieces and (piece in pieces or len(pieces[-1]) == 1):
            piece = pieces.pop() + piece
        pieces.append(piece)
    return pieces


@pytest.fixture(scope="module", params=CALLS)
def served(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("format")
    pieces = ["So.\n", *cut(CALLS[name].split("|||")[0])]
    template = TEMPLATE.replace("ARGUMENTS", ONLY_TEXT if name in WITH_JSON else ONLY_OBJECTS)
    markers = [piece for piece in pieces if re.fullmatch(MARKER, piece)]
    write_tokenizer(folder, template.replace("SIGNS", CALLS[name]), pieces, markers)
    script = [*range(OTHER_END + 1, OTHER_END + 1 + len(pieces)), END]
    write_successors(folder, [[ord(cue), *script] for cue in "?>"])
    direct = openai.DefaultHttpxClient(trust_env=False)
    with (
        Server(folder, "--served-model-name", "m", *FLAGS) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=direct) as client,
    ):
        yield name, server, client.chat.completions


def calls_in(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def test_calls_are_parsed_and_replayed(served):
    name, server, chats = served
    request = {"model": "m", "messages": ASK, "tools": [CLOCK, PLAN], "temperature": 0, "max_tokens": 50}
    with chats.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices
    (whole,) = chats.create(**request).choices
    for choice in whole, streamed:
        assert (choice.message.content, choice.finish_reason) == ("So.", "tool_calls")
        assert calls_in(choice) == [("plan", ARGUMENTS)]
        assert choice.message.tool_calls[0].id.startswith("functions.plan:4" if name == "kimi_k2" else "call_")

    history = {"messages": [whole.message.model_dump()], "enable_thinking": False}
    prompt = server.post("/detokenize", {"tokens": server.post("/tokenize", history)["tokens"]})["prompt"]
    assert prompt == f"Falseplan({JSON if name in WITH_JSON else 'zip=150;days=3;'})So."

    # Open reasoning is free, but the model may end it only with calls that the grammar allows.
    request["extra_body"] = {"chat_template_kwargs": {"ending": "<think>"}}
    (required,) = chats.create(**request, tool_choice="required").choices
    assert (required.finish_reason, calls_in(required)) == ("tool_calls", [("plan", ARGUMENTS)])
    request["tools"] = [tool("plan", {"properties": PROPERTIES | {"zip": {"enum": ["151"]}, "days": {}}})]
    assert chats.create(**request, tool_choice="required").choices[0].finish_reason == "length"


@pytest.mark.parametrize("name", ["qwen3_coder", "deepseek_v32", "deepseek_v3", "kimi_k2"])
def test_a_call_that_the_model_begins_by_itself_is_held_to_the_grammar(name, tmp_path):
    """Qwen3-Coder leaves out its first tag, DeepSeek-V3.2 has a token that runs past it, and the rest write no JSON."""
    head = CALLS[name].split(JSON)[0]
    pieces = {
        "qwen3_coder": ["<function", "=plan>", "oops"],
        "deepseek_v32": ["<｜DSML｜function_calls", ">\n", "oops"],
    }.get(name, [*cut(head), "oops"])
    write_tokenizer(tmp_path, TEMPLATE.replace("SIGNS", CALLS[name]), pieces)
    write_successors(tmp_path, [[ord("?"), *range(OTHER_END + 1, OTHER_END + 1 + len(pieces)), END]])
    tools = [tool("plan", {}, strict=name not in WITH_JSON)]
    body = {"messages": ASK, "tools": tools, "temperature": 0, "max_tokens": 200, "parallel_tool_calls": False}
    with Server(tmp_path, *FLAGS) as server:
        (choice,) = server.post("/v1/chat/completions", body | {"logit_bias": {ord("{"): 1, ord("}"): 2}})["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "plan", "arguments": "{}"}


def test_the_grammar_alone_makes_good_calls(served):
    _, _, chats = served
    request = {"model": "m", "messages": ASK, "tools": [CLOCK, TRIP], **WILD}
    request["extra_body"] = {"chat_template_kwargs": {"ending": "</think>"}}
    named = {"type": "function", "function": {"name": "trip"}}
    for choice in chats.create(**request, tool_choice=named).choices:
        ((name, arguments),) = calls_in(choice)
        assert (name, choice.finish_reason, choice.message.content) == ("trip", "stop", None)
        Trip.model_validate(arguments, strict=True)

    request |= {"tools": [CLOCK], "tool_choice": "required", "n": 12, "max_tokens": 300}
    for parallel in True, False:
        choices = chats.create(**request, parallel_tool_calls=parallel).choices
        choices = [choice for choice in choices if not parallel or choice.finish_reason != "length"]
        assert all(call == ("clock", {}) for choice in choices for call in calls_in(choice))
        assert {(choice.finish_reason, choice.message.content) for choice in choices} == {("tool_calls", None)}
        assert any(len(calls_in(choice)) > 1 for choice in choices) == parallel


def test_lengths_of_strings_are_enforced(served):
    _, _, chats = served
    request = {"model": "m", "messages": ASK, "tool_choice": "required", "parallel_tool_calls": False, **WILD, "n": 1}
    request["extra_body"] = {"chat_template_kwargs": {"ending": "</think>"}}

    def choice_for(bounds, max_tokens):
        parameters = {
            "properties": {"a": {"type": "string", **bounds}},
            "required": ["a"],
            "additionalProperties": False,
        }
        return chats.create(**request | {"max_tokens": max_tokens}, tools=[tool("f", parameters, strict=True)]).choices[
            0
        ]

    for least, most in (2, 2), (10, 40):
        ((_, arguments),) = calls_in(choice_for({"minLength": least, "maxLength": most}, 900))
        assert least <= len(arguments["a"]) <= most
    for bounds in {"minLength": 10, "maxLength": 500}, {"maxLength": 100000}, {"minLength": 200}:
        assert choice_for(bounds, 220).message.tool_calls[0].function.name == "f"


def test_types_are_found_in_branches_and_behind_pointers(served):
    _, _, chats = served
    string = {"type": "string"}
    branch = {"properties": {"zip": string, "days": {"type": "integer"}}}
    pointed = {"a/~": {"anyOf": [{"type": "null"}, string]}, "zip": {"$ref": "#/properties/a~1~0/anyOf/1"}}
    for parameters in *({keyword: [{}, branch]} for keyword in ("allOf", "anyOf", "oneOf")), {"properties": pointed}:
        reply = chats.create(model="m", messages=ASK, tools=[tool("plan", parameters)], temperature=0, max_tokens=50)
        assert calls_in(reply.choices[0]) == [("plan", ARGUMENTS)]


def test_quoted_tags_stay_text_with_and_without_a_grammar(tmp_path):
    prose = "It writes `<function=save>`, as in\n<function=NAME> here."
    content = '<config>\n  <parameter name="hot">true</parameter>\n  <x/>\n</config>\n'
    pieces = [
        *["It writes `<function", "=save>`, as in\n", "<function", "=NAME> here."],
        "\n<function=save>",
        f"\n<parameter=content>\n{content}\n</parameter>",
        '\n<parameter=list>\n["a</parameter>b"]\n</parameter>',
        "\n</function>\n</tool_call>",
    ]
    write_tokenizer(tmp_path, TEMPLATE.replace("SIGNS", CALLS["qwen3_coder"]), pieces)
    script = [*range(OTHER_END + 1, OTHER_END + 1 + len(pieces)), END]
    write_successors(tmp_path, [[ord("?"), *script]])
    parameters = {"properties": {"content": {"type": "string"}, "list": {"type": "array"}}}
    with Server(tmp_path, *FLAGS) as server:
        for strict in False, True:
            body = {"messages": ASK, "tools": [tool("save", parameters, strict=strict)], "temperature": 0}
            (choice,) = server.post("/v1/chat/completions", body | {"max_tokens": 50, "parallel_tool_calls": False})[
                "choices"
            ]
            (call,) = choice["message"]["tool_calls"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (prose, "tool_calls")
            assert json.loads(call["function"]["arguments"]) == {"content": content, "list": ["a</parameter>b"]}


@pytest.mark.parametrize("served", ["qwen3_coder"], indirect=True)
def test_what_tags_cannot_express_is_refused(served):
    _, _, chats = served
    request = {"model": "m", "messages": ASK, "tool_choice": "required", "max_tokens": 1}
    pattern = {"properties": {"a": {"type": "string", "pattern": "x"}}}
    chats.create(**request, tools=[tool("f", pattern)])
    wide = {"properties": {str(i): {"$ref": "#/$defs/A"} for i in range(200)}, "$defs": {"A": {"const": "a" * 50000}}}
    others = {"type": "string", "allOf": [True] * 3000}
    repeated = {"required": [str(i) for i in range(1500)], "additionalProperties": others}
    for bad, complaint in [
        (tool("f", pattern, strict=True), "`pattern` in `f`"),
        (tool("f", {"properties": {"a<b": {}}}), "cannot spell the name `a<b`"),
        (tool("f", wide), "too costly"),
        (tool("f", {"properties": {"a": {"enum": ["123", 5]}}}, strict=True), "`enum` in `f`"),
        (tool("f", {"properties": {"a": {"minLength": 9}}}, strict=True), "`minLength` in `f`"),
        (tool("f", repeated), "too costly"),
    ]:
        with pytest.raises(openai.BadRequestError, match=complaint):
            chats.create(**request, tools=[bad])
