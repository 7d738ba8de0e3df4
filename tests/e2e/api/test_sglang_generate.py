"""/generate, in SGLang's dialect."""

import contextlib
import random
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints import TINY, write_checkpoint
from parity import Reference, switching
from serving import Server, strict_json, wait_until
from sglang_client import generate, logprobs_of, request, routes_of
from small_models import AB, CD, END

GREEDY = {"temperature": 0}
PROMPT = list(range(5, 45))
LAYERS, CHOSEN = TINY["qwen3_moe"]["num_hidden_layers"], TINY["qwen3_moe"]["num_experts_per_tok"]


def test_a_reply_has_what_trainers_read(scripted):
    body = {"text": "1", "rid": "r", "sampling_params": GREEDY, "return_logprob": True, "lora_path": None, "new": 1}
    reply = scripted.post("/generate", body)
    meta = reply["meta_info"]
    assert (reply["text"], reply["output_ids"]) == ("abcd", [AB, CD, END])
    assert [entry[1:] for entry in meta["output_token_logprobs"]] == [[AB, None], [CD, None], [END, None]]
    assert meta["finish_reason"] == {"type": "stop", "matched": END}
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("r", 2, 3)
    assert (meta["cached_tokens"], meta["weight_version"]) == (0, "default")


@pytest.mark.parametrize(
    ("sampling", "text", "finish"),
    [
        ({"max_new_tokens": 1}, "ab", {"type": "length", "length": 1}),
        ({"max_tokens": 1}, "ab", {"type": "length", "length": 1}),
        ({"max_tokens": 1, "max_new_tokens": 2}, "abcd", {"type": "length", "length": 2}),
        ({"max_tokens": 2, "allowed_token_ids": [AB]}, "abab", {"type": "length", "length": 2}),
        ({"max_tokens": 1, "allowed_token_ids": [120, 121], "bad_words": ["x"]}, "y", {"type": "length", "length": 1}),
        ({"stop": ["bc"]}, "a", {"type": "stop", "matched": "bc"}),
        ({"stop": "bc", "no_stop_trim": True}, "abc", {"type": "stop", "matched": "bc"}),
        ({"stop_token_ids": [CD]}, "ab", {"type": "stop", "matched": CD}),
        ({"skip_special_tokens": False, "no_stop_trim": True}, "abcd</s>", {"type": "stop", "matched": END}),
        ({"ignore_eos": True, "max_new_tokens": 4}, "abcdx", {"type": "length", "length": 4}),
    ],
)
def test_where_a_reply_ends(scripted, sampling, text, finish):
    reply = scripted.post("/generate", {"input_ids": [ord("1")], "sampling_params": GREEDY | sampling})
    assert (reply["text"], reply["meta_info"]["finish_reason"]) == (text, finish)


def test_each_event_of_a_stream_has_all_so_far(scripted):
    chunks = list(scripted.stream("/generate", request([ord("x")], 300, **GREEDY) | {"logprob_start_len": -1}))
    counts = [chunk["meta_info"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(set(counts)) and counts[-1] == 300
    for chunk, count in zip(chunks, counts, strict=True):
        assert (chunk["text"], len(chunk["output_ids"]), len(logprobs_of(chunk))) == ("x" * count, count, count)
        assert (chunk["meta_info"]["finish_reason"] is None) == (count < 300)


def test_a_batch_gets_a_list(scripted):
    params = [GREEDY | {"n": 2, "max_new_tokens": 1}, GREEDY | {"n": 2}]
    replies = scripted.post("/generate", {"text": ["1", "2"], "rid": ["a", "b"], "sampling_params": params})
    assert [(reply["meta_info"]["id"], reply["text"]) for reply in replies] == [
        ("a_0", "ab"),
        ("a_1", "ab"),
        ("b_0", "Hi!"),
        ("b_1", "Hi!"),
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input_ids": None}, "`input_ids` or `text` is required"),
        ({"input_ids": [10**6]}, "`input_ids`"),
        ({"image_data": ["x.png"]}, "`image_data` is not supported"),
        ({"sampling_params": {"top_p": 2}}, "`sampling_params.top_p`"),
        ({"sampling_params": {"max_tokens": -1}}, "`sampling_params.max_tokens`"),
        ({"sampling_params": {"min_tokens": -1}}, "`sampling_params.min_tokens`"),
        ({"input_ids": [[1], [1]], "sampling_params": [{}, {"bad_words": ["x"]}]}, "bad_words` must be the same"),
        ({"return_sampling_mask": True}, "`return_sampling_mask` needs a `top_k`"),
        ({"sampling_logprobs_mode": "support"}, "needs `return_sampling_mask`"),
        ({"return_logprob": True, "logprobs_mode": "raw_logits"}, "`logprobs_mode` must be"),
        ({"return_logprob": True, "token_ids_logprob": [10**6]}, "`token_ids_logprob` must be a list of token ids"),
        ({"return_logprob": True, "token_ids_logprob": [1] * 1025}, "`token_ids_logprob` may have at most 1024"),
        ({"cache_salt": "x" * 257}, "`cache_salt`"),
        ({"sampling_params": [{}, {}]}, "one item for each"),
        ({"return_routed_experts": True}, "--enable-return-routed-experts"),
    ],
)
def test_what_cannot_be_done_is_named(scripted, fields, words):
    status, reply = scripted.request("POST", "/generate", {"input_ids": [1]} | fields)
    assert status == 400 and words in reply["error"]["message"]


def test_an_abort_returns_the_tokens_so_far_and_spares_others(scripted):
    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(scripted.send("POST", "/generate", request([ord("x")], 8000, **GREEDY) | {"rid": rid}))
            for rid in ("first", "second")
        )
        before = scripted.wait_for_layout(running=2)["steps"]
        wait_until(lambda: scripted.get("/layout")["steps"] > before + 3)
        scripted.post("/pause_generation", {"mode": "in_place"})
        stack.callback(scripted.post, "/continue_generation", {})

        scripted.post("/abort_request", {"rid": "first"})
        reply = strict_json(first.getresponse().read())
        assert reply["meta_info"]["finish_reason"]["type"] == "abort"
        assert reply["text"] == "x" * len(logprobs_of(reply)) != ""
        assert scripted.get("/v1/loads")["loads"][0]["num_running_reqs"] == 1

        late = stack.enter_context(scripted.send("POST", "/generate", request([1], 5)))
        scripted.wait_for_layout(waiting=1)
        scripted.post("/abort_request", {"abort_all": True})
        assert strict_json(second.getresponse().read())["meta_info"]["finish_reason"]["type"] == "abort"
        meta = strict_json(late.getresponse().read())["meta_info"]
        assert meta["finish_reason"] == {"type": "abort", "message": "Abort before prefill"}
        assert meta["output_token_logprobs"] == [] and "routed_experts" not in meta


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def model(folder):
    return Reference(folder, torch.float32).model.requires_grad_(False)


