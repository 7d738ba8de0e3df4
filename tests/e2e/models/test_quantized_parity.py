"""A quantized checkpoint's logprobs agree with transformers' on its dequantized weights. `pytest -s` shows figures."""

import functools
import importlib.util
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import quantizers
import torch
from parity import MAX_ROUNDS, MIN_SWITCHES_IN_A_REPLY, Judge, Reference, complete_batch, mean_errors, switching
from quantized import write_quantized, write_source
from serving import Server

ROUTERS = ["re:.*mlp.gate$", "re:.*shared_expert_gate"]
MIXED = {"FP8_BLOCK": ["re:.*q_proj"], "FP8": ["re:.*[kv]_proj"], "NVFP4": ["re:.*mlp.*down_proj"], "W4A16": ["Linear"]}


def compressed(presets, ignore=("lm_head", *ROUTERS)):
    presets = {presets: ["Linear"]} if isinstance(presets, str) else presets
    write = functools.partial(quantizers.by_compressed_tensors, presets=presets, ignore=list(ignore))
    return "compressed_tensors", write


def auto_round(form, **scheme):
    return "auto_round", functools.partial(quantizers.by_auto_round, form=form, **scheme)


def modelopt(recipe, **options):
    return "modelopt", functools.partial(quantizers.by_modelopt, recipe=recipe, **options)


def own(writer):
    return "torch", functools.partial(write_quantized, writer=writer)


