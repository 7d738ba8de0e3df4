"""`moebius bench step` reports the work that was really done. How fast is for benchmarks to say."""

import json

import pytest
from serving import run


def bench(model, *flags):
    return run("bench", "step", *model, "--max-model-len", 256, "--steps", 5, "--rounds", 1, *flags)


def test_every_case_runs_in_both_layouts(dummy_model):
    result = bench(dummy_model, "--decode", "1x20,40x33", "--prefill", "3x100", "--mixed", 9, "--tflops", 0.5, "--json")
    report = json.loads(result.stdout)
    config = json.loads((dummy_model[0] / "config.json").read_text())
    assert report["flops_per_second"] == 0.5e12
    assert report["read_bytes_per_second"] > 0
    cases = [(case["layout"], case["phase"], case["requests"], case["prompt_tokens"]) for case in report["cases"]]
    loads = [("decode", 1, 20), ("decode", 40, 33), ("mixed", 1, 20), ("mixed", 40, 33), ("prefill", 3, 100)]
    assert cases == [(layout, *load) for layout in ["tp", "ep"] for load in loads]
    for case in report["cases"]:
        assert 0 <= case["idle_share"] < 1
        assert case["launch_seconds"] > 0
        if (case["phase"], case["requests"]) == ("decode", 1):
            assert case["experts_per_layer"] == config["num_experts_per_tok"]
        else:
            assert config["num_experts_per_tok"] < case["experts_per_layer"] <= config["num_experts"]


def test_masked_requests_decode_together(dummy_model):
    cases = json.loads(bench(dummy_model, "--decode", "9x20", "--masked", "--layout", "tp", "--json").stdout)["cases"]
    assert [(case["phase"], case["requests"]) for case in cases] == [("decode", 9), ("masked", 9)]


def test_drafts_are_verified_and_read_more_experts(dummy_model):
    config = json.loads((dummy_model[0] / "config.json").read_text())
    for case in json.loads(bench(dummy_model, "--decode", "1x20", "--drafts", 3, "--json").stdout)["cases"]:
        assert case["drafts"] == 3
        assert case["experts_per_layer"] > config["num_experts_per_tok"]


def test_the_ratio_is_to_the_time_that_the_models_arithmetic_needs(dummy_model):
    # At a million operations a second the arithmetic is the whole roofline, whatever this machine's memory does.
    report = json.loads(bench(dummy_model, "--prefill", "3x100", "--tflops", 1e-6, "--json").stdout)
    # A token meets these weights in each of TINY_CONFIG's two layers: Q, K and V; the output; the router; two experts.
    weights = 64 * (128 + 64 + 64) + 128 * 64 + 64 * 4 + 2 * 3 * 64 * 64
    attention = 2 * 128 * 50  # scores and values, over half of the prompt on average
    products = 2 * 300 * (weights + attention) + 3 * 64 * 320  # only a prompt's last token gets logits
    expected_seconds = 2 * products / 1e6
    prefills = [case for case in report["cases"] if case["phase"] == "prefill"]
    assert [case["layout"] for case in prefills] == ["tp", "ep"]
    for case in prefills:
        assert case["floor_seconds"] == pytest.approx(expected_seconds)
        assert case["seconds"] > 0
        assert case["ratio"] == pytest.approx(case["seconds"] / expected_seconds)


def test_quantized_weights_run_and_have_fewer_bytes_to_read(dummy_model):
    def least_bytes(*flags):
        report = json.loads(bench(dummy_model, "--decode", "1x20", "--tflops", 1e6, "--json", *flags).stdout)
        assert [case["layout"] for case in report["cases"] if case["seconds"] > 0] == ["tp", "ep"]
        return [case["floor_seconds"] * report["read_bytes_per_second"] for case in report["cases"]]

    quantized = least_bytes("--hf-overrides", '{"quantization_config": {"quant_method": "mxfp4"}}')
    # A token meets two experts in each of two layers, and a weight shrinks from 16 bits to 4.25.
    saved = 2 * 2 * 3 * 64 * 64 * (16 - 4.25) / 8
    assert quantized == pytest.approx([plain - saved for plain in least_bytes()], rel=1e-4)


def test_balancing_evens_out_skewed_routing(dummy_model):
    flags = ["--layouts", "ep", "--decode", "128x8", "--steps", 200, "--distinct-tokens", 2, "--max-model-len", 256]
    result = run("bench", "balance", *dummy_model, *flags, "--kv-cache-tokens", 32768, "--json")
    assert result.returncode == 0, result.stderr
    (case,) = json.loads(result.stdout)["cases"]
    assert case["swaps"] >= case["moves"] > 0
    assert case["imbalance_after"] < case["imbalance_before"]
    assert case["longest_gap_over_step"] >= case["median_gap_over_step"] > 0


def test_updates_are_timed_in_both_layouts(dummy_model):
    result = run("bench", "update", *dummy_model, "--bucket-mib", 1, "--trainer-dtype", "float32", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["sent_bytes"] == 2 * report["kept_bytes"]
    assert [case["layout"] for case in report["cases"]] == ["tp", "ep"]
    for case in report["cases"]:
        assert case["buckets"] >= report["sent_bytes"] / 2**20
        assert case["bytes_per_second"] == pytest.approx(3 * report["kept_bytes"] / case["seconds"])


def test_the_table_has_a_row_for_a_case(dummy_model):
    *_, heading, row = bench(dummy_model, "--layout", "ep", "--decode", "2X16").stdout.splitlines()
    assert heading.split()[:4] == ["layout", "phase", "requests", "tokens"]
    assert row.split()[:4] == ["ep", "decode", "2", "16"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--decode", "32"], "REQUESTSxTOKENS"),
        (["--prefill", "0x8"], "REQUESTSxTOKENS"),
        (["--decode", "1x300"], "256"),
        (["--decode", "1x254"], "cannot decode together"),
        (["--decode", "8x200", "--kv-cache-tokens", 1024], "cannot decode together"),
        (["--decode", "8x16", "--max-num-seqs", 4], "room for 4"),
    ],
)
def test_a_case_that_cannot_run_is_an_error(dummy_model, flags, cause):
    result = bench(dummy_model, *flags)
    assert result.returncode != 0
    assert cause in result.stderr.splitlines()[-1]
