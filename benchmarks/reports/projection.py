"""Projects the decode step of Qwen3-235B-A22B on eight GPUs, from one. What it prints is not a measurement.

    python benchmarks/reports/projection.py build/moebius Qwen/Qwen3-235B-A22B

It times a one-rank model that has one rank's share of the work, on a whole card, with two numbers of layers: their
difference is a layer. To that it adds published times of the collectives on eight H200s. It leaves out the wait for
the busiest rank under EP, and the exchanges around the LM head.
"""

import argparse
import json
import subprocess
from typing import Any

import numpy

RANKS = 8
LAYERS = 94
TIMED_LAYERS = (2, 10)
BATCHES = [8, 32, 64, 128, 256, 512, 1024, 2048]

# Under EP a rank's requests each choose 8 of its 16 experts, which so get as many tokens as all ranks would send them.
# The LM head is split by vocabulary in both layouts, so EP's is timed as TP's.
RANK_SHAPES = {
    "tp": {"num_attention_heads": 8, "num_key_value_heads": 1, "moe_intermediate_size": 192},
    "ep": {"num_experts": 16},
}
VOCABULARY_SHARD = {"vocab_size": 18992, "eos_token_id": 0}

# Microseconds at hidden size 4096, from NVIDIA's tables in github.com/ai-dynamo/aiconfigurator.
ALL_REDUCE = {1: 3.5, 8: 4.6, 64: 11, 256: 18, 2048: 87}  # by tokens; the best custom kernel
DISPATCH_AND_COMBINE = {1: 21, 8: 22, 32: 31, 128: 63, 256: 115}  # by tokens a rank; DeepEP, which dispatches FP8


def published_seconds(table: dict[int, Any], tokens: int) -> float:
    return 1e-6 * float(numpy.interp(tokens, list(table), list(table.values())))


def time_rank(command: list[str], layout: str, context: int) -> tuple[str, Any, Any]:
    """Returns the hardware, and for each batch the seconds of a layer and of the rest of a step."""
    loads = ",".join(f"{batch if layout == 'tp' else batch // RANKS}x{context}" for batch in BATCHES)
    seconds = []
    for layers in TIMED_LAYERS:
        shape = RANK_SHAPES[layout] | VOCABULARY_SHARD | {"num_hidden_layers": layers}
        flags = ["--ranks", "1", "--load-format", "dummy", "--hf-overrides", json.dumps(shape), "--decode", loads]
        report = json.loads(subprocess.run([*command, *flags, "--json"], stdout=subprocess.PIPE, check=True).stdout)
        seconds.append([case["seconds"] for case in report["cases"]])
    layer, rest = numpy.polyfit(TIMED_LAYERS, seconds, 1)
    return report["hardware"], layer, rest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("model", help="Qwen3-235B-A22B's id, or a folder with its config.json")
    parser.add_argument("--context", type=int, default=512, help="the tokens of each request")
    arguments = parser.parse_args()
    command = [arguments.binary, "bench", "step", arguments.model]
    hardware, tp_layer, rest = time_rank(command, "tp", arguments.context)
    _, ep_layer, _ = time_rank(command, "ep", arguments.context)

    print(f"A projection for {RANKS} GPUs with the H200's NVLink, from kernels timed on {hardware}")
    print("requests  TP ms  of it collectives  EP ms  of it collectives")
    for i, batch in enumerate(BATCHES):
        tp_links = LAYERS * 2 * published_seconds(ALL_REDUCE, batch)
        ep_links = LAYERS * published_seconds(DISPATCH_AND_COMBINE, batch // RANKS)
        tp, ep = rest[i] + LAYERS * tp_layer[i] + tp_links, rest[i] + LAYERS * ep_layer[i] + ep_links
        print(f"{batch:8}  {tp * 1e3:5.1f}  {tp_links * 1e3:17.1f}  {ep * 1e3:5.1f}  {ep_links * 1e3:17.1f}")


if __name__ == "__main__":
    main()
