"""Times our kernels, then torch's on the same shapes, card and routing, and prints a Markdown table.

    python benchmarks/kernels/peers.py build/benchmarks/bench_kernels

It needs a torch built with CUDA. Torch is timed as we are: on a rested card, layers in rotation, replayed from a graph.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

LAYERS = 8
REPLAYS = 7
REST_SECONDS = 0.3  # a card at its power limit slows by a tenth
QUERY_HEADS, KV_HEADS, HEAD_SIZE = 32, 4, 128

Case = dict[str, Any]


def random(*shape: int, spread: float = 1.0) -> Any:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).uniform_(-spread, spread)


def microseconds(call: Callable[[int], object], layers: int = LAYERS) -> float:
    call(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in range(layers):
            call(layer)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    time.sleep(REST_SECONDS)
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return float(statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(REPLAYS))) * 1e3 / layers


def time_experts(case: Case) -> str:
    """Only the two products, on rows that are already gathered."""
    experts, hidden, width = case["experts"], case["hidden"], case["width"]
    ends = torch.tensor(case["counts"], device="cuda").view(LAYERS, experts).cumsum(1, dtype=torch.int32)
    rows = ends[:, -1].tolist()
    gate_up = random(LAYERS, experts, 2 * width, hidden, spread=0.04).mT
    down = random(LAYERS, experts, hidden, width, spread=0.04).mT
    inputs, activations = random(max(rows), hidden), random(max(rows), width)

    def both(layer: int) -> None:
        torch._grouped_mm(inputs[: rows[layer]], gate_up[layer], ends[layer])
        torch._grouped_mm(activations[: rows[layer]], down[layer], ends[layer])

    return f"{microseconds(both):.1f} (grouped GEMMs)"


def time_attention(case: Case) -> str:
    """Only attention itself, on a cache that is not paged."""
    prefill = case["kernel"] == "prefill"
    queries = random(case["requests"], QUERY_HEADS, case["tokens"] if prefill else 1, HEAD_SIZE)
    caches = random(LAYERS, 2, case["requests"], KV_HEADS, case["tokens"], HEAD_SIZE)

    def attend(layer: int) -> None:
        torch.nn.functional.scaled_dot_product_attention(queries, *caches[layer], is_causal=prefill, enable_gqa=True)

    times = []
    for name, backend in [("cuDNN", SDPBackend.CUDNN_ATTENTION), ("FlashAttention-2", SDPBackend.FLASH_ATTENTION)]:
        with sdpa_kernel(backend):
            times.append(f"{microseconds(attend):.1f} ({name})")
    return ", ".join(times)


def product_tflops(side: int = 8192) -> float:
    a, b = random(side, side), random(side, side)
    return 2 * side**3 / microseconds(lambda _: a @ b.T, layers=1) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench_kernels", help="the path of that program")
    command = [parser.parse_args().bench_kernels, "experts", "attention"]
    cases = map(json.loads, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines())

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: {product_tflops():.0f} TFLOP/s at 8192 cubed\n")
    print("| Kernel | Case | Moebius, us | torch, us |\n|---|---|---|---|")
    for case in cases:
        if case["kernel"] != "experts" and "," in case["case"]:  # in FP8, or from mid-context
            continue
        theirs = time_experts(case) if case["kernel"] == "experts" else time_attention(case)
        print(f"| {case['kernel']} | {case['case']} | {case['us']} | {theirs} |", flush=True)


if __name__ == "__main__":
    main()
