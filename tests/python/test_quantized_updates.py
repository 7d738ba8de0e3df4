"""A trainer's tensors go into a quantized model as a checkpoint's do."""

import random

import pytest
import torch
from quantized import load, write_quantized, write_source
from test_training import DEVICES, needs_torch_on, scores

from moebius import _tensors

QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source"), num_hidden_layers=1)


def shuffled(tensors, device):
    """A generator, so that they are written in parts."""
    names = random.Random(0).sample(sorted(tensors), len(tensors))
    return ((name, tensors[name].to(device)) for name in names)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("writer", "sends"), [("fp8", "values"), ("fp8_channels", "values"), ("fp8", "codes"), ("gptq", "codes")]
)
def test_tensors_in_any_order_fill_a_model_that_has_slept(start, source, tmp_path, monkeypatch, device, writer, sends):
    needs_torch_on(device)
    folder = write_quantized(tmp_path, source, writer).folder
    with start(folder, device=device, layout="tp") as llm:
        expected = scores(llm)
        llm.set_layout("ep")
        llm.sleep(level=2)
        llm.wake()
        monkeypatch.setattr(_tensors, "STAGING_BYTES", 200_000)
        llm.update_weights(shuffled(load(source if sends == "values" else folder), device))
        llm.set_layout("tp")
        assert scores(llm) == expected


def test_what_does_not_suit_the_format_is_refused_and_costs_no_weights(start, source, tmp_path):
    tensors = load(write_quantized(tmp_path, source, "fp8").folder)
    codes, scales = tensors[f"{QUERY}.weight"], tensors[f"{QUERY}.weight_scale_inv"]
    cases = [
        ({"weight": codes}, "weight_scale_inv is missing"),
        ({"weight_scale_inv": scales}, "weight is missing"),
        ({"weight": codes.bfloat16(), "weight_scale_inv": scales}, "cannot belong to it"),
        ({"weight": codes, "weight_scale_inv": scales[:1]}, "has shape"),
        ({"weight": codes, "weight_scale_inv": scales * torch.nan}, "holds a NaN"),
        ({"weight": codes.view(torch.uint8), "weight_scale_inv": scales}, "has dtype U8"),
        ({"qweight": codes.view(torch.int32)}, "has no tensor"),
    ]
    with start(source, quantization="fp8", layout="tp") as llm:
        before = scores(llm)
        for parts, cause in cases:
            with pytest.raises(ValueError, match=cause):
                llm.update_weights({f"{QUERY}.{ending}": part for ending, part in parts.items()})
        llm.update_weights({f"{QUERY}.weight": codes, f"{QUERY}.weight_scale_inv": scales})
        assert (scores(llm), llm.status().weight_version) == (before, "update-1")
