"""Times steps of each model family at its published widths, on one GPU, with dummy weights.

    python benchmarks/reports/families.py build/moebius [MODEL...]

Each model is cut to the layers that fit in about 100 GB in BF16. With --write, it only writes their configs, which
the other benchmarks of `moebius bench` can then take.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import transformers

DEEPSEEK_V2_LITE = {
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts_per_tok": 6,
    "first_k_dense_replace": 1,
    "q_lora_rank": None,
}
KIMI_K2 = {
    "n_routed_experts": 384,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_group": 1,
    "topk_group": 1,
    "vocab_size": 163840,
}
ONLY_EXPERT_LAYERS = {"first_k_dense_replace": 0}

# A family, its layers, and where the model differs from transformers' defaults for the family.
MODELS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "GLM-4.5-Air": ("glm4_moe", 20, {"head_dim": 128, "attention_bias": True}),
    "MiniMax-M2": ("minimax_m2", 12, {"partial_rotary_factor": 0.5}),
    "Hy3": ("hy_v3", 12, {}),
    "Qwen3.5-35B": ("qwen3_5_moe_text", 40, {}),
    "Qwen3-Next": ("qwen3_next", 24, {}),
    "DeepSeek-V2-Lite": ("deepseek_v2", 27, DEEPSEEK_V2_LITE),
    "DeepSeek-V3": ("deepseek_v3", 4, ONLY_EXPERT_LAYERS),
    "Kimi-K2": ("deepseek_v3", 3, KIMI_K2 | ONLY_EXPERT_LAYERS),
    "GLM-4.7-Flash": ("glm4_moe_lite", 47, {}),
    "DeepSeek-V3.2": ("deepseek_v32", 4, ONLY_EXPERT_LAYERS),
    "GLM-5": ("glm_moe_dsa", 5, ONLY_EXPERT_LAYERS),
    "gpt-oss-120b": ("gpt_oss", 14, {}),
    "MiMo-V2-Flash": ("mimo_v2_flash", 7, {}),
}


def write_config(name: str, parent: Path) -> Path:
    family, layers, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers, max_position_embeddings=2**17, **settings
    )
    config.save_pretrained(parent / name)
    return parent / name


def describe(case: dict[str, Any], layers: int) -> str:
    seconds, floor = case["seconds"], case["floor_seconds"]
    if case["requests"] == 1:
        return f"{seconds * 1e3:.2f} (+{(seconds - floor) * 1e6 / layers:.0f} µs a layer)"
    return f"{seconds * 1e3:.2f} ({seconds / floor:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("models", nargs="*", choices=MODELS, metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="write a folder for each model there, and stop")
    arguments, flags = parser.parse_known_args()
    names = arguments.models or list(MODELS)
    if arguments.write:
        for name in names:
            write_config(name, arguments.write)
        return

    flags += ["--load-format", "dummy", "--ranks", "1", "--max-num-seqs", "256", "--max-model-len", "2048"]
    flags += ["--decode", "1x1024,32x1024,256x512", "--prefill", "8x1024", "--json"]
    print("| Step, ms | Layers | Decode, 1 x 1,024 | 32 x 1,024 | 256 x 512 | Prefill, 8 x 1,024 |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            command = [arguments.binary, "bench", "step", write_config(name, Path(scratch)), *flags]
            report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            layers = MODELS[name][1]
            print(f"| {name} | {layers} | {' | '.join(describe(case, layers) for case in report['cases'])} |")


if __name__ == "__main__":
    main()
