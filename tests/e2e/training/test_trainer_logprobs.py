"""The kinds of logprobs, the kept tokens and named tokens, judged by the raw logprobs of every token."""

import base64
import itertools
import math
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from parity import switching
from serving import Server
from sglang_client import logprobs_of, request
from small_models import write_config

VOCABULARY = 320
PROMPT = list(range(5, 45))
EVERY_TOKEN = {"token_ids_logprob": list(range(VOCABULARY))}
CUTS = {"temperature": 0.7, "top_k": 60, "top_p": 0.6}
SLIME = {"custom_params": {"return_top_p_token_ids": True, "return_top_p_log_probs": True}}
TOKENS = "/inference/v1/generate"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def serve(folder, device, vocabulary, *flags):
    model = [write_config(folder, vocab_size=vocabulary), "--load-format", "dummy", "--device", device, "--ranks", 2]
    return Server(*model, "--max-model-len", 256, "--kv-cache-tokens", 8192, "--max-num-seqs", 32, *flags)


@pytest.fixture(scope="module", params=DEVICES)
def server(request, tmp_path_factory):
    flags = ["--logprobs-mode", "processed_logprobs", "--return-sampling-mask", "--no-enable-prefix-caching"]
    with serve(tmp_path_factory.mktemp("model"), request.param, VOCABULARY, "--layout", "tp", *flags) as started:
        yield started


def decoded(text, kind):
    return [value for (value,) in struct.iter_unpack(f"<{kind}", base64.b64decode(text))]


def by_token(entries):
    return {token: logprob for logprob, token, _ in entries}


def normalised(logits, temperature=1):
    total = math.log(sum(math.exp(logit / temperature) for logit in logits.values()))
    return {token: logit / temperature - total for token, logit in logits.items()}


def after_cuts(raw, temperature, top_k, top_p):
    """Likeliest first."""
    kept, mass = {}, 0
    for token, logprob in normalised({t: raw[t] for t in sorted(raw, key=raw.get)[::-1][:top_k]}, temperature).items():
        if mass < top_p:
            kept[token] = logprob
        mass += math.exp(logprob)
    return normalised(kept)


def generate(server, fields=None, **sampling):
    return server.post("/generate", request(PROMPT, 6, sampling_seed=1, **CUTS, **sampling) | (fields or {}))


@pytest.fixture(scope="module")
def truth(server):
    """The tokens that the seed gives, and each position's raw logprobs."""
    server.post("/layout", {"layout": "tp"})
    reply = generate(server, EVERY_TOKEN | {"logprobs_mode": "raw_logprobs", "top_logprobs_num": 20})
    rows = [by_token(row) for row in reply["meta_info"]["output_token_ids_logprobs"]]
    for row, top in zip(rows, map(by_token, reply["meta_info"]["output_top_logprobs"]), strict=True):
        assert {token: row[token] for token in top} == pytest.approx(top, abs=1e-4)
        assert row == pytest.approx(normalised(row), abs=1e-4)
    return reply["output_ids"], rows


def test_every_logprob_of_a_reply_is_of_the_kind_asked_for(server, truth):
    tokens, rows = truth
    kinds = {None: lambda raw: normalised(raw, 0.7), "processed_logprobs": lambda raw: after_cuts(raw, **CUTS)}
    for mode, convert in kinds.items():
        reply = generate(server, EVERY_TOKEN | {"logprobs_mode": mode, "top_logprobs_num": 5})
        meta = reply["meta_info"]
        assert reply["output_ids"] == tokens
        for i, expected in enumerate(map(convert, rows)):
            named, top = by_token(meta["output_token_ids_logprobs"][i]), by_token(meta["output_top_logprobs"][i])
            assert named == pytest.approx(dict.fromkeys(named, -9999) | expected, abs=1e-4)
            assert top.items() <= named.items() and list(top.values()) == sorted(named.values(), reverse=True)[:5]
            assert logprobs_of(reply)[i] == named[tokens[i]]


def test_a_prompts_named_tokens_are_raw(server):
    meta = generate(server, {"token_ids_logprob": PROMPT[-2:], "logprob_start_len": 37})["meta_info"]
    first, *rows = meta["input_token_ids_logprobs"]
    assert first is None and [rows[0][0], rows[1][1]] == meta["input_token_logprobs"][1:]


