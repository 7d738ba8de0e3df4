"""Times transformers on the CPU in the cases of `moebius bench step`, in BF16 and in FP32.

    python benchmarks/reports/cpu_peer.py ibm-granite/granite-3.1-1b-a400m-instruct --decode 32x128 --prefill 4x512

It runs the model's own weights on random tokens, and only the forward pass: no scheduling and no sampling.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

REPEATS = 5


def median_seconds(call: Callable[[], object]) -> float:
    call()
    marks = [time.perf_counter()]
    for _ in range(REPEATS):
        call()
        marks.append(time.perf_counter())
    return statistics.median(after - before for before, after in itertools.pairwise(marks))


def time_case(model: Any, phase: str, requests: int, tokens: int) -> float:
    def forward(new_tokens: int, cache: Any = None) -> Any:
        ids = torch.randint(model.config.vocab_size, (requests, new_tokens))
        return model(ids, past_key_values=cache, logits_to_keep=1).past_key_values

    if phase == "prefill":
        return median_seconds(lambda: forward(tokens))
    cache = forward(tokens)
    return median_seconds(lambda: forward(1, cache))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a folder")
    for phase in ["decode", "prefill"]:
        parser.add_argument(f"--{phase}", type=lambda text: text.split(","), default=[], metavar="NxTOKENS,...")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    arguments = parser.parse_args()

    print(f"transformers {transformers.__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    for dtype, experts in itertools.product(arguments.dtypes, ["grouped_mm", "eager"]):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=dtype, experts_implementation=experts
        )
        for phase in ["decode", "prefill"]:
            for case in getattr(arguments, phase):
                with torch.inference_mode():
                    seconds = time_case(model, phase, *map(int, case.split("x")))
                print(f"{dtype:8}  {experts:10}  {phase:7}  {case:>8}  {seconds * 1e3:8.1f} ms", flush=True)
        del model


if __name__ == "__main__":
    main()
