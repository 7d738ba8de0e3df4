"""`moebius plan` needs a config.json and nothing else."""

import re

import pytest
from serving import Server, run, strict_json
from small_models import QWEN3_235B, write_config

HEAD_BYTES = 128 * 4096 * 2  # of one head in one of the 235B's projections


def plan(model, *flags):
    result = run("plan", model, *flags, "--json")
    assert result.returncode == 0, result.stderr
    report = strict_json(result.stdout.encode())
    return report | {row["system"]: row for row in report["systems"]}


def test_qwen3_235b_on_eight_h200s(tmp_path):
    report = plan(write_config(tmp_path, **QWEN3_235B), "--ranks", 8, "--gpu-memory", "141GB")
    expert_bytes = 94 * 128 * 3 * 4096 * 1536 * 2
    token_bytes = 94 * 2 * 4 * 128 * 2
    for row in report["systems"]:
        assert row["weight_bytes"] > expert_bytes / 8
        assert row["weight_bytes"] + row["kv_bytes"] + row["buffer_bytes"] == row["total_bytes"]
        assert row["total_bytes"] == pytest.approx(report["arena_bytes"], rel=1e-3)
    switching = report["switching"]
    assert switching["gathered_bytes"] == 94 * HEAD_BYTES * (56 + 3 + 3 + 56)
    in_ep = switching["ep_tokens"] * token_bytes / 8 + switching["gathered_bytes"]
    spare_share = HEAD_BYTES * (8 + 1 + 1 + 8)
    assert switching["kv_bytes"] - spare_share == in_ep * 95 / 94 == switching["tp_tokens"] * token_bytes / 4 * 95 / 94
    assert switching["tp_tokens"] < report["tp"]["tp_tokens"]
    for layout in ["tp", "ep"]:
        tokens = f"{layout}_tokens"
        share = pytest.approx(switching[tokens] / report[layout][tokens])
        assert report[f"against_{layout}"] == {"tokens_share": share, "max_model_len_share": 1}
    assert 0 < report["overhead_share"] < 0.01
    assert report["switch"] == {
        "weight_bytes": expert_bytes * 7 / 8,
        "kv_bytes_per_token_to_ep": token_bytes,
        "kv_bytes_per_token_to_tp": 2 * token_bytes,
        "gathered_bytes_to_ep": 94 * 8 * HEAD_BYTES * (56 + 3 + 3 + 56),
    }


@pytest.mark.parametrize(("memory", "share"), [("80GB", 0.9), ("141GB", 0.97)])
def test_switching_costs_qwen3_235b_little_of_static_tps_capacity(tmp_path, memory, share):
    model = write_config(tmp_path, **QWEN3_235B | {"max_position_embeddings": 262144})
    report = plan(model, "--ranks", 8, "--gpu-memory", memory)
    assert report["against_tp"]["tokens_share"] >= share
    assert report["switching"]["max_model_len"] == report["tp"]["max_model_len"] == 262144
    assert report["switch"]["gathered_bytes_to_ep"] <= 0.35 * report["switch"]["weight_bytes"]
    whole = plan(model, "--ranks", 8, "--gpu-memory", memory, "--gather-weights", "off")["switching"]
    assert "gathered_bytes" not in whole
    assert report["switching"]["ep_tokens"] >= 0.9 * whole["ep_tokens"]


def test_a_length_that_only_tp_can_hold_is_planned(tmp_path):
    report = plan(write_config(tmp_path, **QWEN3_235B), "--ranks", 8, "--gpu-memory", "80GB", "--max-model-len", 40000)
    assert report["switching"]["max_model_len"] == 40000 > report["switching"]["ep_tokens"] / 8
    assert "error" in report["ep"]
    assert report["overhead_bytes"] > 0


def test_an_fp8_cache_holds_nearly_twice_the_tokens(tmp_path):
    flags = [write_config(tmp_path, **QWEN3_235B), "--ranks", 8, "--gpu-memory", "141GB", "--kv-cache-dtype"]
    bf16, fp8 = plan(*flags, "bf16"), plan(*flags, "fp8_e4m3")
    assert fp8["switching"]["ep_tokens"] / bf16["switching"]["ep_tokens"] == pytest.approx(256 / 132, rel=0.01)
    assert fp8["switch"]["kv_bytes_per_token_to_ep"] == 94 * 2 * 4 * 132


