"""What families' templates and replies need beyond what transformers gives them."""

import json

import pytest
from serving import Server
from small_models import END, OTHER_END, write_successors, write_tokenizer

FLAGS = ["--device", "cpu", "--ranks", 1, "--max-model-len", 1024, "--kv-cache-tokens", 1024]
USER = {"role": "user", "content": "?"}
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}

# Hy3's markers have a suffix, which its template adds to them, and its effort is its only switch.
HY3 = (
    "{# </think{}> <tool_sep{}> tools #}{% set suffix = ':opensource' %}{{ reasoning_effort or 'no_think' }}"
    "{{ '<think{}>'.format(suffix) if reasoning_effort in ['low', 'high'] }}"
)
HY3_REPLY = [
    "Hm.",
    "</think:opensource>",
    "<tool_calls:opensource>",
    "\n<tool_call:opensource>f",
    "<tool_sep:opensource>",
]
HY3_REPLY += ["\n<arg_key:opensource>a</arg_key:opensource>\n<arg_value:opensource>1", "</arg_value:opensource>"]
HY3_REPLY += ["\n</tool_call:opensource>\n", "</tool_calls:opensource>"]


def prompt_of(server, **fields):
    return server.post("/detokenize", server.post("/tokenize", {"messages": [USER]} | fields))["prompt"]


@pytest.mark.parametrize("by_name", [False, True])
def test_markers_come_from_the_template_or_the_vocabulary(by_name, tmp_path):
    pieces = [*HY3_REPLY, "<think:opensource>"]
    template = "{# tools #}<think:opensource>" if by_name else HY3
    write_tokenizer(tmp_path, template, pieces, [piece for piece in pieces if piece.startswith("<")])
    ids = range(OTHER_END + 1, OTHER_END + 1 + len(pieces))
    write_successors(tmp_path, [[ids[-1], *ids[:-1], END]])
    flags = ["--reasoning-parser", "hy_v3", "--tool-call-parser", "hy_v3"] if by_name else []
    with Server(tmp_path, *FLAGS, *flags) as server:
        request = {"messages": [USER], "tools": [{"function": {"name": "f"}}], "temperature": 0, "max_tokens": 20}
        message = server.post("/v1/chat/completions", request | {"enable_thinking": True})["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm.", None)
        assert message["tool_calls"][0]["function"] == CALL["function"]
        if not by_name:
            assert prompt_of(server, reasoning_effort="none") == "no_think"
            assert prompt_of(server, chat_template_kwargs={"enable_thinking": True}) == "high<think:opensource>"


def test_kimi_sees_only_ids_of_its_own_form(tmp_path):
    template = "{# <|tool_calls_section_begin|> #}{% for message in messages %}{{ message.tool_call_id }} "
    write_tokenizer(tmp_path, template + "{% for call in message.tool_calls %}{{ call.id }} {% endfor %}{% endfor %}")
    calling = {"role": "assistant", "tool_calls": [CALL | {"id": "functions.f:7"}, CALL | {"id": "call_1"}]}
    results = [{"role": "tool", "tool_call_id": given} for given in ["call_1", "functions.f:7", "other"]]
    with Server(write_successors(tmp_path, []), *FLAGS) as server:
        ids = prompt_of(server, messages=[calling, *results]).split()
    assert ids == ["functions.f:7", "functions.f:1", "functions.f:1", "functions.f:7", "other"]


def test_late_instructions_are_the_users_if_the_template_takes_none(tmp_path):
    """As Qwen3.5's takes none."""
    refusal = "{{ raise_exception('too late') if message.role == 'system' and not loop.first }}"
    write_tokenizer(
        tmp_path, "{% for message in messages %}" + refusal + "{{ message.role ~ message.content }}{% endfor %}"
    )
    system, developer = ({"role": role, "content": "!"} for role in ("system", "developer"))
    with Server(write_successors(tmp_path, []), *FLAGS) as server:
        assert prompt_of(server, messages=[developer, USER, system, developer]) == "system!user?user!user!"
        counted = server.post("/v1/messages/count_tokens", {"messages": [USER, system]})
        assert counted["input_tokens"] == len("user?user!")


def test_late_instructions_keep_their_role_if_the_template_takes_them(agent):
    assert prompt_of(agent, messages=[USER, {"role": "system", "content": "!"}]) == "|user:?|system:!"


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Like V3's, its template shows calls only in a message with no content. Like V3.1's, it has `thinking`."""
    folder = tmp_path_factory.mktemp("deepseek")
    template = (
        "{% for message in messages %}|{% if message.content is none %}"
        "{{ message.tool_calls[0].function.name + message.tool_calls[0].function.arguments }}"
        "{% else %}{{ message.content }}{% endif %}{% endfor %}{{ thinking if thinking is defined }}"
    )
    write_tokenizer(folder, template)
    with Server(write_successors(folder, []), *FLAGS) as server:
        yield server


def test_calls_and_their_text_both_reach_the_prompt(deepseek):
    calling = {"role": "assistant", "tool_calls": [CALL]}
    assert prompt_of(deepseek, messages=[USER, calling]) == '|?|f{"a": 1}'
    assert prompt_of(deepseek, messages=[USER, calling | {"content": "So."}]) == '|?|So.|f{"a": 1}'


def test_the_switch_has_the_templates_name_for_it(deepseek):
    assert prompt_of(deepseek, chat_template_kwargs={"enable_thinking": True}) == "|?True"
    assert prompt_of(deepseek, enable_thinking=True, chat_template_kwargs={"enable_thinking": False}) == "|?False"
    assert prompt_of(deepseek, enable_thinking=True, chat_template_kwargs={"thinking": False}) == "|?False"


@pytest.mark.parametrize(
    "media",
    [
        *({"content": [{"type": kind, kind: {}}]} for kind in ["image_url", "input_audio", "video_url", "file"]),
        {"images": ["aGk="]},
        {"audio": {"id": "1"}},
    ],
)
def test_all_but_text_is_refused(deepseek, media):
    status, body = deepseek.request("POST", "/v1/chat/completions", {"messages": [USER | media]})
    assert (status, "no images, audio, video or files" in json.dumps(body)) == (400, True)
