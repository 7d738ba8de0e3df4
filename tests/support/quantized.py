"""Writes quantized checkpoints with torch alone, each beside a plain one of the values that it stands for."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from checkpoints import write_checkpoint
from safetensors.torch import load_file, save_file

Tensors = dict[str, Any]

# It has biases, a shared expert and a dense layer. At 4 and 8 ranks, slices of an expert start inside groups of 128.
MODEL: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_key_value_heads": 2,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 384,
    "shared_expert_intermediate_size": 128,
    "intermediate_size": 640,
    "max_position_embeddings": 4096,
}
FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@dataclasses.dataclass(frozen=True)
class Written:
    folder: Path
    plain: Path  # in FP32


def is_projection(name: str) -> bool:
    return name.endswith("_proj.weight")


def write_source(folder: Path, family: str = "qwen2_moe", **changes: Any) -> Path:
    return roughen(write_checkpoint(folder, family, **MODEL | changes), is_projection)


def roughen(folder: Path, chosen: Callable[[str], bool]) -> Path:
    """Makes rows and columns differ in size, so that a wrong scale is far off."""
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(1)
    for name in sorted(filter(chosen, tensors)):
        rows, columns = tensors[name].shape
        gains = 2 ** (torch.rand(-(-rows // 32), -(-columns // 32), generator=generator) * 2.5 - 1.75)
        tensors[name] = (tensors[name] * spread(gains, 32, 32, tensors[name])).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    return folder


def save(folder: Path, source: Path, tensors: Tensors, settings: dict[str, Any] | None = None) -> Path:
    """In two shards that take turns, so that codes and their scales are in different files."""
    folder.mkdir(parents=True)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings} if settings else config))
    shards = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(sorted(tensors))}
    for shard in set(shards.values()):
        save_file({name: tensors[name].contiguous() for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder


def load(folder: Path) -> Tensors:
    return {name: tensor for file in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(file).items()}


def save_plain(root: Path, source: Path, values: Tensors) -> Path:
    return save(root / "plain", source, {name: tensor.float() for name, tensor in (load(source) | values).items()})


def spread(cells: Any, height: int, width: int, like: Any) -> Any:
    return cells.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[: like.shape[0], : like.shape[1]]


def largest(weight: Any, height: int, width: int) -> Any:
    return torch.nn.functional.max_pool2d(weight.float()[None], (height, width), ceil_mode=True)[0]


def pack(nibbles: Any, dtype: Any) -> Any:
    """Along rows, the first in the lowest bits."""
    nibbles = nibbles.to(torch.uint8).contiguous()
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).flatten().view(dtype).view(len(nibbles), -1)


def to_fp4(weight: Any, scales: Any) -> tuple[Any, Any]:
    table = torch.tensor(FP4_VALUES)
    index = torch.bucketize(weight.abs() / scales, (table[1:] + table[:-1]) / 2)
    return pack(index + 8 * (weight < 0), torch.uint8), table[index] * weight.sign() * scales


# Each takes a matrix, and returns its module's tensors and their values.


def fp8_blocks(weight: Any, powers_of_two: bool = False) -> tuple[Tensors, Any]:
    scales = largest(weight.abs(), 128, 128) / 448
    scales = scales.log2().ceil().exp2() if powers_of_two else scales
    codes = (weight / spread(scales, 128, 128, weight)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread(scales, 128, 128, weight)


def fp8_channels(weight: Any) -> tuple[Tensors, Any]:
    scales = weight.float().abs().amax(1) / 448
    codes = (weight / scales[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales[:, None]


def nvfp4(weight: Any) -> tuple[Tensors, Any]:
    outer = weight.float().abs().max() / (448 * 6)
    scales = (largest(weight.abs(), 1, 16) / 6 / outer).clamp(max=448).to(torch.float8_e4m3fn)
    codes, values = to_fp4(weight.float(), spread(scales, 1, 16, weight) * outer)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": outer, "input_scale": torch.ones(())}, values


def mxfp4(weight: Any) -> tuple[Tensors, Any]:
    powers = (largest(weight.abs(), 1, 32) / 6).log2().ceil()
    codes, values = to_fp4(weight.float(), spread(powers.exp2(), 1, 32, weight))
    return {"weight": codes, "weight_scale": (powers + 127).to(torch.uint8)}, values


def int4(weight: Any, *, group: int, symmetric: bool, method: str) -> tuple[Tensors, Any]:
    high, low = largest(weight, 1, group), -largest(-weight, 1, group)
    scales = (torch.maximum(high, -low) / 7 if symmetric else (high - low) / 15).half()
    zeros = torch.full_like(high, 8) if symmetric else (-low / scales).round().clamp(1, 15)
    step, zero = spread(scales, 1, group, weight), spread(zeros, 1, group, weight)
    codes = (weight / step + zero).round().clamp(0, 15)
    if method == "awq":
        order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        tensors = {"qweight": pack(codes[order].T, torch.int32), "qzeros": pack(zeros[order].T, torch.int32)}
    else:
        tensors = {
            "qweight": pack(codes, torch.int32).T,
            "qzeros": pack(zeros.T - int(method == "gptq"), torch.int32),
            "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // group,
        }
    return tensors | {"scales": scales.T}, (codes - zero) * step


WRITERS: dict[str, tuple[Callable[[Any], tuple[Tensors, Any]], dict[str, Any]]] = {
    "fp8": (fp8_blocks, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}),
    "fp8_channels": (fp8_channels, {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": ["lm_head"]}),
    "nvfp4": (nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}),
    "mxfp4": (mxfp4, {"quant_method": "modelopt", "quant_algo": "MXFP4", "ignore": ["lm_head"]}),
    "awq": (
        functools.partial(int4, group=128, symmetric=False, method="awq"),
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    ),
    "gptq": (
        functools.partial(int4, group=128, symmetric=True, method="gptq"),
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    ),
    "gptq_v2": (
        functools.partial(int4, group=64, symmetric=False, method="gptq_v2"),
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "checkpoint_format": "gptq_v2"},
    ),
}


def write_quantized(root: Path, source: Path, writer: str, chosen: Callable[[str], bool] = is_projection) -> Written:
    quantize, settings = WRITERS[writer]
    tensors, values = load(source), {}
    for name in list(filter(chosen, tensors)):
        parts, values[name] = quantize(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
    return Written(save(root / "quantized", source, tensors, settings), save_plain(root, source, values))
