"""Drafts change no reply, with either engine's flags, in one process or several."""

import json

import pytest
from launching import MPIEXEC, Processes
from serving import Server, run
from speculation import draft_counters

# Two tokens, and so much noise that rounding flips none. About half of all drafts are right.
TOSSES = {"prompt": [1, 2, 3], "max_tokens": 60, "n": 3, "seed": 5, "temperature": 100, "top_k": 2}
TOSSES |= {"logit_bias": {"7": 100, "9": 100}, "return_token_ids": True}
FLAGS = ["--max-model-len", 256, "--kv-cache-tokens", 4096, "--enable-return-routed-experts"]
VLLM = ["--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})]
SGLANG = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", 4]


def tosses(server, **changes):
    return [choice["token_ids"] for choice in server.post("/v1/completions", TOSSES | changes)["choices"]]


@pytest.fixture(scope="module")
def expected(dummy_model):
    with Server(*dummy_model, *FLAGS) as server:
        assert draft_counters(server) == {}
        return [tosses(server), tosses(server, frequency_penalty=1), tosses(server, min_tokens=20, stop_token_ids=[9])]


@pytest.mark.parametrize(
    ("start", "flags"),
    [
        (Server, VLLM),
        pytest.param(
            lambda *flags: Processes(2, *flags),
            [*SGLANG, "--no-speculative-adaptive"],
            marks=pytest.mark.skipif(MPIEXEC is None, reason="needs MPICH's mpiexec"),
        ),
    ],
    ids=["vllm", "sglang"],
)
def test_replies_are_the_same_and_drafts_are_counted(dummy_model, expected, start, flags):
    with start(*dummy_model, *FLAGS, *flags) as server:
        for layout in ["tp", "ep"]:
            server.post("/layout", {"layout": layout})
            assert tosses(server) == expected[0]
            assert tosses(server, frequency_penalty=1) == expected[1]
            assert tosses(server, min_tokens=20, stop_token_ids=[9]) == expected[2]
        counts = draft_counters(server)
    by_position = [counts.pop(f"accepted_tokens_per_pos{position}") for position in range(3)]
    assert set(counts) == {"drafts", "draft_tokens", "accepted_tokens"}
    assert 0 < sum(by_position) == counts["accepted_tokens"] < counts["draft_tokens"] <= 3 * counts["drafts"]
    assert by_position == sorted(by_position, reverse=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--speculative-algorithm", "guess"], "there is no method 'guess'"),
        (["--speculative-config", '{"num_speculative_tokens": 0}'], "for num_speculative_tokens"),
        (["--speculative-config.rejection_sample_method", "synthetic"], "would change what is sampled"),
        (["--speculative-config", '{"prompt_lookup_min": 5, "prompt_lookup_max": 2}'], "lower prompt_lookup_min"),
    ],
)
def test_bad_settings_are_refused(dummy_model, flags, cause):
    result = run("serve", *dummy_model, "--port", 0, *flags)
    assert result.returncode != 0
    assert cause in result.stderr