def test_slime_gets_the_kept_tokens_end_to_end(server, truth):
    tokens, rows = truth
    expected = [after_cuts(raw, **CUTS) for raw in rows]
    reply = generate(server, **SLIME)
    meta = reply["meta_info"]
    assert decoded(meta["top_p_token_ids"], "i") == [token for kept in expected for token in kept]
    assert decoded(meta["top_p_token_offsets"], "i") == [0, *itertools.accumulate(map(len, expected))]
    assert decoded(meta["top_p_log_probs"], "f") == pytest.approx([x for e in expected for x in e.values()], abs=1e-4)
    assert logprobs_of(reply) == pytest.approx([kept[t] for kept, t in zip(expected, tokens, strict=True)], abs=1e-4)
    assert "top_p_token_ids" not in server.post("/generate", request(PROMPT, 1, **SLIME))["meta_info"]


def test_sglang_gets_the_kept_tokens_nested_or_flat(server, truth):
    tokens, rows = truth
    expected = [after_cuts(raw, **CUTS) for raw in rows]
    reply = generate(server, {"return_sampling_mask": True})
    meta = reply["meta_info"]
    assert (meta["output_token_sampling_mask"], meta["output_token_sampling_mask_length"]) == (
        [*map(list, expected)],
        6,
    )
    sampled = [kept[token] for kept, token in zip(expected, tokens, strict=True)]
    assert meta["output_token_sampling_logprobs"] == pytest.approx(sampled, abs=1e-4)
    assert logprobs_of(reply) == logprobs_of(generate(server))

    fields = {"return_sampling_mask": True, "sampling_logprobs_mode": "support"}
    nested = generate(server, fields)["meta_info"]["output_token_sampling_logprobs"]
    assert nested == [pytest.approx(list(kept.values()), abs=1e-4) for kept in expected]
    flat = generate(server, fields | {"return_flat_raw_sampling_mask": True})["meta_info"]
    assert flat["output_token_sampling_logprobs_flat"] == list(itertools.chain(*nested))
    assert flat["output_token_sampling_mask_row_lengths"] == list(map(len, expected))
    packed = generate(
        server, fields | {"return_flat_raw_sampling_mask": True, "return_flat_raw_sampling_mask_b64": True}
    )
    ids = decoded(packed["meta_info"]["output_token_sampling_mask_flat_b64"], "i")
    assert ids == flat["output_token_sampling_mask_flat"] == list(itertools.chain(*expected))


def test_trl_gets_processed_logprobs_on_both_of_vllms_routes(server, truth):
    tokens, rows = truth
    expected = [after_cuts(raw, **CUTS) for raw in rows]
    sampled = pytest.approx([kept[token] for kept, token in zip(expected, tokens, strict=True)], abs=1e-4)
    params = CUTS | {"max_tokens": 6, "seed": 1, "logprobs": 2, "ignore_eos": True, "output_kind": 2}
    body = {"request_id": "trl-1", "token_ids": PROMPT, "features": None, "sampling_params": params, "cache_salt": "v1"}
    reply = server.post(TOKENS, body)
    (choice,) = reply["choices"]
    assert (reply["request_id"], choice["token_ids"], choice["finish_reason"]) == ("trl-1", tokens, "length")
    assert choice["sampling_mask"] == list(map(list, expected))
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == sampled
    for entry, token, kept in zip(choice["logprobs"]["content"], tokens, expected, strict=True):
        assert (entry["token_id"], entry["token"]) == (token, f"token_id:{token}")
        possible = [top["token_id"] for top in entry["top_logprobs"] if top["logprob"] > -9999]
        assert possible == list(dict.fromkeys([token, *list(kept)[:2]]))
    assert [chunk["choices"][0]["sampling_mask"][0] for chunk in server.stream(TOKENS, body)] == choice["sampling_mask"]
    config = server.get("/server_info?config_format=json")["vllm_config"]["model_config"]
    assert (config["logprobs_mode"], config["return_sampling_mask"]) == ("processed_logprobs", True)
    assert server.request("GET", TOKENS)[0] == 405  # by which TRL finds the route
    uncut = server.post(TOKENS, {"token_ids": PROMPT, "sampling_params": {"max_tokens": 1, "n": 2}})
    assert [(each["logprobs"], each["sampling_mask"]) for each in uncut["choices"]] == [(None, None)] * 2

    def complete(**fields):
        return server.post("/v1/completions", params | {"prompt": PROMPT} | fields)["choices"][0]["logprobs"]

    assert complete()["token_logprobs"] == sampled
    raw = [row[token] for row, token in zip(rows, tokens, strict=True)]
    assert complete(logprobs_mode="raw_logprobs")["token_logprobs"] == raw