# The library, what writes with it, and the ranks. AutoRound and ModelOpt are not in the pinned environment.
CASES = {
    "fp8_fused_ue8m0": ("transformers", functools.partial(quantizers.fp8_by_transformers, scale_fmt="ue8m0"), 4),
    "fp8_by_tensor": ("transformers", functools.partial(quantizers.fp8_by_transformers, weight_block_size=None), 2),
    "mxfp4_fused": ("transformers", quantizers.mxfp4_by_transformers, 2),
    "compressed_fp8_channels_everywhere": (*compressed("FP8_DYNAMIC", ignore=[]), 2),
    "compressed_int4_asymmetric": (*compressed("W4A16_ASYM"), 4),
    "compressed_mxfp4": (*compressed("MXFP4"), 1),
    "compressed_mixed": (*compressed(MIXED, ignore=[*ROUTERS, "re:.*o_proj"]), 4),
    "own_awq": (*own("awq"), 2),
    "own_gptq": (*own("gptq"), 8),
    "own_gptq_v2": (*own("gptq_v2"), 1),
    "own_nvfp4": (*own("nvfp4"), 2),
    "auto_round_gptq": (*auto_round("auto_gptq", sym=True, group_size=128), 8),
    "auto_round_gptq_asymmetric": (*auto_round("auto_gptq", sym=False, group_size=32), 2),
    "auto_round_awq": (*auto_round("auto_awq", sym=False, group_size=128), 4),
    "auto_round_awq_symmetric": (*auto_round("auto_awq", sym=True, group_size=64), 2),
    "modelopt_fp8_older": (*modelopt("FP8_DEFAULT_CFG", older=True), 4),
    "modelopt_fp8_channels": (*modelopt("FP8_PER_CHANNEL_PER_TOKEN_CFG"), 2),
    "modelopt_fp8_blocks": (*modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"), 4),
    "modelopt_nvfp4": (*modelopt("NVFP4_DEFAULT_CFG"), 8),
    "modelopt_mixed": (*modelopt("NVFP4_MLP_ONLY_CFG", fp8="*self_attn.*_proj"), 4),
    "modelopt_mxfp4": (*modelopt("MXFP4_MLP_WEIGHT_ONLY_CFG"), 2),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source"))


def prompts_of(lengths):
    generator = random.Random(0)
    return [generator.choices(range(515), k=length) for length in lengths]


@pytest.mark.parametrize(("case", "exact"), [*((case, False) for case in CASES), ("own_gptq", True)])
def test_cpu_agrees_with_transformers(source, tmp_path, case, exact):
    library, write, ranks = CASES[case]
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    if case.startswith("auto_round_awq"):  # it fails to export Qwen2-MoE in this form
        source = write_source(tmp_path / "source", "qwen3_moe")
    if library in ("auto_round", "modelopt"):  # they change transformers' classes for good
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            written = pool.submit(write, tmp_path, source).result()
    else:
        written = write(tmp_path, source)
    prompts = prompts_of([1, 15, 17, 33, 49, 97])
    Judge(written.plain).check_server(
        "cpu", ranks, prompts, 32, start=lambda _, *flags: Server(written.folder, *flags), exact=exact
    )


class Fp8Inputs(torch.overrides.TorchFunctionMode):
    """Multiplies by an FP32 weight as by an FP8 one: its inputs are rounded to FP8 by token and group of 128."""

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        if function is not torch.nn.functional.linear or arguments[1].dtype != torch.float32:
            return function(*arguments, **(keywords or {}))
        inputs, weight, bias = (*arguments, None)[:3]
        groups = inputs.float().unflatten(-1, (-1, 128))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        rounded = (groups / scales).to(torch.float8_e4m3fn).float() * scales
        return function(rounded.flatten(-2), weight, None if bias is None else bias.float()).to(inputs.dtype)


def render_fp8(judge, replies):
    """The logprobs of BF16 transformers with exact FP8 weights and FP8 activations."""
    rendering = Reference(judge.model, torch.bfloat16, judge.fp32.model.device)
    for (name, weight), exact in zip(rendering.model.named_parameters(), judge.fp32.model.parameters(), strict=True):
        if name.endswith(("_proj", "_proj.weight")):
            weight.data = exact.data
    with Fp8Inputs():
        return rendering.logprobs(replies)


def fp8_failures(judge, label, replies):
    """Two renderings that round differently have mean errors some percent apart, and so may we."""
    truths = judge.fp32.logprobs(replies)
    ours = mean_errors(replies, [reply.logprobs for reply in replies], truths)
    theirs = mean_errors(replies, render_fp8(judge, replies), truths)
    lines = {part: f"{label} {part}: error {ours[part]:.4f}, FP8 in torch {theirs[part]:.4f}" for part in ours}
    print(*lines.values(), sep="; ")
    return [line for part, line in lines.items() if not ours[part] <= 1.1 * theirs[part]]


def long_steps_while_switching(server, prompts, tokens):
    """The prompts come in one request, and so share steps. Another such request is always under way."""
    for_load = {"prompt": prompts[:4], "max_tokens": 16}
    with switching(server), ThreadPoolExecutor(1) as pool:
        for _ in range(MAX_ROUNDS):
            batch = pool.submit(complete_batch, server, prompts, tokens)
            while not batch.done():
                server.post("/v1/completions", for_load)
            if all(reply.switches >= MIN_SWITCHES_IN_A_REPLY for reply in batch.result()):
                return batch.result()
    raise AssertionError("switches did not fall in the middle of decoding")


def steps_of(server):
    _, metrics = server.exchange("GET", "/metrics")
    (line,) = (line for line in metrics.splitlines() if line.startswith(b"moebius:steps_total"))
    return float(line.split()[-1])


def check_long_steps(written, device, ranks, tokens, fp8_inputs):
    prompts = prompts_of([40, 333, 500, 511, 512, 513, 640, 700, 800, 900, 1000, 1100])
    # A step has as many prompts' logprobs as there may be requests.
    limits = ["--max-num-seqs", 4096, "--max-num-batched-tokens", 4096, "--kv-cache-tokens", 131072]
    flags = ["--device", device, "--ranks", ranks, "--layout", "tp", "--no-enable-prefix-caching"]
    replies = {}
    with Server(written.folder, *flags, *limits, "--max-model-len", 2048) as server:
        for layout in ["tp", "ep"]:
            server.post("/layout", {"layout": layout})
            before = steps_of(server)
            complete_batch(server, prompts, 1)
            assert sum(map(len, prompts)) / (steps_of(server) - before) > 1000
            replies[layout] = complete_batch(server, prompts, tokens)
        replies["switching"] = long_steps_while_switching(server, prompts, tokens)
    judge = Judge(written.plain, "cuda" if torch.cuda.is_available() else "cpu")
    failures_of = functools.partial(fp8_failures, judge) if fp8_inputs else judge.failures
    failures = [line for mode in replies for line in failures_of(f"P={ranks} {mode}", replies[mode])]
    assert not failures, "\n".join(failures)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("writer", ["fp8", "fp8_channels", "gptq", "awq", "mxfp4", "nvfp4"])
def test_gpu_agrees_in_long_steps_under_load(source, tmp_path, writer, ranks):
    check_long_steps(write_quantized(tmp_path, source, writer), "cuda", ranks, 240, writer.startswith("fp8"))