@pytest.mark.parametrize(
    ("settings", "flags", "formats", "bits"),
    [
        (None, ["-q", "fp8"], "FP8 in blocks of 128 x 128 (attention, experts), BF16 (the rest)", 8),
        ({"quant_method": "mxfp4"}, [], "MXFP4 (experts), BF16 (the rest)", 4.25),
    ],
)
def test_a_switch_moves_experts_in_their_own_format(tmp_path, settings, flags, formats, bits):
    model = write_config(tmp_path, **QWEN3_235B, quantization_config=settings)
    report = plan(model, "--ranks", 8, "--gpu-memory", "80GB", *flags)
    assert report["weight_formats"] == formats
    assert report["switch"]["weight_bytes"] == pytest.approx(94 * 128 * 3 * 4096 * 1536 * bits / 8 * 7 / 8, rel=2e-3)


HEADS_32_8 = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
HEADS_16_16 = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
# Published configs, with the models' numbers of parameters.
PUBLISHED = {
    "mixtral": (
        {**HEADS_32_8, "num_hidden_layers": 32, "vocab_size": 32000, "intermediate_size": 14336, "num_experts": 8},
        46.7e9,
    ),
    "llama": ({**HEADS_32_8, "num_hidden_layers": 32, "vocab_size": 128256, "intermediate_size": 14336}, 8.03e9),
    "olmoe": (
        {**HEADS_16_16, "num_hidden_layers": 16, "vocab_size": 50304, "intermediate_size": 1024, "num_experts": 64},
        6.92e9,
    ),
    "qwen2_moe": (
        {
            **HEADS_16_16,
            "num_hidden_layers": 24,
            "vocab_size": 151936,
            "moe_intermediate_size": 1408,
            "num_experts": 60,
        },
        14.32e9,
    ),
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_other_families_take_the_memory_of_their_parameters(tmp_path, family):
    config, parameters = PUBLISHED[family]
    model = write_config(tmp_path, model_type=family, **config)
    alone = plan(model, "--ranks", 1, "--gpu-memory", "141GB")["switching"]
    assert alone["weight_bytes"] == pytest.approx(2 * parameters, rel=1e-3)
    report = plan(model, "--ranks", 8, "--gpu-memory", "80GB")
    assert report["tp"]["weight_bytes"] < report["switching"]["weight_bytes"] == report["ep"]["weight_bytes"]
    assert (report["switch"]["weight_bytes"] == 0) == (family == "llama")


@pytest.mark.parametrize("size", ["80 gb", "80GiB", "80G", "81920MiB"])
def test_spellings_of_a_size(dummy_model, size):
    flags = [dummy_model[0], "--ranks", 2, "--gpu-memory"]
    assert plan(*flags, size) == plan(*flags, "80GB")


def test_a_system_that_does_not_fit_says_why_beside_those_that_do(tmp_path):
    result = run("plan", write_config(tmp_path, **QWEN3_235B), "--ranks", 8, "--gpu-memory", "70GB")
    assert result.returncode == 0
    assert re.search(r"^tp +\d", result.stdout, re.MULTILINE)
    assert re.search(r"^switching: .*GiB", result.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ranks", 8], "--gpu-memory"),
        (["--ranks", 8, "--gpu-memory", "141"], "--gpu-memory"),
        (["--ranks", 8, "--gpu-memory", "79,6GB"], "such as 79.6GB, not '79,6GB'"),
        (["--ranks", 2, "--gpu-memory", "80GB"], "GiB; use more GPUs, raise --gpu-memory-utilization, or lower"),
    ],
)
def test_errors_name_their_cause(tmp_path, flags, cause):
    result = run("plan", write_config(tmp_path, **QWEN3_235B), *flags)
    assert result.returncode != 0
    assert cause in result.stderr.splitlines()[-1]


@pytest.mark.gpu
def test_a_real_card_gets_the_arena_that_was_planned(dummy_model):
    flags = [dummy_model[0], "--ranks", 1, "--kv-cache-tokens", 2**20]
    planned = plan(*flags, "--gpu-memory", "80GB")["switching"]
    with Server(*flags, "--load-format", "dummy", "--device", "cuda") as server:
        assert server.get("/layout")["kv_pages_total"] * 16 == planned["tp_tokens"]
        assert f"{planned['buffer_bytes'] / 2**30:.2f} GiB" in server.log
