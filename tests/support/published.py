"""Rewrites what transformers saved as the family's makers publish it: their keys, prefixes and extra tensors."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from quantized import load
from safetensors.torch import save_file

Config = dict[str, Any]


def own_code(stem: str) -> Config:
    return {"auto_map": {"AutoConfig": f"own.{stem}Config", "AutoModelForCausalLM": f"own.{stem}ForCausalLM"}}


def without(config: Config, *keys: str) -> Config:
    return {key: value for key, value in config.items() if key not in keys}


def deepseek(config: Config) -> Config:
    added = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "num_nextn_predict_layers": 1}
    return without(config, "mlp_layer_types", "head_dim", "qk_head_dim") | added | own_code("DeepseekV3")


def glm_5(config: Config) -> Config:
    added = {"indexer_rope_interleave": True, "head_dim": 192, "index_topk_freq": 2, "index_skip_topk_offset": 1}
    return without(deepseek(config), "indexer_types", "auto_map") | added


def kimi_k25(config: Config) -> Config:
    outer: Config = {
        "model_type": "kimi_k25",
        "architectures": ["KimiK25ForConditionalGeneration"],
        "vision_config": {},
    }
    return outer | own_code("KimiK25") | {"text_config": deepseek(config) | {"model_type": "kimi_k2"}}


def qwen3_5(config: Config) -> Config:
    outer: Config = {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "vision_config": {},
    }
    outer |= {key: config[key] for key in ["tie_word_embeddings", "quantization_config"] if key in config}
    rope = {key: config[key] for key in ["rope_theta", "partial_rotary_factor"]}
    rope |= {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    added = {"rope_parameters": rope, "attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    return outer | {"text_config": without(config, *outer, *rope, "rope_scaling") | added}


def minimax(config: Config) -> Config:
    added: Config = {
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "use_routing_bias": True,
        "shared_intermediate_size": 0,
    }
    added |= {"rotary_dim": 64, "attn_type_list": [1] * config["num_hidden_layers"], "sliding_window": None}
    return without(config, "partial_rotary_factor") | added | own_code("MiniMaxM2")


def hunyuan(config: Config) -> Config:
    added = {"first_k_dense_replace": 1, "qk_norm": True, "route_norm": True, "moe_router_use_sigmoid": True}
    return without(config, "mlp_layer_types") | added


def mimo(config: Config) -> Config:
    added = {
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in config["layer_types"]],
        "moe_layer_freq": [int(kind == "sparse") for kind in config["mlp_layer_types"]],
        "layernorm_epsilon": config["rms_norm_eps"],
        "rope_theta": config["rope_parameters"]["full_attention"]["rope_theta"],
        "swa_rope_theta": config["rope_parameters"]["sliding_attention"]["rope_theta"],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "partial_rotary_factor": 0.334,
        "add_swa_attention_sink_bias": True,
        "n_shared_experts": None,
    }
    added |= dict.fromkeys(["sliding_window_size", "attention_chunk_size"], config["sliding_window"])
    added |= {f"swa_{key}": config[key] for key in ["num_attention_heads", "head_dim", "v_head_dim"]}
    dropped = ["layer_types", "mlp_layer_types", "rms_norm_eps", "rope_parameters"]
    return without(config, *dropped) | added | own_code("MiMoV2Flash")


DRAFTER = ["model.layers.3.eh_proj.weight", "model.layers.3.shared_head.norm.weight"]
CACHE_SCALES = [f"model.layers.0.self_attn.{name}.scale" for name in ["q", "k_cache", "v_cache"]]
# The family that transformers saves it as, what becomes of its config, and the tensors that it gains.
MAKERS: dict[str, tuple[str, Callable[[Config], Config], list[str]]] = {
    "minimax_m2": ("minimax_m2", minimax, []),
    "hy_v3": ("hy_v3", hunyuan, DRAFTER + CACHE_SCALES),
    "qwen3_5_moe": ("qwen3_5_moe_text", qwen3_5, ["model.visual.merger.norm.bias", "mtp.fc.weight"]),
    "kimi_k2": ("deepseek_v3", lambda config: deepseek(config) | {"model_type": "kimi_k2"}, []),
    "kimi_k25": ("deepseek_v3", kimi_k25, ["vision_tower.patch_embed.proj.bias", "mm_projector.pre_norm.bias"]),
    "deepseek_v32": ("deepseek_v32", deepseek, DRAFTER),
    "glm_moe_dsa": ("glm_moe_dsa", glm_5, [*DRAFTER, "model.layers.1.self_attn.indexer.wk.weight"]),
    "gpt_oss": ("gpt_oss", lambda config: config | {"swiglu_limit": 7.0, "experts_per_token": 3}, []),
    "mimo_v2_flash": ("mimo_v2_flash", mimo, ["model.mtp.layers.0.eh_proj.weight"]),
}


def published_name(model_type: str, name: str) -> str:
    name = name.replace("language_model.", "")
    if model_type == "qwen3_5_moe" and name.startswith("model."):
        return "model.language_model." + name.removeprefix("model.")
    return f"language_model.{name}" if model_type == "kimi_k25" else name


def publish(folder: Path, source: Path, model_type: str) -> Path:
    """`source` has the spellings of transformers 4, and may be quantized."""
    _, respell, extras = MAKERS[model_type]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(respell(json.loads((source / "config.json").read_text()))))
    tensors = {published_name(model_type, name): tensor for name, tensor in load(source).items()}
    save_file(tensors | {name: torch.ones(2) for name in extras}, folder / "model.safetensors")
    return folder
