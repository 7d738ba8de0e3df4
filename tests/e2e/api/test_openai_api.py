"""What the OpenAI routes answer to good requests."""

import contextlib
import json
import math

import pytest
from serving import Server
from small_models import AB, BEGIN, CD, END, HI, OTHER_END, PADDING, write_scripted_model

NOTHING_CACHED = {"prompt_tokens_details": {"cached_tokens": 0}}
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


def complete(server, prompt, **fields):
    return server.post(COMPLETIONS, {"prompt": prompt, "temperature": 0, **fields})["choices"][0]


def streamed(server, prompt, **fields):
    return [chunk["choices"][0] for chunk in server.stream(COMPLETIONS, {"prompt": prompt, "temperature": 0, **fields})]


def chat_request(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, **fields}


def sample(server, **fields):
    request = {"temperature": 1, "max_tokens": 24, "return_token_ids": True} | fields
    return complete(server, [1, 2, 3], **request)["token_ids"]


def test_models(scripted):
    (model,) = scripted.get("/v1/models?unused=1")["data"]
    assert (model["id"], model["object"], model["max_model_len"]) == ("scripted", "model", 8192)


@pytest.mark.parametrize("prompt", ["1", ["1"], [BEGIN, ord("1")], [[BEGIN, ord("1")]]])
def test_completion(scripted, prompt):
    reply = scripted.post(COMPLETIONS, {"model": "scripted", "prompt": prompt, "temperature": 0})
    assert (reply["object"], reply["model"]) == ("text_completion", "scripted")
    choice = {"index": 0, "text": "abcd", "logprobs": None, "finish_reason": "stop", "weight_version": "default"}
    assert reply["choices"] == [choice]
    assert reply["usage"] == {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5} | NOTHING_CACHED


def test_completion_has_sixteen_tokens_by_default(scripted):
    choice = complete(scripted, "x")
    assert (choice["text"], choice["finish_reason"]) == ("x" * 16, "length")


def test_stream_has_a_chunk_for_each_token_and_then_usage(scripted):
    request = chat_request("1", stream_options={"include_usage": True})
    *chunks, last = scripted.stream(CHAT, request)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas == [{"role": "assistant", "content": "ab"}, {"content": "cd"}, {"content": ""}]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, "stop"]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(last["id"], "chat.completion.chunk")}


