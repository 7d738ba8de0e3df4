"""Layers as wide as the published models' agree with transformers. Layers, experts and the vocabulary are cut.

A case takes up to 8 GB of memory and a minute or more, so they run only with MOEBIUS_REAL_WIDTHS=1.
"""

import os
import random
import shutil

import pytest
from checkpoints import write_checkpoint
from configs import YARN, heads
from parity import Judge

pytestmark = pytest.mark.skipif(os.environ.get("MOEBIUS_REAL_WIDTHS") != "1", reason="set MOEBIUS_REAL_WIDTHS=1")


def widths(hidden, expert, queries, keys, count_key="n_routed_experts", width_key="moe_intermediate_size"):
    cut = {"num_hidden_layers": 1, "vocab_size": 2048, count_key: 4, "num_experts_per_tok": 2}
    return cut | heads(queries, keys) | {"hidden_size": hidden, width_key: expert}


def latent(rank, plain, value):
    return {"q_lora_rank": rank, "qk_nope_head_dim": plain, "v_head_dim": value}


def hybrid(value_heads, shared):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    delta = {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}
    return layers | delta | {"shared_expert_intermediate_size": shared}


SPARSE = {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
TWO = {"num_hidden_layers": 2, "n_group": 1, "topk_group": 1}
ROPE = {"rope_parameters": YARN | {"factor": 40.0, "original_max_position_embeddings": 4096}}
ROPE["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": 1.0}
MIXTRALS_KEYS = ["num_local_experts", "intermediate_size"]
# An indexer chooses fewer tokens than the real ones, so that it matters in a short prompt.
MODELS = {
    "GLM-4.5": ("glm4_moe", widths(5120, 1536, 96, 8) | SPARSE | {"head_dim": 128}),
    "MiniMax-M2": ("minimax_m2", widths(3072, 1536, 48, 8, *MIXTRALS_KEYS)),
    "Hy3": ("hy_v3", widths(4096, 1536, 64, 8, "num_experts") | {"mlp_layer_types": ["sparse"]}),
    "Qwen3.5-397B": ("qwen3_5_moe_text", widths(4096, 1024, 32, 2, "num_experts") | hybrid(64, 1024)),
    "Qwen3-Next": ("qwen3_next", widths(2048, 512, 16, 2, "num_experts") | hybrid(32, 512)),
    "DeepSeek-V2-Lite": (
        "deepseek_v2",
        widths(2048, 1408, 16, 16) | latent(None, 128, 128) | TWO | ROPE | {"intermediate_size": 10944},
    ),
    "Kimi-K2": ("deepseek_v3", widths(7168, 2048, 64, 64) | latent(1536, 128, 128) | SPARSE | ROPE),
    "GLM-4.7-Flash": (
        "glm4_moe_lite",
        widths(2048, 1536, 20, 20) | latent(768, 192, 256) | TWO | {"intermediate_size": 10240},
    ),
    "gpt-oss": ("gpt_oss", widths(2880, 2880, 64, 8, *MIXTRALS_KEYS) | {"num_hidden_layers": 2, "sliding_window": 128}),
    "MiMo-V2-Flash": (
        "mimo_v2_flash",
        widths(4096, 2048, 64, 4)
        | TWO
        | {"sliding_window": 128, "layer_types": None, "mlp_layer_types": ["sparse"] * 2},
    ),
    "DeepSeek-V3.2": (
        "deepseek_v32",
        widths(7168, 2048, 128, 128) | latent(1536, 128, 128) | SPARSE | ROPE | {"index_n_heads": 64, "index_topk": 64},
    ),
    "GLM-5": (
        "glm_moe_dsa",
        widths(6144, 2048, 64, 64)
        | latent(2048, 192, 256)
        | SPARSE
        | {"index_n_heads": 32, "index_topk": 64, "indexer_types": ["full"]},
    ),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model", MODELS)
def test_agrees_with_transformers(tmp_path, model, device):
    family, changes = MODELS[model]
    generator = random.Random(0)
    prompts = [generator.choices(range(2048), k=length) for length in [2, 17, 33, 140]]
    try:
        judge = Judge(write_checkpoint(tmp_path / "model", family, "fused", **changes))
        mode = "rolling" if changes["num_hidden_layers"] > 1 else "paused"
        judge.check_server(device, 2, prompts, 20 if device == "cpu" else 120, mode)
    finally:
        shutil.rmtree(tmp_path / "model")