def test_fields_count_under_either_name_and_in_either_place(server, truth):
    def parts(reply):
        return reply["output_ids"], logprobs_of(reply), reply["meta_info"]["output_token_sampling_mask"]

    fields = {"logprobs_mode": "raw_logprobs", "return_sampling_mask": True}
    expected = parts(generate(server, fields))
    assert parts(server.post("/generate", request(PROMPT, 6, seed=1, **CUTS, **fields))) == expected
    overruled = {"seed": 2, "logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
    assert parts(generate(server, fields, **overruled)) == expected

    params = CUTS | {"max_tokens": 6, "seed": 1, "logprobs": 0, "ignore_eos": True, "return_sampling_mask": False}
    (choice,) = server.post(TOKENS, {"token_ids": PROMPT, "sampling_params": params} | fields)["choices"]
    assert (choice["token_ids"], choice["sampling_mask"]) == (truth[0], None)
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == pytest.approx(expected[1], abs=1e-4)
    status, reply = server.request("POST", TOKENS, {"token_ids": PROMPT, "sampling_params": {"sampling_seed": 1}})
    assert status == 400 and "`sampling_params.sampling_seed` is not supported" in reply["error"]["message"]


def test_a_crowd_keeps_its_own_lists_across_switches(server, truth):
    def ask(top_k):
        bias = {"logit_bias": {top_k: 1}} if top_k % 3 == 0 else {}
        fields = EVERY_TOKEN | {"return_sampling_mask": True} if top_k % 2 == 0 else {}
        return server.post("/generate", request([top_k] * top_k, 24, top_k=top_k, **bias) | fields)["meta_info"]

    with switching(server), ThreadPoolExecutor(12) as pool:
        metas = dict(zip(range(1, 13), pool.map(ask, range(1, 13)), strict=True))
    server.post("/layout", {"layout": "tp"})
    for top_k in range(2, 13, 2):
        meta = metas[top_k]
        for i, (logprob, token, _) in enumerate(meta["output_token_logprobs"]):
            named, kept = by_token(meta["output_token_ids_logprobs"][i]), meta["output_token_sampling_mask"][i]
            assert token in kept and named[token] == logprob and named == pytest.approx(normalised(named), abs=1e-4)
            assert sorted(named[t] for t in kept) == pytest.approx(sorted(named.values())[-top_k:], abs=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_set_has_ids_but_no_logprobs_and_salts_keep_prefixes_apart(tmp_path, device):
    with serve(tmp_path, device, 20_000) as server:
        body = request(PROMPT, 2, top_k=9000) | {"return_sampling_mask": True}
        reply = server.post("/generate", body)
        for token, kept in zip(reply["output_ids"], reply["meta_info"]["output_token_sampling_mask"], strict=True):
            assert token in kept and kept == sorted(set(kept)) and 9000 <= len(kept) < 9010
        status, refusal = server.request("POST", "/generate", body | {"sampling_logprobs_mode": "support"})
        assert status == 400 and "at most 8192 can have logprobs" in refusal["error"]["message"]
        params = {"max_tokens": 1, "top_k": 3, "return_sampling_mask": True}  # the server has no flag for it
        (choice,) = server.post(TOKENS, {"token_ids": PROMPT, "sampling_params": params})["choices"]
        assert choice["token_ids"][0] in choice["sampling_mask"][0]

        def cached_tokens(**keys):
            return server.post("/generate", request(PROMPT, 1) | keys)["meta_info"]["cached_tokens"]

        keys = [{"cache_salt": "ab"}, {"extra_key": "ab"}, {"cache_salt": "a", "extra_key": "b"}]
        assert [cached_tokens(**each) for each in [{"cache_salt": ""}, *keys, *keys]] == [32, 0, 0, 0, 32, 32, 32]
        for salt, expected in [("ab", 32), ("other", 0)]:
            usage = server.post("/v1/completions", {"prompt": PROMPT, "cache_salt": salt, "max_tokens": 1})["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == expected


def test_accepted_drafts_have_their_own_lists(tmp_path):
    flags = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}']
    with serve(tmp_path, "cpu", VOCABULARY, *flags, "--no-speculative-adaptive") as server:
        body = request(PROMPT, 60, top_k=2, temperature=5, sampling_seed=1, logit_bias={7: 100, 9: 100}, **SLIME)
        reply = server.post("/generate", body)
        assert server.get("/layout")["steps"] < 55
    ids, logprobs = (
        decoded(reply["meta_info"][name], kind) for name, kind in [("top_p_token_ids", "i"), ("top_p_log_probs", "f")]
    )
    for i, (token, logprob) in enumerate(zip(reply["output_ids"], logprobs_of(reply), strict=True)):
        kept = dict(zip(ids[2 * i : 2 * i + 2], logprobs[2 * i : 2 * i + 2], strict=True))
        assert kept.keys() == {7, 9} and kept[token] == pytest.approx(logprob, abs=1e-6)