def test_continuous_usage(scripted):
    request = chat_request("1", stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert [chunk["usage"]["completion_tokens"] for chunk in scripted.stream(CHAT, request)] == [1, 2, 3, 3]


def test_chat_prompt_has_one_begin_token_and_joins_text_parts(scripted):
    parts = [{"type": "text", "text": "é"}, {"type": "text", "text": "2"}]
    reply = scripted.post(CHAT, chat_request(parts, return_token_ids=True, chat_template_kwargs={"preamble": "#"}))
    assert reply["prompt_token_ids"] == [BEGIN, *"#user:é\n2".encode()]
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Hi!"}


def test_max_completion_tokens_outranks_max_tokens(scripted):
    reply = scripted.post(CHAT, chat_request("x", max_completion_tokens=2, max_tokens=5))
    assert reply["choices"][0]["message"]["content"] == "xx"


def test_chat_without_a_limit_fills_the_context(scripted):
    reply = scripted.post(CHAT, chat_request("x" * 8180))
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (8192, "length")


@pytest.mark.parametrize(("prompt", "tokens"), [("1", [AB, CD, END]), ("2", [HI, ord("!"), OTHER_END])])
def test_either_end_token_ends_a_reply_unless_ignored(scripted, prompt, tokens):
    assert complete(scripted, prompt, return_token_ids=True)["token_ids"] == tokens
    choice = complete(scripted, prompt, return_token_ids=True, ignore_eos=True, max_tokens=4)
    assert (choice["token_ids"], choice["finish_reason"]) == ([*tokens, ord("x")], "length")


def test_special_tokens_are_hidden_unless_asked_for(scripted):
    assert complete(scripted, "1", ignore_eos=True, max_tokens=4)["text"] == "abcdx"
    assert complete(scripted, "1", ignore_eos=True, max_tokens=4, skip_special_tokens=False)["text"] == "abcd</s>x"


def test_stop_token_is_counted_but_not_shown(scripted):
    choice = complete(scripted, "1", stop_token_ids=[CD], ignore_eos=True, return_token_ids=True)
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("ab", [AB, CD], "stop")


def test_no_part_of_a_stop_string_is_sent(scripted):
    chunks = streamed(scripted, "1", stop="bc")
    assert [(chunk["text"], chunk["finish_reason"]) for chunk in chunks] == [("a", None), ("", "stop")]
    assert complete(scripted, "1", stop=["zz", "bc"])["text"] == "a"


def test_only_what_may_become_a_stop_string_is_held_back(scripted):
    assert streamed(scripted, "2", stop="ZZZZZZZZ")[0]["text"] == "Hi"
    assert [chunk["text"] for chunk in streamed(scripted, "1", stop="dZ", max_tokens=2)] == ["ab", "cd"]


def test_split_character_is_sent_whole(scripted):
    assert [chunk["text"] for chunk in streamed(scripted, "3")] == ["", "", "€", ""]
    entries = scripted.post(CHAT, chat_request("3", logprobs=True))["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == "€".encode()


def test_odd_bytes_make_valid_json(scripted):
    assert complete(scripted, "4", logprobs=20)["text"] == "\ufffdHi!"
    assert complete(scripted, "3", max_tokens=2)["text"] == "\ufffd"
    assert complete(scripted, "6", logprobs=20)["text"] == '"\\\n\x01'


def test_padding_ids_are_accepted_and_decode_to_nothing(scripted):
    assert complete(scripted, [PADDING], echo=True)["text"] == "Hi!"
    assert complete(scripted, "5")["text"] == "Hi!"


def test_logprobs_are_the_models_own_whatever_the_sampling(scripted):
    request = chat_request("1", temperature=0.01, top_p=0.3, logprobs=True, top_logprobs=5)
    entry = scripted.post(CHAT, request)["choices"][0]["logprobs"]["content"][0]
    best, *others = entry.pop("top_logprobs")
    assert best == entry
    assert (entry["token"], entry["logprob"]) == ("ab", pytest.approx(0, abs=1e-4))
    # The successor's logit is a one-hot vector after RMSNorm, rounded to BF16, and every other logit is 0.
    assert [other["logprob"] for other in others] == [pytest.approx(-math.sqrt(320), rel=2**-8)] * 4


def test_echo_scores_the_prompt(scripted):
    choice = complete(scripted, "é1ab", echo=True, logprobs=1, max_tokens=1, add_special_tokens=False)
    scores = choice["logprobs"]
    assert (choice["text"], scores["tokens"]) == ("é1abcd", ["\ufffd", "\ufffd", "1", "ab", "cd"])
    assert scores["text_offset"] == [0, 1, 1, 2, 4]
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    assert [logprob > -1 for logprob in scores["token_logprobs"][1:]] == [False, False, True, True]
    assert list(scores["top_logprobs"][2]) == ["x", "1"]
    assert scores["top_logprobs"][3] == {"ab": scores["token_logprobs"][3]}


def test_a_begin_token_that_is_not_echoed_moves_no_offset(scripted):
    choice = complete(scripted, "z1", echo=True, logprobs=0, max_tokens=1)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("z1ab", [0, 0, 1, 2])


@pytest.mark.parametrize("prompt", [[AB], [ord("1"), AB, CD]])
def test_echo_with_no_new_tokens(scripted, prompt):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 0, "return_tokens_as_token_ids": True}
    choice = complete(scripted, prompt, **fields)
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in prompt]
    assert streamed(scripted, prompt, **fields) == [choice]


