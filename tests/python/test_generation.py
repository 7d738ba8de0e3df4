"""generate and chat: what goes in, what comes out, and what is refused."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from small_models import AB, BEGIN, CD, END, write_assistant, write_config

from moebius import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0)


def texts(results):
    return [sample.text for result in results for sample in result.outputs]


def test_a_reply_has_its_text_ids_and_finish(scripted):
    (result,) = scripted.generate("1", GREEDY)
    (sample,) = result.outputs
    assert (result.prompt, result.prompt_token_ids) == ("1", [BEGIN, ord("1")])
    assert (sample.text, sample.token_ids, sample.finish_reason) == ("abcd", [AB, CD, END], "stop")
    assert sample.weight_version == "default"
    assert len(sample.token_logprobs) == 3 and sample.cumulative_logprob == sum(sample.token_logprobs)
    assert sample.logprobs is None and sample.routed_experts is None and result.prompt_logprobs is None


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ([], []),
        ([ord("1")], ["abcd"]),
        (np.array([ord("1")]), ["abcd"]),
        (np.array([[ord("1")], [ord("3")]]), ["abcd", "€"]),
        ([np.int64(ord("1"))], ["abcd"]),
        (["2", (ord("1"),), {"prompt_token_ids": [ord("3")]}, {"prompt": "1"}], ["Hi!", "abcd", "€", "abcd"]),
    ],
)
def test_every_form_of_prompts(scripted, prompts, expected):
    assert texts(scripted.generate(prompts, GREEDY)) == expected


def test_each_prompt_may_have_its_own_params(scripted):
    params = [
        SamplingParams(temperature=0, stop="bc"),
        SamplingParams(temperature=0, max_tokens=1),
        SamplingParams(temperature=0, max_tokens=2, logit_bias={np.int64(ord("z")): 100}),
        SamplingParams(temperature=0, structured_outputs={"choice": ["yes"]}),
    ]
    results = scripted.generate(["1"] * 4, params)
    assert texts(results) == ["a", "ab", "zz", "yes"]
    assert [result.outputs[0].finish_reason for result in results] == ["stop", "length", "length", "stop"]


def test_params_may_be_numpys_or_any_sequence(scripted):
    params = [
        SamplingParams(temperature=np.float32(0), max_tokens=np.int64(1), seed=np.uint64(2**64 - 1)),
        SamplingParams(temperature=0, stop=("x", "bc"), seed=-1, ignore_eos=np.False_),
        SamplingParams(temperature=0, stop_token_ids=np.array([CD])),
        SamplingParams(temperature=0, max_tokens=1, logit_bias={str(ord("z")): np.float32(100)}),
    ]
    assert texts(scripted.generate([range(ord("1"), ord("2"))] * 4, params)) == ["ab", "a", "ab", "z"]


def test_no_max_tokens_fills_the_context(scripted):
    (result,) = scripted.generate("x", SamplingParams(temperature=0, max_tokens=None))
    assert len(result.prompt_token_ids) + len(result.outputs[0].token_ids) == 256


def test_seeded_samples_differ_and_repeat(scripted):
    params = SamplingParams(n=4, seed=1, temperature=20, ignore_eos=True)
    first, second = ([sample.token_ids for sample in scripted.generate("1", params)[0].outputs] for _ in range(2))
    assert first == second and len(set(map(tuple, first))) == 4


def test_logprobs_are_raw_or_tempered(scripted):
    # The successor's logit is the norm of a one-hot row of 320, and the other 319 are 0.
    def logprob(temperature):
        return -math.log(1 + 319 * math.exp(-math.sqrt(320) / temperature))

    for tempered, expected in [(False, logprob(1)), (True, logprob(4))]:
        params = SamplingParams(temperature=4, top_k=1, max_tokens=1, logprobs=2, tempered_logprobs=tempered)
        (sample,) = scripted.generate("1", params)[0].outputs
        assert sample.token_logprobs == [pytest.approx(expected, abs=0.02)]
        assert [(token, entry.rank) for token, entry in sample.logprobs[0].items()] == [(AB, 1), (0, 2)]


def test_a_trainer_gets_the_kept_tokens_and_logprobs_among_them(scripted):
    params = SamplingParams(
        temperature=4,
        top_k=2,
        max_tokens=1,
        logit_bias={CD: 15},
        logprob_token_ids=[CD, AB, END],
        logprobs_mode="processed_logprobs",
        return_sampling_mask=True,
    )
    (sample,) = scripted.generate("1", params)[0].outputs
    odds = math.exp((math.sqrt(320) - 15) / 4)
    expected = {AB: -math.log(1 + 1 / odds), CD: -math.log(1 + odds), END: -math.inf}
    assert sample.sampling_mask.token_ids == [[AB, CD]]
    assert {token: entry.logprob for token, entry in sample.logprobs[0].items()} == pytest.approx(expected, abs=0.02)
    assert sample.token_logprobs == [sample.logprobs[0][sample.token_ids[0]].logprob]

    params.logprobs_mode = None
    with pytest.raises(ValueError, match="`logprob_token_ids` cannot have raw logprobs"):
        scripted.generate("1", params)


def test_a_salt_keeps_prefixes_apart(scripted):
    def cached_tokens(salt):
        return scripted.generate([7] * 40, SamplingParams(max_tokens=1, cache_salt=salt))[0].num_cached_tokens

    assert [cached_tokens(salt) for salt in ["a", "b", "a"]] == [0, 0, 32]


def test_a_prompt_is_scored(scripted):
    (result,) = scripted.generate([ord("1"), AB, END], SamplingParams(max_tokens=0, prompt_logprobs=1, n=2))
    first, likely, unlikely = result.prompt_logprobs
    assert first is None and list(likely) == [AB] and likely[AB].logprob > -0.01
    assert unlikely[CD].rank == 1 and unlikely[END].rank is None and unlikely[END].logprob < -17
    assert [sample.token_ids for sample in result.outputs] == [[], []]


def test_chats_go_through_the_template(scripted):
    one, two = ([{"role": "user", "content": cue}] for cue in "12")
    (result,) = scripted.chat(one, SamplingParams(temperature=0, logprobs=1))
    assert result.prompt_token_ids == [BEGIN, *b"user:1"]
    assert [list(row) for row in result.outputs[0].logprobs] == [[AB], [CD], [END]]
    assert texts(scripted.chat([one, two], GREEDY)) == ["abcd", "Hi!"]
    with pytest.raises(ValueError, match="no such role"):
        scripted.chat([{"role": "nobody", "content": "1"}])


def test_a_chat_keeps_reasoning_and_calls_in_its_text(start, tmp_path):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    with start(write_assistant(tmp_path)) as llm:
        thought, call = texts(llm.chat([[{"role": "user", "content": cue}] for cue in "?!"], GREEDY, tools=tools))
    assert thought == "<think>\nLet me see.\n</think>\n\nSunny"
    assert call.startswith('Checking.\n<tool_call>\n{"name": "weather"')


def test_without_params_the_model_has_its_say(start, tmp_path):
    write_config(tmp_path).joinpath("generation_config.json").write_text('{"temperature": 0}')
    with start(tmp_path, load_format="dummy") as llm:
        default, greedy, sampled = (
            llm.generate([1, 2], params)[0].outputs[0].token_ids for params in (None, GREEDY, SamplingParams(seed=0))
        )
    assert default == greedy != sampled


def test_a_repeated_prompt_is_cached(scripted):
    prompt = "a long prompt " * 5
    assert scripted.generate(prompt, GREEDY)[0].num_cached_tokens == 0
    assert scripted.generate(prompt, GREEDY)[0].num_cached_tokens == 64
    scripted.reset_prefix_cache()
    assert scripted.generate(prompt, GREEDY)[0].num_cached_tokens == 0


def test_routed_experts_come_with_a_reply_that_a_stop_string_ends(start, scripted_model):
    with start(scripted_model, enable_return_routed_experts=True) as llm:
        (result,) = llm.generate("1", SamplingParams(temperature=0, stop="bc", return_routed_experts=True))
    assert result.outputs[0].routed_experts.shape == (2 + 2 - 1, 1, 2)


def test_threads_share_an_llm(scripted):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda cue: texts(scripted.generate([cue] * 3, GREEDY)), "1212"))
    assert replies == [["abcd"] * 3, ["Hi!"] * 3] * 2


@pytest.mark.parametrize(
    ("prompts", "params", "error", "words"),
    [
        (["1", [320]], None, ValueError, "prompt 1: .*319"),
        (["1", "x" * 300], None, ValueError, "prompt 1: .*256"),
        ([[]], None, ValueError, "prompt"),
        ([["1", "2"]], None, TypeError, "list of str"),
        (b"1", None, TypeError, "bytes"),
        ({"text": "1"}, None, ValueError, "prompt_token_ids"),
        ("1", SamplingParams(temperature=-1), ValueError, "temperature"),
        ("1", SamplingParams(temperature="hot"), ValueError, "`temperature` must be a number from 0 to 100"),
        ("1", SamplingParams(top_p=math.nan), ValueError, "`top_p` must be a number from 0 to 1"),
        ("1", SamplingParams(n=True), ValueError, "`n` must be an integer from 1 to 1024"),
        ("1", SamplingParams(max_tokens=1.5), ValueError, "`max_tokens` must be an integer"),
        ("1", SamplingParams(seed=2**64), ValueError, "`seed` must be an integer of at most 64 bits"),
        ("1", SamplingParams(ignore_eos="yes"), ValueError, "`ignore_eos` must be True or False"),
        ("1", SamplingParams(stop=[1]), ValueError, "`stop` must be a string"),
        ("1", SamplingParams(stop_token_ids=[320]), ValueError, "`stop_token_ids` .* 0 to 319"),
        ("1", SamplingParams(logit_bias={"z": 1}), ValueError, "`logit_bias` .* no token id"),
        ("1", SamplingParams(logit_bias=[1]), ValueError, "`logit_bias` must map"),
        ([1, 2**32 + 1], None, ValueError, "`prompt` .* 0 to 319"),
        ([1, 1.5], None, ValueError, "`prompt` .* 0 to 319"),
        ("\ud800", None, ValueError, "surrogate"),
        (["1", None], None, TypeError, "NoneType"),
        ("1", SamplingParams(logprobs=21), ValueError, "logprobs"),
        ("1", SamplingParams(return_routed_experts=True), ValueError, "with enable_return_routed_experts"),
        ("1", [GREEDY, GREEDY], ValueError, "1 prompts and 2 SamplingParams"),
        ("1", {"temperature": 0}, TypeError, "SamplingParams"),
    ],
)
def test_bad_input_runs_nothing(scripted, prompts, params, error, words):
    before = scripted.status().prompt_tokens
    with pytest.raises(error, match=words):
        scripted.generate(prompts, params)
    assert texts(scripted.generate("1", GREEDY)) == ["abcd"]
    assert scripted.status().prompt_tokens == before + 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": 3}, "^ranks: 3"),
        ({"tensor_parallel_size": 3}, "given as tensor_parallel_size"),
        ({"max_modle_len": 8}, "not expected: max_modle_len"),
        ({"enable_prefix_cacheing": False}, "not expected: enable_prefix_cacheing"),
        ({"port": 8000}, "not expected: port"),
        ({"dtype": "float16"}, "dtype float16 is not supported"),
        ({}, "load_format dummy"),
    ],
)
def test_bad_options_are_named(tiny_config, options, words):
    with pytest.raises(ValueError, match=words):
        LLM(tiny_config, device="cpu", **options)


def test_the_keywords_of_vllm_work(start, tiny_config):
    options = {"dtype": "bfloat16", "trust_remote_code": True, "enforce_eager": False, "enable_sleep_mode": True}
    with start(tiny_config, load_format="dummy", hf_overrides={"vocab_size": 7}, **options) as llm:
        assert max(llm.generate([1], SamplingParams(temperature=100, max_tokens=64))[0].outputs[0].token_ids) == 6