@pytest.fixture(scope="module")
def cramped(folder):
    """Its cache holds a few long replies at a time."""
    flags = ["--device", "cpu", "--layout", "tp", "--kv-cache-tokens", 768, "--enable-return-routed-experts"]
    with Server(folder, *flags) as server:
        yield server


def test_logprobs_come_after_the_temperature_and_before_the_cuts(cramped, model):
    reply = generate(cramped, PROMPT, 40, temperature=0.5, top_k=3, top_p=0.9, sampling_seed=1)
    tokens = torch.tensor(PROMPT + reply["output_ids"])
    logits = model(tokens[None]).logits[0, len(PROMPT) - 1 : -1]

    def error(logits):
        expected = logits.log_softmax(-1).gather(-1, tokens[len(PROMPT) :, None])[:, 0]
        return (torch.tensor(logprobs_of(reply)) - expected).abs().median()

    after_top_k = logits.masked_fill(logits < logits.topk(4).values[:, -1:], -torch.inf)
    assert error(logits / 0.5) < 0.04 < min(error(logits), error(after_top_k / 0.5))
    assert generate(cramped, PROMPT, 1, temperature=0.5, top_k=3, sampling_seed=1)["meta_info"]["cached_tokens"] == 32


def test_a_prompt_is_scored_from_where_it_is_asked(cramped, model):
    reply = cramped.post("/generate", request(PROMPT, 1, **GREEDY) | {"logprob_start_len": 10})
    first, *entries = reply["meta_info"]["input_token_logprobs"]
    assert first[:2] == [None, PROMPT[10]] and [token for _, token, _ in entries] == PROMPT[11:]
    expected = model(torch.tensor([PROMPT])).logits[0, 10:-1].log_softmax(-1)
    errors = [abs(logprob - row[token]) for (logprob, token, _), row in zip(entries, expected, strict=True)]
    assert statistics.median(errors) < 0.04


def test_routes_are_the_trainers_across_switches_preemption_and_shared_prefixes(cramped, model):
    prompts = [random.Random(index // 2).choices(range(1000), k=50) for index in range(8)]

    def ask(prompt):
        return cramped.post("/generate", request(prompt, 200) | {"return_routed_experts": True})

    before = cramped.get("/layout")
    with switching(cramped, statuses=[200, 409]), ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(ask, prompts))
    after = cramped.get("/layout")
    assert after["preemptions"] > before["preemptions"] and after["switches"] > before["switches"] + 2
    assert any(reply["meta_info"]["cached_tokens"] for reply in replies)

    for prompt, reply in zip(prompts, replies, strict=True):
        routers = model(torch.tensor([prompt + reply["output_ids"][:-1]]), output_router_logits=True).router_logits
        expected = torch.stack(routers, dim=1).topk(CHOSEN).indices.tolist()
        agreeing = [
            sum(ours == set(theirs) for ours, theirs in zip(row, true_row, strict=True))
            for row, true_row in zip(routes_of(reply, LAYERS, CHOSEN), expected, strict=True)
        ]
        # Rounding decides near ties. By chance, one set in 495 would agree.
        assert sum(agreeing) > 0.9 * LAYERS * len(expected)
        assert agreeing.count(0) <= 2
