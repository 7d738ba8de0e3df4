"""The tensors say which modules are quantized, and one that is not as its format has it is named."""

import functools
import json
import shutil

import pytest
import torch
from quantized import WRITERS, is_projection, load, save, write_quantized, write_source
from quantizers import by_compressed_tensors
from serving import Server, run, strict_json
from sglang_client import generate, logprobs_of

SMALL = ["--device", "cpu", "--kv-cache-tokens", 1024, "--layout", "tp", "--no-enable-prefix-caching"]
KEY = "model.layers.0.self_attn.k_proj"
DOWN = "model.layers.0.mlp.experts.5.down_proj"
EMBEDDING = "model.embed_tokens"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def quantized(source, tmp_path_factory):
    return functools.cache(lambda writer: write_quantized(tmp_path_factory.mktemp(writer), source, writer).folder)


def scores(server):
    return logprobs_of(generate(server, list(range(5, 25)), 8, temperature=0))


def serve_scores(folder, *flags):
    with Server(folder, *SMALL, *flags) as server:
        return scores(server), server.log


def last_is(value):
    def change(tensor):
        changed = tensor.clone()
        changed.view(-1)[-1] = value
        return changed

    return change


# The writer, the tensor, what becomes of it, and what the error says besides its name.
SPOILED = {
    "no scale": ("fp8", f"{DOWN}.weight_scale_inv", None, "is missing"),
    "no second scale": ("nvfp4", f"{KEY}.weight_scale_2", None, "is missing"),
    "no zero points": ("awq", f"{DOWN}.qzeros", None, "is missing"),
    "no codes": ("gptq", f"{DOWN}.qweight", None, "is missing"),
    "transposed scales": ("fp8", f"{DOWN}.weight_scale_inv", lambda scales: scales.T, "has shape [3,2]"),
    "other groups": ("gptq", f"{KEY}.scales", lambda scales: scales.repeat(2, 1), "has shape [4,128]"),
    "e5m2": ("fp8", f"{KEY}.weight", lambda codes: codes.view(torch.float8_e5m2), "F8_E5M2"),
    "widened codes": ("fp8", f"{KEY}.weight", lambda codes: codes.bfloat16(), "not quantized"),
    "NaN code": ("fp8", f"{DOWN}.weight", last_is(torch.nan), "holds a NaN"),
    "NaN scale": ("nvfp4", f"{DOWN}.weight_scale", last_is(torch.nan), "holds a NaN"),
    "infinite scale": ("awq", f"{KEY}.scales", last_is(torch.inf), "or an infinity"),
    "negative scale": ("nvfp4", f"{KEY}.weight_scale", last_is(-1), "negative"),
    "huge scale": ("mxfp4", f"{KEY}.weight_scale", last_is(145), "takes none above 131072"),
    "asymmetric after all": ("gptq", f"{DOWN}.qzeros", last_is(0x77777767), "zero point of 7"),
    "act-order": ("gptq", f"{DOWN}.g_idx", lambda groups: groups.roll(1), "act-order"),
    "a bias": ("gptq", f"{DOWN}.bias", lambda _: torch.ones(256), "is not zero"),
    "scaled inputs": ("nvfp4", f"{KEY}.pre_quant_scale", lambda _: torch.ones(256), "has no tensor"),
    "embedding": ("fp8", f"{EMBEDDING}.weight_scale_inv", lambda _: torch.ones(5, 2), "quantized embedding"),
}


def spoil(folder, source, good, case):
    writer, name, change, _ = SPOILED[case]
    tensors = load(good)
    before = tensors.pop(name, None)
    return save(folder, source, tensors | ({name: change(before)} if change else {}), WRITERS[writer][1])


def refusal(folder, *flags):
    result = run("serve", folder, *SMALL, "--port", 0, *flags)
    assert result.returncode == 1
    return result.stderr


@pytest.mark.parametrize("case", SPOILED)
def test_a_spoiled_tensor_is_named(source, quantized, tmp_path, case):
    writer, name, _, cause = SPOILED[case]
    message = refusal(spoil(tmp_path / "spoiled", source, quantized(writer), case))
    assert name in message and cause in message, message


