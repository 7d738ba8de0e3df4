"""A chat's reply is sorted rightly, and whatever a client was given, or has in its history, it may send."""

import contextlib
import json
import random

import pytest
from serving import Server
from small_models import END, OTHER_END, write_successors, write_tokenizer

CHAT = "/v1/chat/completions"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
STRICT_TOOLS = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]

# The prompt ends with the last message's text, whose last byte picks the script.
TEMPLATE = (
    "{# Replies have <think> and <tool_call>. #}{% if tools %}T{% endif %}"
    "{% for message in messages if message.role in ['user', 'assistant', 'tool'] %}|{{ message.role }}:"
    "{% if message.reasoning_content %}[{{ message.reasoning_content }}]{% endif %}"
    "{% for call in message.tool_calls %}{{ call.function.name }}(ARGUMENTS){% endfor %}"
    "{{ message.content }}{% endfor %}"
)
ANY_ARGUMENTS = (
    "{{ call.function.arguments if call.function.arguments is string else call.function.arguments | tojson }}"
)
ONLY_OBJECTS = "{% for name, value in call.function.arguments | items %}{{ name }}={{ value }}{% endfor %}"

# Tokens that straddle every boundary.
LONG_TOKENS = {
    "1": ["<think>", "Use f.", "<tool_call>\n", '{"name": "f", "arguments": {"ci', 'ty": "Oslo"}}\n', "</tool_call>"],
    "2": ["<think>Plan", ". Q:", " two", "</think>", "Four.", " Q", ": three"],
    "3": ["<tool_call>", '\n{"name": "f", "arguments": {"city": ', "Oslo}}", "\n</tool_call>"],
    "4": ['<tool_call>{"name": "f", "arguments": {city}}</tool_call>'],
    "5": ["<think>Try ", '<tool_call>{"name": "f"}</tool_call>', "\n</think>\n", "No."],
    "6": ["Use", " <tool_call>", " tags."],
    "7": [' <tool_call> {"arguments":\n\n{"a\\/\\u00e9":  [1e-7 ,{}]}', ' ,"name":"other"}'],
}
# Tokens as real tokenizers cut them, with which the engine runs ahead of the masks.
CALL_HEAD = ["<tool_call>", '\n{"', "name", '": "', "f", '", "', "arguments", '": {"', "city", '":']
SHORT_TOKENS = {
    "1": ["<think>", "So", "</think>", "Well", *CALL_HEAD, " Oslo", ' "', "Zürich", '"}}\n', "</tool_call>"]
}


@contextlib.contextmanager
def serving_scripts(folder, scripts, template):
    pieces = [piece for script in scripts.values() for piece in script if len(piece) > 1]
    write_tokenizer(folder, template, pieces)
    ids = {piece: OTHER_END + 1 + index for index, piece in enumerate(pieces)} | {"f": ord("f")}
    write_successors(folder, [[ord(cue), *map(ids.get, script), END] for cue, script in scripts.items()])
    with Server(folder, "--device", "cpu", "--ranks", 1, "--max-model-len", 1024, "--kv-cache-tokens", 8192) as server:
        yield server


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    template = TEMPLATE.replace("ARGUMENTS", ANY_ARGUMENTS)
    with serving_scripts(tmp_path_factory.mktemp("long"), LONG_TOKENS, template) as server:
        yield server


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    template = TEMPLATE.replace("ARGUMENTS", ONLY_OBJECTS) + "{% if opened %}<think>{% endif %}"
    with serving_scripts(tmp_path_factory.mktemp("short"), SHORT_TOKENS, template) as server:
        yield server


def user(text):
    return {"role": "user", "content": text}


def gather(chunks):
    """Joins a stream as clients do, keeping the calls' `index`."""
    message = {}
    for choice in (chunk["choices"][0] for chunk in chunks[:-1]):
        for name, value in choice["delta"].items():
            if name != "tool_calls":
                message[name] = message.get(name, "") + value
        for part in choice["delta"].get("tool_calls", []):
            if "id" in part:
                message.setdefault("tool_calls", []).append(part)
            else:
                message["tool_calls"][part["index"]]["function"]["arguments"] += part["function"]["arguments"]
    return {"choices": [choice | {"message": message}], "usage": chunks[-1]["usage"]}


