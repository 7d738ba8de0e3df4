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
from configs import TINY as TINY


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


UNGROUPED_SIGMOIDS = ["minimax_m2", "hy_v3"]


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
    if name.endswith("e_score_correction_bias"):
        return 0, 0.15
    if name.endswith("sinks"):
        return 4, 1
    if name.endswith("A_log"):  # heads remember from a few tokens to a hundred
        return -2.5, 1
    if name.endswith("bias"):
        return 0, 0.5
    if "q_norm" in name or "k_norm" in name:
        return sharpness, 0.2
    if "norm" in name:
        return 1, 0.2
    if "q_proj" in name or "k_proj" in name or "q_b_proj" in name:
        return 0, sharpness * unit
    if config.model_type == "gpt_oss" and ".experts." in name:  # large enough to be clamped
        return 0, unit * (4 if "gate_up" in name else 1 / 8)
    # Sigmoids weigh the last expert as much as the first, and the few tokens that rounding sends to another must not
    # decide a mean error.
    if name.endswith("experts.down_proj") and ("topk_group" in vars(config) or config.model_type in UNGROUPED_SIGMOIDS):
        return 0, 0.4 * unit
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
        choice_biases = [(name, bias) for name, bias in model.named_buffers() if name.endswith("bias")]
        for name, weight in [*model.named_parameters(), *choice_biases]:
            weight.normal_(*mean_and_deviation(name, weight.shape[-1], config), generator=generator)
            if hasattr(config, "linear_num_key_heads") and "norm" in name and "linear_attn" not in name:
                weight.sub_(1)  # these models add it back
            weight.copy_(weight.bfloat16())
            weight.masked_fill_(weight.abs() < torch.finfo(torch.float16).tiny, 0)
    return model


def respell_as_version_4(path: Path) -> None:
    config = json.loads(path.read_text())
    if "rope_theta" in config["rope_parameters"]:  # version 4 had no settings for each type of layer
        rope = config.pop("rope_parameters")
        config |= {key: rope.pop(key) for key in ["rope_theta", "partial_rotary_factor"] if key in rope}
        config["rope_scaling"] = None if rope["rope_type"] == "default" else {"type": rope.pop("rope_type"), **rope}
    if len(set(config.get("layer_types", []))) == 1:
        del config["layer_types"]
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
