"""Prompts that are found in the cache get the logprobs of those that are computed, across switches too."""

import contextlib
import itertools
import random
import statistics

import pytest
from checkpoints import write_checkpoint
from parity import Judge, Reply
from serving import Server, run, strict_json

COMPLETIONS = "/v1/completions"
FLAGS = ["--max-model-len", 8192, "--kv-cache-tokens", 32768, "--layout", "tp"]
SAMPLES = 4
# For the median over a reply, which a flipped expert does not move.
TOLERANCE = 0.02


def random_prompt(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def sampled(prompt, **fields):
    return {"prompt": prompt, "max_tokens": 24, "ignore_eos": True, "logprobs": 0, "return_token_ids": True} | fields


def metric(server, name):
    _, metrics = server.exchange("GET", "/metrics")
    (line,) = (line for line in metrics.splitlines() if line.startswith(name.encode()))
    return float(line.split()[-1])


def cached_tokens(server):
    return metric(server, "vllm:prefix_cache_hits_total")


@pytest.fixture(scope="module")
def uncached(dummy_model):
    with Server(*dummy_model, *FLAGS, "--no-enable-prefix-caching") as server:
        yield server


def error_of(uncached, prompt, tokens, logprobs):
    scored = uncached.post(COMPLETIONS, {"prompt": prompt + tokens, "max_tokens": 0, "echo": True, "logprobs": 0})
    expected = scored["choices"][0]["logprobs"]["token_logprobs"][len(prompt) :]
    return statistics.median(abs(a - b) for a, b in zip(logprobs, expected, strict=True))


def test_the_flag_turns_it_off(uncached):
    for _ in range(2):
        uncached.post(COMPLETIONS, sampled(random_prompt(0, 70), n=SAMPLES))
    assert cached_tokens(uncached) == 0


def test_other_tokens_in_one_page_are_far_outside_the_tolerance(uncached):
    prompt = random_prompt(0, 70)
    (choice,) = uncached.post(COMPLETIONS, sampled(prompt, seed=1))["choices"]
    wrong = random_prompt(1, 16) + prompt[16:]
    assert error_of(uncached, wrong, choice["token_ids"], choice["logprobs"]["token_logprobs"]) > 2 * TOLERANCE


@pytest.mark.parametrize("mode", ["paused", "rolling"])
def test_samples_and_turns_share_their_prefixes_across_switches(dummy_model, uncached, mode):
    with Server(*dummy_model, *FLAGS, "--switch-mode", mode) as server:
        prompt = random_prompt(0, 70)
        found = 0
        for turn, layout in enumerate(["tp", "ep", "tp", "ep"]):
            server.post("/layout", {"layout": layout})
            before = cached_tokens(server)
            choices = server.post(COMPLETIONS, sampled(prompt, n=SAMPLES, seed=turn))["choices"]
            assert cached_tokens(server) - before == found + (SAMPLES - 1) * ((len(prompt) - 1) // 16 * 16)
            for choice in choices:
                assert error_of(uncached, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]) < TOLERANCE
            prompt += choices[turn]["token_ids"]
            found = len(prompt) // 16 * 16
            prompt += random_prompt(turn, 8)


@pytest.mark.parametrize("mode", ["paused", "rolling"])
def test_live_samples_keep_their_logprobs_across_switches(dummy_model, uncached, mode):
    prompt = random_prompt(0, 70)
    request = sampled(prompt, n=SAMPLES, seed=1, max_tokens=8000, return_layout=True)
    with (
        Server(*dummy_model, *FLAGS, "--switch-mode", mode) as server,
        contextlib.closing(server.stream(COMPLETIONS, request)) as stream,
    ):
        tokens, logprobs = [], []
        last_sample = (chunk["choices"][0] for chunk in stream if chunk["choices"][0]["index"] == SAMPLES - 1)
        for layout in ["tp", "ep", "tp"]:
            server.post("/layout", {"layout": layout})
            in_layout = 0
            while in_layout < 24:
                choice = next(last_sample)
                tokens += choice["token_ids"]
                logprobs += choice["logprobs"]["token_logprobs"]
                in_layout += choice["layouts"].count(layout)
        assert cached_tokens(server) == (SAMPLES - 1) * 64
    assert error_of(uncached, prompt, tokens, logprobs) < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
def test_a_chats_second_turn_starts_from_a_snapshot_of_the_first(family, tmp_path):
    model = write_checkpoint(tmp_path, family)
    flags = ["--device", "cpu", "--ranks", 2, "--layout", "tp", "--max-model-len", 256, "--kv-cache-tokens", 8192]
    replies = {}
    with Server(model, *flags, "--max-num-seqs", 32, "--max-num-batched-tokens", 48) as server:
        for seed, layouts in enumerate(itertools.product(["tp", "ep"], repeat=2)):
            prompt = random_prompt(seed, 45)
            server.post("/layout", {"layout": layouts[0]})
            (first,) = server.post(COMPLETIONS, sampled(prompt, seed=seed))["choices"]
            server.post("/layout", {"layout": layouts[1]})
            # One template keeps the whole reply. Another rewrites it, and the prompt's last tokens too.
            for kept, found in [(prompt + first["token_ids"], 64), (prompt[:-5], 32)]:
                turn = kept + random_prompt(10 + seed, 5)
                before = cached_tokens(server)
                (choice,) = server.post(COMPLETIONS, sampled(turn, seed=seed))["choices"]
                assert cached_tokens(server) - before == found
                replies.setdefault(layouts, []).append((turn, choice))
        assert metric(server, "moebius:states_used") == 0
        assert metric(server, "moebius:states_cached") >= 2

    # Prompts that are found have no logprobs, so only the replies are judged.
    judge = Judge(model)
    for layouts, turns in replies.items():
        wholes = [Reply(len(turn), (*turn, *choice["token_ids"]), [], []) for turn, choice in turns]
        logprobs = [
            truth[: len(turn) - 1] + choice["logprobs"]["token_logprobs"]
            for (turn, choice), truth in zip(turns, judge.fp32.logprobs(wholes), strict=True)
        ]
        assert not judge.failures(" then ".join(layouts), wholes, logprobs)


def test_the_benchmark_counts_what_sharing_saves(dummy_model):
    case = ["--prompts", 4, "--samples", 8, "--prompt-tokens", 128, "--rounds", 1]
    result = run("bench", "prefix", *dummy_model, "--max-model-len", 256, "--kv-cache-tokens", 16384, *case, "--json")
    assert result.returncode == 0, result.stderr
    report = strict_json(result.stdout.encode())
    rows = {(row["system"], row["prompts"], row["cache"]): row for row in report["cases"]}
    assert len(rows) == 8
    for (_, prompts, cache), row in rows.items():
        shares = (prompts, cache) == ("shared", "on")
        assert row["prefilled_tokens"] == (4 * (128 + 7 * 16) if shares else 32 * 128)
        assert (row["pages_per_request"] < 3) == shares
    assert all(min(row["step_seconds"], row["to_ep_seconds"], row["to_tp_seconds"]) > 0 for row in report["planning"])


def test_the_benchmark_refuses_more_prompts_than_memory_holds(dummy_model):
    result = run("bench", "prefix", *dummy_model, "--prompts", 1024, "--samples", 1024)
    assert result.returncode != 0
    assert "lower --prompts" in result.stderr.splitlines()[-1]
