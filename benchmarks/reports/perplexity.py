"""Measures a BF16 model's perplexity on a text file: as it is, with FP8 weights, and with an FP8 KV cache.

    python benchmarks/reports/perplexity.py ibm-granite/granite-3.1-1b-a400m-instruct book.txt

The start of the text is cut into windows, and every token of a window but its first is scored.
"""

import argparse
import math
import statistics
from pathlib import Path
from typing import Any

import transformers

from moebius import LLM, SamplingParams

CASES: dict[str, dict[str, Any]] = {
    "BF16": {},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 KV cache": {"kv_cache_dtype": "fp8"},
    "Both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def logprobs_of(llm: LLM, windows: list[list[int]]) -> list[float]:
    results = llm.generate(windows, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return [
        choices[token].logprob
        for result in results
        for token, choices in zip(result.prompt_token_ids, result.prompt_logprobs or [], strict=True)
        if choices is not None
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-tokens", type=int, default=1024)
    parser.add_argument("--ranks", type=int, default=1)
    arguments = parser.parse_args()

    length, count = arguments.window_tokens, arguments.windows
    if length < 3 or count < 1:
        parser.error("there must be at least one window, of at least three tokens")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer.encode(arguments.text.read_text(encoding="utf-8"), add_special_tokens=False, verbose=False)
    if len(tokens) < count * length:
        parser.error(f"{arguments.text} has {len(tokens)} tokens, and the windows need {count * length}")
    windows = [tokens[first : first + length] for first in range(0, count * length, length)]

    print("case          perplexity  change, with its standard error  mean change of a logprob")
    baseline: list[float] = []
    for name, options in CASES.items():
        with LLM(arguments.model, ranks=arguments.ranks, max_model_len=length + 1, **options) as llm:
            logprobs = logprobs_of(llm, windows)
        baseline = baseline or logprobs
        losses = [before - after for before, after in zip(baseline, logprobs, strict=True)]
        error = statistics.stdev(losses) / math.sqrt(len(losses))
        change = f"{math.expm1(statistics.fmean(losses)):+.2%} +- {error:.2%}"
        distance = statistics.fmean(map(abs, losses))
        print(f"{name:12}  {math.exp(-statistics.fmean(logprobs)):10.3f}  {change:>31}  {distance:24.4f}", flush=True)


if __name__ == "__main__":
    main()