def test_streamed_logprobs_join_to_the_whole_replys(scripted):
    chunks = streamed(scripted, "x1", echo=True, logprobs=2)
    for name, whole in complete(scripted, "x1", echo=True, logprobs=2)["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["logprobs"][name]] == whole


def test_nulls_unknown_fields_and_neutral_values_change_nothing(scripted):
    neutral = {"n": 1, "best_of": 1.0, "presence_penalty": 0.0, "repetition_penalty": 1, "logit_bias": {}, "tools": []}
    nulls = dict.fromkeys(["model", "stop", "logprobs", "seed", "max_tokens", "stream", "stream_options", "suffix"])
    assert complete(scripted, "1", top_k=-1, nonesuch="x", **neutral, **nulls)["text"] == "abcd"


def test_seed_repeats_a_sample_and_its_absence_does_not(dummy_server):
    assert sample(dummy_server, seed=-7) == sample(dummy_server, seed=-7) != sample(dummy_server, seed=2**64 - 1)
    assert sample(dummy_server) != sample(dummy_server)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}, {"min_p": 1}])
def test_top_k_top_p_and_min_p_narrow_the_choice(dummy_server, narrow):
    scores = complete(dummy_server, [1, 2, 3], temperature=2, logprobs=1, **narrow)["logprobs"]
    assert scores["token_logprobs"] == [max(top.values()) for top in scores["top_logprobs"]]


def test_model_without_a_tokenizer_streams_ids(dummy_server):
    chunks = streamed(dummy_server, [1, 2, 3], max_tokens=5, logprobs=0, return_token_ids=True)
    assert [chunk["text"] for chunk in chunks] == [""] * 5
    assert chunks[0]["prompt_token_ids"] == [1, 2, 3]
    assert all(chunk["logprobs"]["tokens"] == [f"token_id:{chunk['token_ids'][0]}"] for chunk in chunks)


