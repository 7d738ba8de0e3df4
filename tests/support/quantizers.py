"""Has the formats' own libraries quantize a checkpoint, and dequantize it again.

Each function imports its library, and takes a folder to write in and quantized.write_source's checkpoint.
"""

import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from quantized import MODEL, Tensors, Written, is_projection, largest, load, mxfp4, save, save_plain


def linear_modules(tensors: Tensors) -> Any:
    """The checkpoint's matrices under their own names, as llm-compressor parts transformers' fused experts."""
    root = torch.nn.Module()
    for name, weight in tensors.items():
        if weight.ndim == 2 and "embed_tokens" not in name:
            *path, last, _ = name.split(".")
            parent = root
            for part in path:
                if not hasattr(parent, part):
                    parent.add_module(part, torch.nn.Module())
                parent = getattr(parent, part)
            parent.add_module(last, torch.nn.Linear(*reversed(weight.shape), bias=False, dtype=weight.dtype))
            getattr(parent, last).weight.data = weight.clone()
    return root


def calibrate(module: Any) -> None:
    """By the least and the greatest weight, as llm-compressor's default observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight = module.quantization_scheme.weights, module.weight.data
    rows, columns = weight.shape
    cell = scheme.block_structure or (rows if scheme.strategy == "tensor" else 1, scheme.group_size or columns)
    outer = generate_gparam(weight.min(), weight.max()) if hasattr(module, "weight_global_scale") else None
    low, high = -largest(-weight, *cell), largest(weight, *cell)
    scales, zeros = calculate_qparams(low.to(weight.dtype), high.to(weight.dtype), scheme, outer)
    found = {"weight_scale": scales, "weight_zero_point": zeros, "weight_global_scale": outer}
    for name, parameter in module.named_parameters():
        if name != "weight":
            parameter.data.copy_(found[name].view(parameter.shape) if name in found else torch.ones(()))


def by_compressed_tensors(root: Path, source: Path, presets: dict[str, list[str]], ignore: list[str]) -> Written:
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tensors = load(source)
    model = linear_modules(tensors)
    apply_quantization_config(model, QuantizationConfig(config_groups=presets, ignore=ignore))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    for module in modules.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    values = {}
    for name, module in modules.items():
        del tensors[f"{name}.weight"]
        scheme = module.quantization_scheme
        parts = {
            key: part.float() if part.dtype == torch.bfloat16 else part for key, part in module.state_dict().items()
        }
        values[f"{name}.weight"] = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)[
            "weight"
        ]
    folder = save(root / "quantized", source, tensors | model.state_dict())
    compressor.update_config(folder)
    return Written(folder, save_plain(root, source, values))


def fused_experts(tensors: Tensors, alternate: bool) -> Tensors:
    """Takes the first layer's experts out of `tensors`."""
    stem = "model.layers.0.mlp.experts"
    gate, up, down = (
        torch.stack([tensors.pop(f"{stem}.{expert}.{role}_proj.weight") for expert in range(MODEL["num_experts"])])
        for role in ["gate", "up", "down"]
    )
    both = torch.stack([gate, up], 2 if alternate else 1).flatten(1, 2)
    return {f"{stem}.gate_up_proj": both, f"{stem}.down_proj": down}


def parted_experts(fused: Tensors, alternate: bool) -> Tensors:
    (stem, both), (_, down) = ((name.rpartition(".")[0], tensor) for name, tensor in fused.items())
    gate, up = (both[:, 0::2], both[:, 1::2]) if alternate else both.chunk(2, 1)
    roles = {"gate": gate, "up": up, "down": down}
    return {
        f"{stem}.{e}.{role}_proj.weight": stack[e].clone() for role, stack in roles.items() for e in range(len(down))
    }


def fp8_by_transformers(root: Path, source: Path, **settings: Any) -> Written:
    """Its experts are fused, as its own modules have them."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(**settings)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors, values = load(source), {}
    fused = fused_experts(tensors, alternate=False)
    for name, weight in (fused | {name: tensors[name] for name in tensors if is_projection(name)}).items():
        parts = Fp8Quantize(quantizer).convert({name: weight})
        values[name] = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
        tensors |= parts
    values |= parted_experts({name: values.pop(name) for name in fused}, alternate=False)
    return Written(save(root / "quantized", source, tensors, config.to_dict()), save_plain(root, source, values))


def mxfp4_by_transformers(root: Path, source: Path) -> Written:
    """As gpt-oss has its experts. Without a GPU, transformers only reads these."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, values = load(source), {}
    for name, stack in fused_experts(tensors, alternate=True).items():
        parts, _ = mxfp4(stack.flatten(0, 1))
        blocks = tensors[f"{name}_blocks"] = parts["weight"].view(*stack.shape[:2], -1, 16)
        scales = tensors[f"{name}_scales"] = parts["weight_scale"].view(blocks.shape[:-1])
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    folder = save(root / "quantized", source, tensors, transformers.Mxfp4Config().to_dict())
    return Written(folder, save_plain(root, source, parted_experts(values, alternate=True)))


def by_auto_round(root: Path, source: Path, form: str, **scheme: Any) -> Written:
    import tokenizers
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    rounder = AutoRound(str(source), tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **scheme)
    rounder.quantize_and_save(str(root / "quantized"), format=form)
    (folder,) = (path.parent for path in (root / "quantized").rglob("config.json"))
    (folder / "tokenizer.json").unlink()
    tensors, values = load(folder), {}
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        codes, zeros, scales = (tensors[f"{module}.{ending}"] for ending in ["qweight", "qzeros", "scales"])
        if form == "auto_awq":
            values[f"{module}.weight"] = dequantize_gemm(codes, zeros, scales.float(), 4, scheme["group_size"]).T
        else:
            linear = QuantLinear(4, scheme["group_size"], 8 * len(codes), codes.shape[1], bias=False)
            linear.qweight, linear.qzeros, linear.scales = codes, zeros, scales.float()
            values[f"{module}.weight"] = linear(torch.eye(8 * len(codes))).T
    return Written(folder, save_plain(root, source, values))


def by_modelopt(root: Path, source: Path, recipe: str, older: bool = False, fp8: str | None = None) -> Written:
    """With `older`, only hf_quant_config.json has the settings. `fp8` names modules that differ from the recipe."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    config = getattr(quantization, recipe)
    for kind in ["weight", "input"] if fp8 else []:
        config["quant_cfg"].append({"quantizer_name": f"{fp8}.{kind}_quantizer", "cfg": {"num_bits": (4, 3)}})
    quantization.quantize(model, config, lambda model: model(torch.arange(256)[None]))
    folder = root / "quantized"
    export_hf_checkpoint(model, export_dir=folder)
    if older:
        shutil.copy(source / "config.json", folder)
    tensors, values = load(folder), {}
    for name, weight in load(source).items():
        if (scales := tensors.get(f"{name}_scale")) is None:
            continue
        if tensors[name].dtype == torch.float8_e4m3fn:
            kind, blocks = FP8QTensor, {-1: 128, -2: 128} if scales.ndim == 4 else None
            scales = scales.view(len(scales) if scales.ndim else 1, -1)
        else:
            kind, blocks = (MXFP4QTensor, {-1: 32}) if scales.dtype == torch.uint8 else (NVFP4QTensor, {-1: 16})
            scales = scales.view(-1, 1) if kind is MXFP4QTensor else scales
        stored = kind(weight.shape, torch.float32, tensors[name])
        values[name] = stored.dequantize(scale=scales, block_sizes=blocks, double_scale=tensors.get(f"{name}_scale_2"))
    return Written(folder, save_plain(root, source, values))
