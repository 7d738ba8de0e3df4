"""An FP8 KV cache is as accurate as a plain rendering of its scheme in torch. `pytest -s` shows the figures."""

import random

import pytest
import torch
import transformers
from checkpoints import make_model
from configs import TINY
from parity import Judge, Reference, complete_together, mean_errors
from quantized import write_quantized, write_source
from serving import Server

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FP8 = ["--kv-cache-dtype", "fp8"]
PROMPT_LENGTHS = [1, 15, 16, 17, 49, 97, 150, 260]
# The two round at different points, so each draws its own errors, and their means differ by chance.
MARGIN = 1.25


def through_fp8(lines):
    scales = (lines.abs().amax(-1, keepdim=True) / 448).clamp(min=2**-60).bfloat16().float()
    return (lines / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales


def attend(module, queries, keys, values, mask, scaling, **_):
    keys = through_fp8(keys.float() - module.key_offsets).to(queries.dtype)
    values = through_fp8(values.float()).to(queries.dtype)
    outputs = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, is_causal=True, scale=scaling, enable_gqa=True
    )
    return outputs.transpose(1, 2), None


transformers.AttentionInterface.register("fp8_cache", attend)


def rendering(folder, takes_off_bias=True):
    reference = Reference(folder, torch.bfloat16)
    reference.model.set_attn_implementation("fp8_cache")
    is_slow = reference.model.model.rotary_emb.inv_freq.repeat(2) <= 1 / 4096
    for layer in reference.model.model.layers:
        bias = layer.self_attn.k_proj.bias
        has_offsets = takes_off_bias and bias is not None
        layer.self_attn.key_offsets = bias.detach().view(-1, 1, len(is_slow)) * is_slow if has_offsets else 0
    return reference


def judge_of(model, folder):
    model.save_pretrained(folder)
    judge = Judge(folder, margin=MARGIN)
    judge.bf16 = rendering(folder)
    return judge


def with_outliers(model):
    """Key biases as Qwen2.5 has them: far larger than the rest of a key, in a few of the slowest channels."""
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data.view(-1, 32)[:, -3:] = torch.tensor([40, -25, 60])
    return model


def random_prompts(model):
    generator = random.Random(0)
    return [generator.choices(range(model.config.vocab_size), k=length) for length in PROMPT_LENGTHS]


def start(*arguments):
    return Server(*arguments, *FP8)


@pytest.mark.parametrize("device", DEVICES)
def test_every_layout_agrees_with_the_rendering(tmp_path, device):
    model = make_model("qwen3_moe")
    tokens = 64 if device == "cpu" else 240
    judge_of(model, tmp_path).check_server(device, 4, random_prompts(model), tokens, start=start)


@pytest.mark.parametrize("device", DEVICES)
def test_every_layout_agrees_with_quantized_weights_too(tmp_path, device):
    written = write_quantized(tmp_path, write_source(tmp_path / "source"), "gptq")
    judge = Judge(written.plain, margin=MARGIN)
    judge.bf16 = rendering(written.plain)
    prompts = random_prompts(judge.fp32.model)
    tokens = 64 if device == "cpu" else 240
    judge.check_server(device, 4, prompts, tokens, start=lambda _, *flags: start(written.folder, *flags))


class RoundingCache:
    """What a model hands its cache, it gets back rounded: a latent but not its turned key, and nothing in a window."""

    def __init__(self, config):
        self.config = config

    def update(self, keys, values, layer, *_):
        if hasattr(self.config, "kv_lora_rank"):
            return through_fp8(keys.float()).to(keys.dtype), values
        if self.config.layer_types[layer] == "sliding_attention":
            return keys, values
        return through_fp8(keys.float()).to(keys.dtype), through_fp8(values.float()).to(keys.dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe_text", "mimo_v2_flash"])
def test_other_mixers_agree_with_the_rendering(tmp_path, family, device):
    # Every token takes every expert. The margin has no room for the chance that rounding changes a choice.
    experts = (
        {"n_routed_experts": 3, "n_group": 1, "topk_group": 1} if "n_group" in TINY[family] else {"num_experts": 3}
    )
    model = make_model(family, **experts)
    model.save_pretrained(tmp_path)
    judge = Judge(tmp_path, margin=MARGIN)

    def with_cache(_module, arguments, keywords):
        return arguments, keywords | {"past_key_values": RoundingCache(model.config)}

    for name, module in judge.bf16.model.named_modules():
        if name.endswith("self_attn"):
            module.register_forward_pre_hook(with_cache, with_kwargs=True)
    judge.check_server(device, 2, random_prompts(model)[:-1], 48 if device == "cpu" else 240, start=start)


@pytest.mark.parametrize("device", DEVICES)
def test_keys_with_outlier_channels(tmp_path, device):
    model = with_outliers(make_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6}))
    judge = judge_of(model, tmp_path)
    with start(tmp_path, "--device", device, "--ranks", 2, "--kv-cache-tokens", 8192) as server:
        replies = complete_together(server, random_prompts(model), 64)
    assert not judge.failures("outliers", replies)

    truths = judge.fp32.logprobs(replies)
    ours = mean_errors(replies, [reply.logprobs for reply in replies], truths)
    naive = mean_errors(replies, rendering(tmp_path, takes_off_bias=False).logprobs(replies), truths)
    print("with the bias left in", naive)
    assert all(3 * ours[part] < naive[part] for part in ours)
