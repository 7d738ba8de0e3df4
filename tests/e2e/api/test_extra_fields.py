"""vLLM's extra fields, and the newer fields of OpenAI's chats."""

import itertools
import json
import random

import pytest
from agent_model import ANSWER, CONTEXT, MODEL, shown_to_template, token_of
from serving import Server
from small_models import AB, END, write_successors, write_tokenizer

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]


def chat_body(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 40} | fields


def chat(server, text, **fields):
    return server.post(CHAT, chat_body(text, **fields))["choices"][0]["message"]


def sample(server, **fields):
    body = {"prompt": "y", "n": 12, "seed": 1, "temperature": 100, "max_tokens": 40, "return_token_ids": True}
    return [choice["token_ids"] for choice in server.post(COMPLETIONS, body | fields)["choices"]]


def test_allowed_token_ids(agent, dummy_server):
    for server in agent, dummy_server:
        assert set(itertools.chain(*sample(server, prompt=[1], allowed_token_ids=[5, 6, 300]))) == {5, 6, 300}
    assert chat(agent, "y", allowed_token_ids=[*b"bc", END], guided_regex="[a-b]{3}")["content"] == "bbb"
    status, reply = agent.request("POST", CHAT, chat_body("y", allowed_token_ids=[*b"c"], guided_regex="a"))
    assert (status, "`allowed_token_ids`" in reply["error"]["message"]) == (400, True)


def test_bad_words_are_never_completed_and_nothing_else_is_ruled_out(agent):
    dice = random.Random(4)
    for _ in range(4):
        words = ["".join(dice.choices("efg", k=dice.randint(2, 3))) for _ in range(2)]
        texts = sample(agent, allowed_token_ids=[*b"efg"], bad_words=words, n=200, max_tokens=3)
        triples = {bytes(tokens).decode() for tokens in texts}
        every = ("".join(letters) for letters in itertools.product("efg", repeat=3))
        assert triples == {triple for triple in every if not any(word in triple for word in words)}
    assert AB not in itertools.chain(*sample(agent, bad_words=["ab"], logit_bias={AB: 100}, temperature=0))


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}, {"guided_regex": "[A-Za-z.]+"}, {"bad_words": ["zz"]}])
@pytest.mark.parametrize("budget", [0, 1, 2, 7, 30])
def test_thinking_token_budget(agent, budget, fields):
    endless = {token_of("Need the "): -100, ord("x"): 5}
    body = chat_body("1", thinking_token_budget=budget, logit_bias=endless, max_tokens=budget + 3, n=3, **fields)
    for choice in agent.post(CHAT, body)["choices"]:
        assert (choice["message"].get("reasoning_content", ""), choice["message"]["content"]) == (
            "x" * budget,
            "Looking.",
        )


def test_budget_leaves_shorter_reasoning_and_plain_answers_alone(agent):
    for budget in -1, 1, 2**31 - 1:
        assert chat(agent, "3", thinking_token_budget=budget) == chat(agent, "3")
    assert chat(agent, "y", thinking_token_budget=0, max_tokens=9)["content"] == "x" * 9


def test_budget_closes_what_the_prompt_opened_with_a_marker_of_many_tokens(tmp_path):
    write_tokenizer(tmp_path, "{{ messages[0].content }}<think>")
    with Server(
        write_successors(tmp_path, []),
        "--device",
        "cpu",
        "--ranks",
        1,
        "--max-model-len",
        256,
        "--kv-cache-tokens",
        1024,
    ) as server:
        for budget in 0, 1, 9:
            message = chat(server, "y", thinking_token_budget=budget, max_tokens=budget + len("</think>") + 2)
            assert (message.get("reasoning_content", ""), message["content"]) == ("x" * budget, "xx")


def test_prompt_logprobs(agent):
    prompt = [ord("3"), token_of("<think>Done"), ord("y")]
    body = {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 2, "logprobs": 1, "temperature": 0}
    (choice,) = agent.post(COMPLETIONS, body)["choices"]
    nothing, likely, unlikely = choice["prompt_logprobs"]
    assert (nothing, len(likely), len(unlikely)) == (None, 2, 3)
    assert (likely[str(prompt[1])]["rank"], likely[str(prompt[1])]["decoded_token"]) == (1, "<think>Done")
    assert [entry["rank"] for entry in unlikely.values()] == [None, 1, 2]
    assert [len(top) for top in choice["logprobs"]["top_logprobs"]] == [1]

    echoed = agent.post(COMPLETIONS, body | {"echo": True})["choices"][0]["logprobs"]["token_logprobs"]
    assert echoed[1:3] == [likely[str(prompt[1])]["logprob"], unlikely[str(prompt[2])]["logprob"]]
    whole = agent.post(CHAT, chat_body("3", prompt_logprobs=0))["prompt_logprobs"]
    assert [int(token) for row in whole[1:] for token in row] == [*b"user:3"]
    chunks = agent.stream(CHAT, chat_body("3", prompt_logprobs=0, n=2))
    assert [chunk["prompt_logprobs"] for chunk in chunks if "prompt_logprobs" in chunk] == [whole]


def test_truncate_prompt_tokens(agent):
    body = {"prompt": "y" * 2 * CONTEXT + "wz3", "truncate_prompt_tokens": 3, "echo": True, "max_tokens": 1}
    assert agent.post(COMPLETIONS, body)["choices"][0]["text"] == "wz3<think>Done"
    reply = agent.post(CHAT, chat_body("y" * 2 * CONTEXT + "3", truncate_prompt_tokens=-1))
    assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"]) == (CONTEXT - 40, ANSWER)


def test_allowed_tools_keep_the_prompt_and_narrow_the_calls(agent):
    def called(cue, mode, tools):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
        fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "logit_bias": {ord("}"): 3}}
        assert shown_to_template(agent, CHAT, chat_body(cue, **fields))[1] == TOOLS
        return [call["function"]["name"] for call in chat(agent, cue, **fields, max_tokens=99).get("tool_calls", [])]

    assert called("1", "auto", TOOLS) == ["weather"]
    assert called("1", "auto", TOOLS[1:]) == ["clock"]
    assert called("1", "auto", []) == called("3", "auto", TOOLS[1:]) == []
    assert called("3", "required", TOOLS[1:]) == ["clock"]


def test_schema_is_lenient_unless_it_is_strict(agent):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
    form = {"type": "json_schema", "json_schema": {"name": "ones", "schema": schema}}
    closing = {ord(letter): 3 for letter in "1]"}
    assert json.loads(chat(agent, "y", response_format=form, logit_bias=closing)["content"]) == [1]
    form["json_schema"]["strict"] = True
    assert agent.request("POST", CHAT, chat_body("y", response_format=form))[0] == 400


def test_fields_that_ask_for_little(agent):
    for stop in "", [], [""]:
        assert chat(agent, "3", stop=stop, priority=-5, verbosity="low")["content"] == ANSWER
    assert chat(agent, "3", stop=["", "at"])["content"] == "Sunny "


def test_model_by_id(agent):
    for name in MODEL, MODEL.replace("/", "%2F"):
        assert agent.get(f"/v1/models/{name}")["id"] == MODEL
    for name in "other", "%", "%F", "%FF", "%zz":
        assert agent.request("GET", f"/v1/models/{name}")[1]["error"]["code"] == "model_not_found"