def test_codes_are_never_read_as_another_format(source, quantized, tmp_path):
    assert "F8_E4M3" in refusal(save(tmp_path / "unsaid", source, load(quantized("fp8"))))
    assert "qweight has shape" in refusal(save(tmp_path / "awq", source, load(quantized("awq")), WRITERS["gptq"][1]))
    assert "quant_method is gptq" in refusal(quantized("gptq"), "--quantization", "awq")
    but_one = write_quantized(tmp_path, source, "fp8", lambda name: is_projection(name) and DOWN not in name)
    assert f"{DOWN} is BF16" in refusal(but_one.folder)


def test_the_tensors_overrule_the_lists_and_harmless_ones_change_nothing(source, tmp_path):
    written = write_quantized(tmp_path, source, "gptq", lambda name: ".experts." in name)
    expected, log = serve_scores(written.folder, "-q", "moe_wna16")
    assert "The weights are INT4 with FP16 scales in groups of 128 (experts), BF16 (the rest)" in log
    extras = {f"{DOWN}.bias": torch.zeros(256), f"{KEY}.k_scale": torch.ones(()), f"{KEY}.input_scale": torch.ones(1)}
    settings = WRITERS["gptq"][1] | {"dynamic": {"-:.*experts": {}}}
    assert serve_scores(save(tmp_path / "listed", source, load(written.folder) | extras, settings))[0] == expected


def test_the_flag_quantizes_as_torch_does(source, quantized):
    assert serve_scores(source, "--quantization", "fp8")[0] == serve_scores(quantized("fp8"))[0]


@pytest.mark.parametrize("writer", ["fp8", "gptq", "nvfp4"])
def test_an_update_from_disk_is_held_to_the_same_rules(source, quantized, tmp_path, writer):
    def update(folder):
        return server.request("POST", "/update_weights_from_disk", {"model_path": str(folder)})

    expected, _ = serve_scores(quantized(writer))
    with Server(quantized(writer), *SMALL, "--load-format", "dummy") as server:
        server.post("/layout", {"layout": "ep"})
        assert update(quantized(writer))[0] == 200
        server.post("/layout", {"layout": "tp"})
        assert scores(server) == expected
        for case in [case for case in SPOILED if SPOILED[case][0] == writer]:
            status, reply = update(spoil(tmp_path / case, source, quantized(writer), case))
            assert status == 400 and SPOILED[case][1] in reply["message"], reply
        status, reply = update(quantized("awq"))
        assert status == 400 and "quant_method is awq" in reply["message"]
        status, reply = update(source)
        assert status == 200 if writer == "fp8" else "only FP8 is quantized" in json.dumps(reply)
        assert scores(server) == expected


def test_zero_points_of_an_unknown_format_are_not_taken(quantized, tmp_path):
    bare = shutil.copytree(quantized("gptq_v2"), tmp_path / "bare", ignore=shutil.ignore_patterns("config.json"))
    with Server(quantized("gptq_v2"), *SMALL) as server:
        status, reply = server.request("POST", "/update_weights_from_disk", {"model_path": str(bare)})
        assert status == 400 and "do not tell gptq from gptq_v2" in reply["message"], reply


def test_several_schemes_are_told_apart_by_their_tensors(source, tmp_path):
    pytest.importorskip("compressed_tensors")
    presets = {"FP8_BLOCK": ["re:.*q_proj"], "FP8_DYNAMIC": ["re:.*v_proj"], "W4A16_ASYM": [KEY], "W4A16": ["Linear"]}
    folder = by_compressed_tensors(tmp_path, source, presets, ["re:.*gate$"]).folder
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    expected, log = serve_scores(folder)
    planned = strict_json(run("plan", folder, "--ranks", 2, "--gpu-memory", "80GB", "--json").stdout.encode())
    assert planned["weight_formats"].count("(") == 5 and planned["weight_formats"] in log

    tensors = load(folder)
    del tensors[f"{KEY}.weight_zero_point"]
    assert f"{KEY}.weight_zero_point is missing" in refusal(save(tmp_path / "lacking", source, tensors, settings))
    for group in settings["config_groups"].values():
        group["targets"] = ["Linear"] if group["weights"]["type"] == "float" else []
    assert serve_scores(save(tmp_path / "mislisted", source, load(folder), settings))[0] == expected