def test_samples_differ_repeat_and_each_finish(scripted):
    wild = {"temperature": 100, "seed": 1, "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}

    def samples():
        request = {"prompt": [1, 2, 3], "n": 4, **wild}
        *chunks, last = scripted.stream(COMPLETIONS, request | {"stream_options": {"include_usage": True}})
        choices = [chunk["choices"][0] for chunk in chunks]
        assert sorted(choice["index"] for choice in choices if choice["finish_reason"]) == [0, 1, 2, 3]
        assert last["usage"] == {"prompt_tokens": 3, "completion_tokens": 96, "total_tokens": 99} | NOTHING_CACHED
        return [[choice["token_ids"][0] for choice in choices if choice["index"] == index] for index in range(4)]

    first = samples()
    assert len(set(map(tuple, first))) == 4
    assert samples() == first
    assert sample(scripted, **wild) == first[0]


def test_batch_has_each_prompts_samples_in_order(scripted):
    reply = scripted.post(COMPLETIONS, {"prompt": ["x1", [ord("2")]], "n": 2, "temperature": 0, "echo": True})
    texts = [(choice["index"], choice["text"]) for choice in reply["choices"]]
    assert texts == [(0, "x1abcd"), (1, "x1abcd"), (2, "2Hi!"), (3, "2Hi!")]
    assert reply["usage"] == {"prompt_tokens": 4, "completion_tokens": 12, "total_tokens": 16} | NOTHING_CACHED


def test_a_stop_string_ends_only_its_own_choice(scripted):
    request = {"prompt": ["1", "x"], "stop": "b", "temperature": 0, "ignore_eos": True, "max_tokens": 40}
    choices = scripted.post(COMPLETIONS, request)["choices"]
    assert [(choice["text"], choice["finish_reason"]) for choice in choices] == [("a", "stop"), ("x" * 40, "length")]
    scripted.wait_until_idle()


def test_leaving_cancels_every_guided_choice(scripted):
    before = scripted.wait_until_idle()["generated_tokens"]
    request = {"prompt": "x", "guided_regex": "x+y", "n": 2, "temperature": 0, "max_tokens": 8000}
    with contextlib.closing(scripted.stream(COMPLETIONS, request)) as chunks:
        assert next(chunks)["choices"][0]["text"] == "x"
    assert scripted.wait_until_idle()["generated_tokens"] - before < 8000


def test_batch_is_scored_as_lm_eval_asks(scripted):
    prompts = [[ord("1"), AB, CD], [ord("2"), HI]]
    request = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
    for prompt, choice in zip(prompts, scripted.post(COMPLETIONS, request)["choices"], strict=True):
        scores = choice["logprobs"]
        assert len(scores["token_logprobs"]) == len(prompt) + 1
        assert scores["token_logprobs"][1:] == [max(top.values()) for top in scores["top_logprobs"][1:]]


def test_stop_is_shown_if_asked_for(scripted):
    chunks = streamed(scripted, "1", stop="bc", include_stop_str_in_output=True)
    assert [chunk["text"] for chunk in chunks] == ["ab", "c"]
    assert complete(scripted, "1", stop_token_ids=[CD], include_stop_str_in_output=True)["text"] == "abcd"


def test_min_tokens_holds_back_end_tokens_and_stop_strings(scripted):
    tokens = complete(scripted, "1", min_tokens=3, max_tokens=4, return_token_ids=True)["token_ids"]
    assert tokens == [AB, CD, 0, ord("x")]
    assert complete(scripted, "x", min_tokens=4, stop="xx")["text"] == "xxx"


def test_logit_bias_steers_but_leaves_logprobs_raw(scripted):
    choice = complete(scripted, "1", logit_bias={str(HI): 100}, max_tokens=2, logprobs=0)
    assert choice["text"] == "HiHi"
    assert max(choice["logprobs"]["token_logprobs"]) < -10


def test_penalties(scripted):
    # "x" leads by 17.9, and the bias leaves it a lead of 2.9 over "y".
    def reply(prompt, **penalties):
        return complete(scripted, prompt, max_tokens=3, logit_bias={str(ord("y")): 15}, **penalties)["text"]

    assert reply("z") == reply("z", presence_penalty=2) == "xxx"
    assert reply("z", frequency_penalty=2) == "xxy"
    assert reply("z", frequency_penalty=1, presence_penalty=2) == "xyx"
    assert reply("x", frequency_penalty=1, presence_penalty=2)[0] == "x"
    assert reply("x", repetition_penalty=1.5)[0] == "y"


def test_generation_config_gives_the_defaults(tmp_path):
    write_scripted_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"temperature": 100, "top_k": 1, "max_new_tokens": 30}')
    with Server(tmp_path, "--device", "cpu", "--max-model-len", 64, "--kv-cache-tokens", 1024) as server:

        def reply(content, **fields):
            return server.post(CHAT, chat_request(content, temperature=None, **fields))["choices"][0]["message"]

        assert reply("x")["content"] == "x" * 30
        assert reply("x" * 50)["content"] == "x" * 8
        assert "xxxx" not in reply("x", top_k=0, seed=1)["content"]


def test_tokenize_and_detokenize(scripted):
    expected = {"count": 3, "max_model_len": 8192, "tokens": [BEGIN, AB, ord(" ")], "token_strs": ["<s>", "ab", "Ġ"]}
    assert scripted.post("/tokenize", {"prompt": "ab ", "return_token_strs": True}) == expected
    assert scripted.post("/tokenize", {"prompt": "x" * 9000, "add_special_tokens": False})["count"] == 9000
    assert scripted.post("/tokenize", chat_request("ab"))["tokens"] == [BEGIN, *b"user:", AB]
    assert scripted.post("/detokenize", {"tokens": [BEGIN, AB, PADDING, 0xFF]}) == {"prompt": "<s>ab\ufffd"}
    assert scripted.request("POST", "/detokenize", {"tokens": [PADDING + 1]})[0] == 400


def test_reply_has_the_requests_id(scripted):
    with contextlib.closing(scripted.connect()) as connection:
        connection.request("POST", COMPLETIONS, b'{"prompt": "1"}', {"X-Request-Id": "mine"})
        assert json.load(connection.getresponse())["id"] == "cmpl-mine"