def summary(reply):
    (choice,) = reply["choices"]
    message = choice["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
    reasoning_tokens = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    text = message.get("content") or ""
    return message.get("reasoning_content", ""), text, calls, choice["finish_reason"], reasoning_tokens


def both_replies(server, cue, **fields):
    body = {"messages": [user(cue)], "temperature": 0, "max_tokens": 40} | fields
    whole = server.post(CHAT, body)
    streamed = gather(list(server.stream(CHAT, body | {"stream_options": {"include_usage": True}})))
    assert summary(streamed) == summary(whole), body
    return whole, streamed


def ask(server, cue, **fields):
    """The reply's reasoning, text, calls, finish and count of reasoning tokens."""
    return summary(both_replies(server, cue, **fields)[0])


def prompt_of(server, messages, **fields):
    return bytes(server.post("/tokenize", {"messages": messages, **fields})["tokens"]).decode()


@pytest.mark.parametrize("model", ["long", "short"])
def test_any_reply_can_be_sent_back_and_whole_calls_have_json(request, model):
    server = request.getfixturevalue(model)
    dice = random.Random(1)
    seen = set()
    quote = OTHER_END + SHORT_TOKENS["1"].index(' "')  # leads the short script back to a valid call
    for seed in range(120):
        cue = dice.choice(list(LONG_TOKENS if model == "long" else SHORT_TOKENS))
        fields = {
            "tools": TOOLS,
            "seed": seed,
            "temperature": dice.choice([0, 1.8, 2.4]),
            "max_tokens": dice.choice([dice.randint(1, 20), 60]),
            "stop": dice.choice([None, None, None, "city", "rich", "}"]),
            "logit_bias": dice.choice([None, {ord("}"): 10, ord('"'): 10}, {ord("7"): 2, ord("}"): 3}, {quote: 8}]),
            "separate_reasoning": dice.random() < 0.8,
            "parallel_tool_calls": dice.random() < 0.8,
        }
        for reply in both_replies(server, cue, **fields):
            _, _, calls, finish, _ = summary(reply)
            seen.add((bool(calls), finish))
            if finish == "tool_calls":
                assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls), fields
            history = [user(cue), reply["choices"][0]["message"], {"role": "tool", "content": "7"}, user("a")]
            server.post(CHAT, {"messages": history, "tools": TOOLS, "max_tokens": 1})
    assert seen >= {(True, "tool_calls"), (True, "length"), (True, "stop"), (False, "length")}


@pytest.mark.parametrize("arguments", ['{"ci', "[1]", "null", " ", '{"a": 1e999}', '{"a":' * 99 + "1" + "}" * 99])
def test_arguments_that_are_no_object_reach_the_prompt_as_text(long, short, arguments):
    history = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
    assert prompt_of(long, history) == f"|assistant:f({arguments})"
    assert prompt_of(short, history) == f"|assistant:f(arguments={arguments})"


@pytest.mark.parametrize(
    "fields", [{"tools": TOOLS}, {"tools": STRICT_TOOLS}, {"tools": TOOLS, "parallel_tool_calls": False}]
)
def test_call_that_ends_open_reasoning(long, fields):
    assert ask(long, "1", **fields) == ("Use f.", "", [("f", '{"city": "Oslo"}')], "tool_calls", 2)


def test_required_call_may_end_open_reasoning_only_if_it_is_valid(long):
    other = [{"type": "function", "function": {"name": "g"}}]
    assert ask(long, "1", tools=TOOLS, tool_choice="required")[2:4] == ([("f", '{"city": "Oslo"}')], "tool_calls")
    assert ask(long, "1", tools=other, tool_choice="required")[2:4] == ([], "length")


def test_draft_of_a_call_is_reasoning_and_a_mention_is_text(long):
    assert ask(long, "5", tools=TOOLS) == ('Try <tool_call>{"name": "f"}</tool_call>', "No.", [], "stop", 3)
    assert ask(long, "1", tools=TOOLS, max_tokens=4)[2:] == ([], "length", 4)
    assert ask(long, "6", tools=TOOLS) == ("", "Use <tool_call> tags.", [], "stop", 0)


def test_stop_strings_look_at_the_answer(long):
    assert ask(long, "2", stop=["Q:"]) == ("Plan. Q: two", "Four. ", [], "stop", 4)
    assert ask(long, "2", stop=["Q:"], separate_reasoning=False)[1] == "<think>Plan. Q: two</think>Four. "
    assert ask(long, "2", stop=["Q:"], include_reasoning=False) == ("", "Four. ", [], "stop", 4)
    assert ask(long, "2", stop=["</think>"])[:4] == ("Plan. Q: two", "", [], "stop")
    completion = long.post("/v1/completions", {"prompt": "2", "temperature": 0, "stop": "Q:"})
    assert completion["choices"][0]["text"] == "<think>Plan. "


def test_arguments_are_held_to_json(long, short):
    closing = {"tools": TOOLS, "logit_bias": {ord("7"): 2, ord("}"): 3}, "parallel_tool_calls": False}
    assert ask(long, "3", **closing)[2] == [("f", '{"city": 7}')]
    assert ask(short, "1", **closing)[2] == [("f", '{"city":7}')]
    assert ask(long, "4", **closing, max_tokens=1)[1:3] == ("}", [])


