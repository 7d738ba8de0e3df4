"""Flags of vLLM and SGLang that change replies, and so are honoured."""

import json

import pytest
from serving import Server, run
from small_models import END, OTHER_END, write_assistant, write_config, write_successors, write_tokenizer

FLAGS = ["--device", "cpu", "--ranks", 1, "--kv-cache-tokens", 1024]
CHAT = "/v1/chat/completions"


def complete(server, **fields):
    request = {"prompt": [1, 2, 3], "max_tokens": 8, "ignore_eos": True, "return_token_ids": True} | fields
    return server.post("/v1/completions", request)["choices"][0]


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 20} | fields


def prompt_of(server, **fields):
    return server.post("/detokenize", server.post("/tokenize", chat("?", **fields)))["prompt"]


def test_a_seed_repeats_the_series_of_replies_and_leaves_requests_their_own(dummy_model):
    def series(seed):
        with Server(*dummy_model, *FLAGS, "--random-seed", seed) as server:
            return [complete(server, temperature=50, **own)["token_ids"] for own in [{}, {}, {"seed": 1}]]

    first, again, other = series(7), series(7), series(8)
    assert first == again
    assert first[0] != first[1] and first[0] != other[0]
    assert first[2] == other[2]


def test_rope_scaling_is_that_override(dummy_model):
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}

    def outcome(*flags):
        with Server(*dummy_model, *FLAGS, *flags) as server:
            return server.get("/stats")["max_model_len"], complete(server, temperature=0, logprobs=1)["logprobs"]

    short = {"max_position_embeddings": 64}
    scaled = outcome("--hf-overrides", json.dumps(short), "--rope-scaling", json.dumps(yarn))
    assert scaled == outcome("--hf-overrides", json.dumps(short | {"rope_scaling": yarn}))
    assert scaled[0] == 256
    both = ["--hf-overrides", '{"rope_scaling": null}', "--rope-scaling", json.dumps(yarn)]
    assert "give only one" in run("serve", *dummy_model, "--port", 0, *both).stderr


def test_the_tokenizer_and_its_template_may_be_another_models(dummy_model, tmp_path):
    command = [*dummy_model, *FLAGS, "--tokenizer-path", tmp_path]
    assert "has no tokenizer.json" in run("serve", *command, "--port", 0).stderr
    write_tokenizer(tmp_path, "{{ greeting }} {{ name }}")
    defaults = ["--default-chat-template-kwargs", '{"greeting": "Hi"}', "--default-chat-template-kwargs.name", "you"]
    with Server(*command, *defaults) as server:
        assert prompt_of(server) == "Hi you"
        assert prompt_of(server, chat_template_kwargs={"name": "all"}) == "Hi all"


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ([], 2),
        (["--generation-config", "vllm"], 4),
        (["--generation-config", "other"], 3),
        (["--override-generation-config", '{"max_new_tokens": 1}'], 1),
    ],
)
def test_whose_sampling_defaults_apply(tmp_path, monkeypatch, flags, tokens):
    """The reply's fourth token is an end token only by the model's generation_config.json."""
    monkeypatch.chdir(tmp_path)
    write_tokenizer(tmp_path, "?")
    write_successors(tmp_path, [[*b"?xyz", OTHER_END]])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": OTHER_END, "max_new_tokens": 2}))
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "generation_config.json").write_text('{"max_new_tokens": 3}')
    with Server(tmp_path, *FLAGS, *flags) as server:
        reply = server.post(CHAT, chat("?", max_tokens=None))
        assert reply["usage"]["completion_tokens"] == tokens


def test_the_model_answers_to_each_name_and_replies_with_the_first(tmp_path):
    with Server(write_config(tmp_path), *FLAGS, "--load-format", "dummy", "--served-model-name", "a", "b/c") as server:
        assert [model["id"] for model in server.get("/v1/models")["data"]] == ["a", "b/c"]
        assert server.post("/v1/completions", {"model": "b/c", "prompt": [1]})["model"] == "a"
        assert server.request("POST", "/v1/completions", {"model": "c", "prompt": [1]})[0] == 404


def test_the_parser_that_appends_leaves_reasoning_in_the_content(tmp_path):
    with Server(write_assistant(tmp_path), *FLAGS, "--reasoning-parser", "minimax_m2_append_think") as server:
        request = chat("?", enable_thinking=True)  # so that the prompt has the opening marker
        message = server.post(CHAT, request)["choices"][0]["message"]
        assert message["content"].startswith("<think>\nLet me see.\n</think>") and not message.get("reasoning_content")
        deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(CHAT, request)]
        assert "".join(delta.get("content") or "" for delta in deltas) == message["content"]
        apart = server.post(CHAT, request | {"separate_reasoning": True})["choices"][0]["message"]
        assert apart["content"] == "Sunny"


@pytest.mark.parametrize(("parser", "agrees"), [("glm45", True), ("hermes", False)])
def test_a_named_parser_agrees_with_the_template_or_overrules_it_with_a_warning(tmp_path, parser, agrees):
    """GLM-4.7 spells calls as GLM-4.5 does, without the line breaks."""
    call = "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
    write_tokenizer(tmp_path, "{# tools <tool_call> </arg_key><arg_value> #}?", [call])
    write_successors(tmp_path, [[ord("?"), OTHER_END + 1, END]])
    with Server(tmp_path, *FLAGS, "--tool-call-parser", parser) as server:
        message = server.post(CHAT, chat("?", tools=[{"function": {"name": "f"}}]))["choices"][0]["message"]
        assert bool(message.get("tool_calls")) == agrees
        assert ("although the chat template spells calls as glm47" not in server.log) == agrees
