"""Whatever one setting of config.json is changed to, Moebius follows transformers or refuses it."""

import dataclasses
import json
import statistics

import pytest
import torch
import transformers
from checkpoints import make_model
from configs import TINY, YARN
from serving import run, strict_json

PROMPT = [(7 * index * index + index) % 101 for index in range(96)]
SIZES = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
# Keys whose type does not suggest another value.
VALUES = {
    "hidden_act": ["gelu"],
    "rms_norm_eps": [0.5],
    "clip_qkv": [0.5],
    "sliding_window": [8],
    "layer_types": [["sliding_attention"] * 2],
    "mlp_only_layers": [[0]],
    "num_key_value_heads": [1, None],
    "architectures": [["Other"]],
    "dtype": ["float32"],
}
# No config class declares these, but transformers reads them.
UNDECLARED = [
    {"is_causal": False},
    {"is_causal": None},
    {"attention_chunk_size": 8},
    {"num_kv_shared_layers": 1},
    {"partial_rotary_factor": 0.5},
    {"rope_parameters": None, "rope_theta": 50},
    {"rope_scaling": {"factor": 4}},
    {"rope_scaling": {"type": "linear", "factor": 4}},
    {"rope_scaling": {"type": "linear", "factor": 4}, "rope_theta": 50},
    {"rope_parameters": YARN, "original_max_position_embeddings": 512},
    *(
        {"rope_parameters": YARN | change}
        for change in [
            {"type": "linear"},
            {"factor": None},
            {"factor": 0.25},
            {"attention_factor": 0.5},
            {"beta_fast": 4},
            {"beta_slow": 0.1},
            {"mscale": 3.0},
            {"mscale": 3.0, "mscale_all_dim": 0.5},
            {"truncate": False},
            {"truncate": None},
            {"rope_type": "dynamic"},
            {"rope_type": "proportional"},
            {"rope_type": "default"},
            {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        ]
    ),
]
# A refusal may name one of these, and not the key that was changed.
RELATED = ["tensor ", "rope_type", "rope_scaling", "factor", "truncate", "n_group", "topk_group"]
# Other families read these.
UNREAD = {"final_logit_softcapping": 1.0, "use_qk_norm": True, "n_group": 2, "scoring_func": "sigmoid", "alibi": True}


def other_values(key, value):
    if key in VALUES:
        return VALUES[key]
    if key == "num_experts_per_tok":  # with only one, a choice that rounding changes would move every later token
        return [value + 1]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2 or 2]
    return [value * 3 or 0.5] if isinstance(value, float) else [None if value else 3]


def changes_to(config):
    """What every family inherits is tried on two: one whose config has layer_types, and one whose config has not."""
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    tries_all = config.model_type in ("qwen3_moe", "qwen2")
    for key in (field.name for field in dataclasses.fields(config)):
        if tries_all or key not in inherited:
            yield from ({key: value} for value in other_values(key, getattr(config, key)))
    yield {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None}
    yield from UNDECLARED if tries_all else []


def their_logprobs(folder):
    """In two calls, so that their cache takes part. None if they refuse the model, or make up some of its weights."""
    tokens = torch.tensor([PROMPT])
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
        )
        with torch.inference_mode():
            first = model(tokens[:, :32], use_cache=True, return_dict=True)
            second = model(tokens[:, 32:], past_key_values=first.past_key_values, use_cache=True, return_dict=True)
    except Exception:
        return None
    logprobs = torch.cat([first.logits, second.logits], 1)[0, :-1].log_softmax(-1)
    return None if report["missing_keys"] else logprobs.gather(-1, tokens[0, 1:, None])[:, 0].tolist()


def our_logprobs(folder):
    """Or the error."""
    flags = ["--device", "cpu", "--ranks", 1, "--kv-cache-tokens", 128, "--max-num-seqs", 1]
    result = run("generate", folder, "--input", folder / "request.jsonl", *flags)
    if result.returncode != 0:
        return result.stderr.splitlines()[-1]
    return strict_json(result.stdout.encode())["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"][1:-1]


def distance(some, others):
    """The median, since rounding sends a few tokens to other experts."""
    return statistics.median(abs(one - other) for one, other in zip(some, others, strict=True))


def sizes_of(family):
    """A family whose layers differ keeps its own."""
    return {} if {"q_lora_rank", "layer_types", "sliding_window"} & set(TINY[family]) else SIZES | {"head_dim": 64}


@pytest.mark.parametrize("family", TINY)
def test_each_setting_is_computed_or_refused(tmp_path, family):
    model = make_model(family, **sizes_of(family), vocab_size=101)
    model.save_pretrained(tmp_path)
    request = {"prompt": PROMPT, "max_tokens": 1, "echo": True, "logprobs": 0}
    (tmp_path / "request.jsonl").write_text(json.dumps(request))
    config = json.loads((tmp_path / "config.json").read_text())

    def both(change):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        ours = our_logprobs(tmp_path)
        return ours, None if isinstance(ours, str) else their_logprobs(tmp_path)

    ours_before, theirs_before = both({})
    unread = {key: value for key, value in UNREAD.items() if key not in config}
    if "scoring_func" in unread and family == "deepseek_v2":  # its makers' code reads it
        del unread["scoring_func"]
    assert both(unread) == (ours_before, theirs_before)
    rounding = distance(ours_before, theirs_before)
    followed = 0
    for change in changes_to(model.config):
        ours, theirs = both(change)
        if isinstance(ours, str):
            assert any(word in ours for word in [*change, *RELATED]), (change, ours)
        elif theirs is None or theirs == theirs_before:  # they also refuse a wrong type for a key that nothing reads
            assert ours == ours_before, change
        else:
            assert distance(ours, theirs) < 3 * rounding, change
            followed += distance(ours_before, theirs) > 3 * rounding
    assert followed > 0
