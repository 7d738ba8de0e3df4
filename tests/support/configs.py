"""Configs of small models of each family, as transformers' classes take them."""

from typing import Any

SMALL = {"num_hidden_layers": 3, "vocab_size": 515, "max_position_embeddings": 1024}
# Scaling that shows within a short prompt.
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

LATENT = {**SMALL, "hidden_size": 128, "q_lora_rank": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
# DeepSeek's gain multiplies the whole score, and what is left of YaRN's only the part that turns.
DEEPSEEK_YARN = YARN | {"mscale": 1.5, "mscale_all_dim": 0.707}
SIGMOID_EXPERTS = {
    "n_routed_experts": 10,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "intermediate_size": 96,
    "n_group": 5,
    "topk_group": 2,
    "routed_scaling_factor": 1.8,
}
HYBRID = {
    **SMALL,
    "hidden_size": 128,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 72,
}
# Neither is a multiple of a page, and most prompts are longer.
WINDOW = 21
INDEX_TOKENS = 27


def heads(queries: int, keys: int) -> dict[str, int]:
    return {"num_attention_heads": queries, "num_key_value_heads": keys}


# Sizes are awkward on purpose: at 8 ranks the experts, the widths and the vocabulary all need padding, and KV heads
# are replicated.
TINY: dict[str, dict[str, Any]] = {
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "hidden_size": 128,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 12,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 72,
        "norm_topk_prob": True,
        "vocab_size": 1000,
        "max_position_embeddings": 1024,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "granitemoe": {
        "num_hidden_layers": 3,
        "hidden_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "intermediate_size": 40,
        "vocab_size": 515,
        "max_position_embeddings": 1024,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1.5e6},
        "tie_word_embeddings": True,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.015625,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
    "mixtral": {
        **SMALL,
        "hidden_size": 128,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 200,
    },
    "olmoe": {
        **SMALL,
        "hidden_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "num_experts": 10,
        "num_experts_per_tok": 4,
        "intermediate_size": 24,
    },
    "qwen2_moe": {
        **SMALL,
        "hidden_size": 128,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_experts": 15,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 44,
        "shared_expert_intermediate_size": 300,
        "mlp_only_layers": [1],
        "intermediate_size": 704,
    },
    "llama": {
        **SMALL,
        "hidden_size": 192,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "intermediate_size": 333,
        "rope_parameters": LLAMA3,
    },
    "qwen3": {
        **SMALL,
        "hidden_size": 128,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "intermediate_size": 576,
        "tie_word_embeddings": True,
        "rope_parameters": YARN,
    },
    "qwen2": {
        **SMALL,
        "hidden_size": 128,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "intermediate_size": 192,
    },
    "glm4_moe": {
        **SMALL,
        **SIGMOID_EXPERTS,
        **heads(6, 2),
        "hidden_size": 128,
        "head_dim": 64,
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_parameters": YARN,
    },
    "dots1": {
        **SMALL,
        **SIGMOID_EXPERTS,
        **heads(3, 3),
        "hidden_size": 192,
        "n_shared_experts": 2,
        "first_k_dense_replace": 1,
        "sliding_window": WINDOW,
        "max_window_layers": 2,
    },
    "minimax_m2": {
        **SMALL,
        **heads(6, 3),
        "hidden_size": 128,
        "num_local_experts": 9,
        "num_experts_per_tok": 3,
        "intermediate_size": 40,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e4, "partial_rotary_factor": 0.5},
    },
    "hy_v3": {
        **SMALL,
        **heads(5, 1),
        "hidden_size": 128,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "intermediate_size": 96,
    },
    "qwen3_5_moe_text": HYBRID,
    "qwen3_next": HYBRID | heads(6, 2) | {"mlp_only_layers": [2], "intermediate_size": 96, "norm_topk_prob": False},
    "deepseek_v2": {
        **LATENT,
        **SIGMOID_EXPERTS,
        **heads(6, 6),
        "hidden_size": 192,
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "first_k_dense_replace": 1,
        "rope_parameters": DEEPSEEK_YARN,
    },
    "deepseek_v3": {
        **LATENT,
        **SIGMOID_EXPERTS,
        **heads(3, 3),
        "qk_nope_head_dim": 128,
        "first_k_dense_replace": 1,
        "rope_parameters": DEEPSEEK_YARN,
    },
    "glm4_moe_lite": {
        **LATENT,
        **SIGMOID_EXPERTS,
        **heads(5, 5),
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "rope_interleave": False,
    },
    "deepseek_v32": {
        **LATENT,
        **SIGMOID_EXPERTS,
        **heads(3, 3),
        "index_topk": INDEX_TOKENS,
        "index_n_heads": 16,
        "first_k_dense_replace": 1,
        "rope_parameters": DEEPSEEK_YARN,
    },
    "glm_moe_dsa": {
        **LATENT,
        **SIGMOID_EXPERTS,
        **heads(5, 5),
        "index_topk": INDEX_TOKENS,
        "index_n_heads": 16,
        "indexer_types": ["full", "shared", "full"],
        "first_k_dense_replace": 1,
    },
    "gpt_oss": {
        **SMALL,
        **heads(6, 2),
        "hidden_size": 128,
        "sliding_window": WINDOW,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "intermediate_size": 128,  # as in the real ones, down_proj has the same shape either way round
        "rope_parameters": YARN | {"truncate": False},
    },
    "mimo_v2_flash": {
        **SMALL,
        **SIGMOID_EXPERTS,
        **heads(6, 3),
        "hidden_size": 128,
        "sliding_window": WINDOW,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    },
}

# Two layers of Qwen3-30B-A3B, to pass to make_model("qwen3_moe"). They take 3.7 GB.
QWEN3_30B_WIDTH: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 151936,
}
