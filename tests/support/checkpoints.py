"""Has transformers write small checkpoints of each family, in every form that Moebius reads.

As a script, `checkpoints.py FOLDER` writes them all to FOLDER/FAMILY-FORM.
"""

import argparse
import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
import transformers

SMALL = {"num_hidden_layers": 3, "vocab_size": 515, "max_position_embeddings": 1024}
# Scaling that shows within a short prompt.
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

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


@dataclasses.dataclass(frozen=True)
class Form:
    dtype: str = "bfloat16"
    published_names: bool = True  # otherwise the names of transformers' own modules, whose experts are fused
    sharded: bool = False
    version_4: bool = False  # the config's spellings


FORMS = {
    "published": Form(version_4=True),
    "fused": Form(published_names=False),
    "fp16_shards": Form(dtype="float16", sharded=True),
    "fp32_fused_shards": Form(dtype="float32", published_names=False, sharded=True, version_4=True),
}


def mean_and_deviation(name: str, inputs: int, config: Any) -> tuple[float, float]:
    """Unlike transformers' own initial weights, these make attention sharp and every block matter to the logits."""
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    sharpness = (2 / (getattr(config, "attention_multiplier", head_size**-0.5) * head_size**0.5)) ** 0.5
    embedding = 1 / getattr(config, "embedding_multiplier", 1)
    unit = inputs**-0.5
    if "embed_tokens" in name or "lm_head" in name:
        return 0, embedding
    if name == "model.norm.weight":  # of random sign, or a tied head would only repeat its input
        return 0, 2 * unit * getattr(config, "logits_scaling", 1) / embedding
    if name.endswith("bias"):
        return 0, 0.5
    if "q_norm" in name or "k_norm" in name:
        return sharpness, 0.2
    if "norm" in name:
        return 1, 0.2
    if "q_proj" in name or "k_proj" in name:
        return 0, sharpness * unit
    if "o_proj" in name or "down_proj" in name:
        return 0, unit / getattr(config, "residual_multiplier", 1)
    if name.endswith(("gate.weight", "router.weight")):
        return 0, 2 * unit
    return 0, unit


def make_model(family: str, device: str = "cpu", **changes: Any) -> Any:
    """A seeded model whose weights BF16 and FP16 both hold exactly, so that every form is the same model."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(TINY[family] | changes))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator(device).manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(*mean_and_deviation(name, weight.shape[-1], config), generator=generator)
            weight.masked_fill_(weight.abs() < torch.finfo(torch.float16).tiny, 0)
    return model


def respell_as_version_4(path: Path) -> None:
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else {"type": rope.pop("rope_type"), **rope}
    config.pop("layer_types", None)
    config["torch_dtype"] = config.pop("dtype")
    if config["model_type"] == "qwen3_moe" and "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    path.write_text(json.dumps(config, indent=2))


def write_checkpoint(folder: Path, family: str, form: str = "published", device: str = "cpu", **changes: Any) -> Path:
    """`changes` are to the config. `device` is where the weights are made. No tokenizer is written."""
    chosen = FORMS[form]
    model = make_model(family, device, **changes).to(getattr(torch, chosen.dtype))
    model.save_pretrained(
        folder, max_shard_size="2MB" if chosen.sharded else "50GB", save_original_format=chosen.published_names
    )
    if chosen.version_4:
        respell_as_version_4(folder / "config.json")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for family in TINY:
        for form in FORMS:
            print(write_checkpoint(folder / f"{family}-{form}", family, form))


if __name__ == "__main__":
    main()
