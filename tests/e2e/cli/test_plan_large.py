"""`moebius plan` for today's largest models on eight H200s, against transformers' count of their parameters."""

import dataclasses
import json

import pytest
import torch
import transformers
from serving import run, strict_json

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True},
        }
    },
}
LATENT_BYTES = 2 * (512 + 64)
INDEX_BYTES = 2 * 128


@dataclasses.dataclass(frozen=True)
class Large:
    family: str
    settings: dict  # where they differ from transformers' defaults for the family
    billions: int
    quantization: dict
    expert_bits: float
    token_bytes: int
    copies_in_tp: int
    state_bytes: int = 0


MODELS = {
    "DeepSeek-V3.2": Large("deepseek_v32", {}, 672, BLOCK_FP8, 8, 61 * (LATENT_BYTES + INDEX_BYTES), 8),
    "Kimi K2.5": Large(
        "deepseek_v3",
        {
            "n_routed_experts": 384,
            "num_attention_heads": 64,
            "num_key_value_heads": 64,
            "first_k_dense_replace": 1,
            "n_group": 1,
            "topk_group": 1,
            "vocab_size": 163840,
        },
        1026,
        INT4_EXPERTS,
        4.5,
        61 * LATENT_BYTES,
        8,
    ),
    "GLM-5": Large("glm_moe_dsa", {}, 744, BLOCK_FP8, 8, 78 * (LATENT_BYTES + INDEX_BYTES), 8),
    # Its experts are padded from 2,880 channels to 3,072, and a window of 128 tokens touches up to nine pages.
    "gpt-oss-120b": Large(
        "gpt_oss", {}, 117, {"quant_method": "mxfp4"}, 4.25 * 3072 / 2880, 18 * 8 * 256, 1, 18 * 8 * 256 * 9 * 16
    ),
    "Qwen3.5-397B": Large(
        "qwen3_5_moe_text",
        {
            "num_hidden_layers": 60,
            "hidden_size": 4096,
            "num_attention_heads": 32,
            "linear_num_value_heads": 64,
            "num_experts": 512,
            "num_experts_per_tok": 10,
            "moe_intermediate_size": 1024,
            "shared_expert_intermediate_size": 1024,
        },
        396,
        BLOCK_FP8,
        8,
        15 * 2 * 2 * 256 * 2,
        4,
        45 * 64 * (128 * 128 * 4 + 3 * 384 * 2),
    ),
}


def plan(folder, config, ranks, memory):
    (folder / "config.json").write_text(json.dumps(config))
    result = run("plan", folder, "--ranks", ranks, "--gpu-memory", memory, "--json")
    assert result.returncode == 0, result.stderr
    report = strict_json(result.stdout.encode())
    return report | {row["system"]: row for row in report["systems"]}


@pytest.mark.parametrize("name", MODELS)
def test_weights_cache_and_switch(tmp_path, name):
    large = MODELS[name]
    config = transformers.AutoConfig.for_model(large.family, **large.settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    parameters = sum(weight.numel() for weight in model.parameters())
    experts = sum(weight.numel() for weight in model.parameters() if weight.dim() == 3 and weight.shape[1] > 1)
    assert round(parameters / 1e9) == large.billions
    saved = json.loads(config.to_json_string())
    assert plan(tmp_path, saved, 1, "3000GB")["tp"]["weight_bytes"] == pytest.approx(2 * parameters, rel=1e-4)

    if name == "Kimi K2.5":
        published = {"model_type": "kimi_k25", "text_config": saved | {"quantization_config": large.quantization}}
    else:
        published = saved | {"quantization_config": large.quantization}
    report = plan(tmp_path, published, 8, "141GB")
    switching, moved = report["switching"], report["switch"]
    expert_bytes = experts * large.expert_bits / 8
    assert moved["weight_bytes"] == pytest.approx(expert_bytes * 7 / 8, rel=2e-3)
    assert 0 < switching["weight_bytes"] - expert_bytes / 8 < 2 * (parameters - experts)
    assert switching["total_bytes"] == pytest.approx(report["arena_bytes"], rel=1e-3)
    assert moved["kv_bytes_per_token_to_ep"] == large.token_bytes
    assert moved["kv_bytes_per_token_to_tp"] == large.copies_in_tp * large.token_bytes
    assert moved.get("state_bytes_to_ep", 0) == large.state_bytes
    gathered_tokens = 8 * switching.get("gathered_bytes", 0) / large.token_bytes
    assert (gathered_tokens > 0) == (large.copies_in_tp == 8)  # a latent on every rank leaves TP short
    in_tp = large.copies_in_tp * switching["tp_tokens"]
    assert switching["ep_tokens"] + gathered_tokens == pytest.approx(in_tp, abs=8 * 16 if gathered_tokens else 0)
    ep = report["ep"]
    assert 8 * ep["kv_bytes"] == ep["ep_tokens"] * large.token_bytes + ep.get("ep_states", 0) * large.state_bytes


def test_a_context_too_long_for_the_indexer_is_refused(tmp_path):
    config = transformers.AutoConfig.for_model("deepseek_v32", num_hidden_layers=1, max_position_embeddings=2**23 + 16)
    (tmp_path / "config.json").write_text(config.to_json_string())
    result = run("plan", tmp_path, "--ranks", 1, "--gpu-memory", "141GB", "--max-num-seqs", 4)
    assert result.returncode != 0
    assert "sparse attention take at most 8388608; lower --max-model-len" in result.stderr