def test_valid_call_is_left_as_the_model_spells_it(long):
    call = ("other", '{"a\\/\\u00e9":  [1e-7 ,{}]}')
    assert ask(long, "7", tools=TOOLS)[2:4] == ([call], "tool_calls")
    assert ask(long, "7", tools=TOOLS, ignore_eos=True, min_tokens=4, max_tokens=5)[1:4] == ("xx", [call], "length")


@pytest.mark.parametrize("answer", ["a", "\na", "\n\n\na\n"])
@pytest.mark.parametrize("bias", [0, 3])
def test_restricted_answer_keeps_its_first_newlines(short, answer, bias):
    fields = {"guided_choice": [answer], "logit_bias": {ord("\n"): bias}}
    assert ask(short, "1", **fields)[:4] == ("So", answer, [], "stop")


def test_tools_change_nothing_in_replies_that_call_none(short):
    body = {"messages": [user("a")], "n": 20, "seed": 1, "temperature": 9, "max_tokens": 30, "ignore_eos": True}
    body |= {"logit_bias": {OTHER_END + 1 + SHORT_TOKENS["1"].index("<tool_call>"): -100}, "return_token_ids": True}
    as_long = {"messages": [user("aa")]}  # a draw depends on its position, and tools add a token to the prompt
    plain, with_tools = (short.post(CHAT, body | fields)["choices"] for fields in (as_long, {"tools": TOOLS}))
    assert [choice["token_ids"] for choice in with_tools] == [choice["token_ids"] for choice in plain]


@pytest.mark.parametrize("value", ["9" * 400, "-0.0", "1E+308", r'"\ud800"', r'"\u0000"', "[" * 63 + "]" * 63])
def test_any_json_in_arguments_can_be_sent_back(long, value):
    call = {"function": {"name": "f", "arguments": f'{{"a": {value}}}'}}
    prompt = prompt_of(long, [{"role": "assistant", "tool_calls": [call]}])
    assert json.loads(prompt.removeprefix("|assistant:f(")[:-1]) == {"a": json.loads(value)}


def test_reasoning_tokens_add_up_over_choices(long):
    usage = long.post(CHAT, {"messages": [user("2")], "temperature": 0, "n": 3})["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]) == (24, {"reasoning_tokens": 12})


OLD_CALL = {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": '{"a":1}'}}
OLD_RESULT = {"role": "function", "name": "f", "content": "7"}


@pytest.mark.parametrize(
    ("message", "prompt"),
    [
        ({"role": "assistant", "thinking": "Hm", "content": "Yes"}, "|assistant:[Hm]Yes"),
        ({"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, "Yes"]}, "|assistant:[Hm]Yes"),
        ({"role": "assistant", "content": None, "refusal": "No"}, "|assistant:No"),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}, "|assistant:No"),
        (OLD_CALL, '|assistant:f({"a": 1})'),
        (OLD_RESULT, "|tool:7"),
        (OLD_RESULT | {"content": None}, "|tool:"),
    ],
)
def test_forms_that_the_template_does_not_know_become_ones_that_it_does(long, message, prompt):
    assert prompt_of(long, [message]) == prompt


def test_forms_and_settings_that_the_template_knows_go_to_it_as_they_are(tmp_path):
    template = (
        "{% for m in messages %}|{{ m.role }}:{{ m.content }},{{ m.thinking }},{{ m.refusal }},"
        "{% if m.function_call %}{{ m.function_call.name }}{{ m.function_call.arguments }}{% endif %}"
        "{{ m.tool_calls }}{% endfor %}{{ enable_thinking }}"
    )
    with serving_scripts(tmp_path, {}, template) as server:
        history = [{"role": "assistant", "thinking": "Hm", "refusal": "No"}, OLD_CALL, OLD_RESULT]
        assert prompt_of(server, history) == '|assistant:,Hm,No,|assistant:,,,f{"a":1}|function:7,,,'
        assert prompt_of(server, [{"role": "assistant", "reasoning_content": "Hm"}]) == "|assistant:,Hm,,"
        assert prompt_of(server, [user("a")], enable_thinking=False).endswith("False")
        assert prompt_of(server, [user("a")], enable_thinking=True).endswith("True")
        overruled = {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}
        assert prompt_of(server, [user("a")], **overruled).endswith("False")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
    ],
)
def test_reasoning_is_turned_off_unless_the_prompt_opens_it(short, fields):
    assert ask(short, "1", max_tokens=2)[0] == "So"
    assert ask(short, "1", max_tokens=2, **fields)[0] == ""
    status, reply = short.request(
        "POST", CHAT, {"messages": [user("1")], "chat_template_kwargs": {"opened": 1}} | fields
    )
    assert (status, reply["error"]["param"].split(".")[0]) == (400, *fields)
