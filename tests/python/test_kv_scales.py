"""A checkpoint's scales reach an FP8 KV cache, in each layout and through updates and sleep."""

import pytest
import torch
from checkpoints import make_model
from safetensors.torch import load_file, save_file
from test_training import scores

LAYER = "model.layers.1.self_attn."
# So large that everything would round to zero.
HUGE = 2.0**30
SUITABLE = 2.0**-4


@pytest.fixture(scope="module")
def model():
    return make_model("qwen3_moe")


@pytest.fixture
def folder_with(model, tmp_path_factory):
    def write(scales, zeroed_value_rows=()):
        folder = tmp_path_factory.mktemp("scaled")
        model.save_pretrained(folder)
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors[LAYER + "v_proj.weight"][list(zeroed_value_rows)] = 0
        save_file(tensors | {LAYER + name: scale for name, scale in scales.items()}, folder / "model.safetensors")
        return folder

    return write


@pytest.fixture
def llm(start, folder_with):
    with start(folder_with({}), kv_cache_dtype="fp8", layout="tp") as llm:
        yield llm


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_heads_scale_reaches_that_head(start, folder_with, device):
    # Head 1 has only zeros for values, so its scale can change nothing, and head 0's must.
    cases = {
        "none": {},
        "first": {"v_scale": torch.tensor([SUITABLE, 1e-9])},
        "second": {"v_scale": torch.tensor([1e-9, SUITABLE])},
    }
    options = {"device": device, "ranks": 4, "kv_cache_dtype": "fp8", "enable_prefix_caching": False}
    results = {}
    with start(folder_with({}), **options) as llm:
        for case, scales in cases.items():
            llm.update_weights(
                folder_with(
                    {name: scale.view(2, 1, 1) for name, scale in scales.items()}, zeroed_value_rows=range(128, 256)
                )
            )
            for layout in ["tp", "ep"]:
                llm.set_layout(layout)
                results[case, layout] = scores(llm)
    for layout in ["tp", "ep"]:
        assert results["first", layout] != results["none", layout] == results["second", layout]


def test_every_dialect_means_the_same(llm, folder_with):
    dynamic = scores(llm)
    dialects = [
        {"k_scale": torch.tensor([SUITABLE]).bfloat16(), "v_scale": torch.tensor([SUITABLE]).half()},
        {
            "k_scale": torch.full([2, 1, 1], SUITABLE),
            "v_scale": torch.full([2, 1, 1], SUITABLE),
            "q_scale": torch.ones(8),
        },
        {
            "k_proj.k_scale": torch.tensor(SUITABLE),
            "v_proj.v_scale": torch.tensor(SUITABLE),
            "q_proj.q_scale": torch.tensor(1.0),
            "prob_scale": torch.tensor(0.0),
        },
        {"k_cache.scale": torch.tensor([SUITABLE]), "v_cache.scale": torch.tensor([SUITABLE])},
        {"kv_scale": torch.tensor(SUITABLE)},
    ]
    results = []
    for scales in dialects:
        llm.update_weights(folder_with(scales))
        results.append(scores(llm))
    assert all(result == results[0] != dynamic for result in results)


@pytest.mark.parametrize("scale", [1e-4, HUGE])
def test_a_scale_that_would_clip_or_drown_a_token_is_not_taken(llm, folder_with, scale):
    dynamic = scores(llm)
    llm.update_weights(folder_with({"kv_scale": torch.tensor(scale)}))
    assert scores(llm) == dynamic


def test_scales_last_until_they_are_replaced_or_dropped(llm, model, folder_with):
    dynamic = scores(llm)
    llm.update_weights(folder_with({"k_scale": torch.tensor(2 * SUITABLE), "v_scale": torch.tensor(SUITABLE)}))
    scaled = scores(llm)
    llm.update_weights(model.named_parameters())
    llm.sleep()
    llm.wake()
    assert scores(llm) == scaled != dynamic

    llm.update_weights(folder_with({}))
    assert scores(llm) == dynamic
    llm.update_weights({LAYER + "k_scale": torch.tensor(2 * SUITABLE)})
    llm.update_weights({LAYER + "v_scale": torch.tensor(SUITABLE)})
    assert scores(llm) == scaled

    llm.sleep(level=2)
    llm.wake()
    llm.update_weights(model.named_parameters())
    assert scores(llm) == dynamic


BAD_SCALES = [
    {"k_scale": torch.ones(3)},
    {"k_scale": torch.ones(2, 128)},
    {"k_scale": torch.ones(1, dtype=torch.int32)},
    {"v_scale": torch.tensor([1.0, 0.0])},
    {"v_proj.v_scale": torch.tensor(-1.0)},
    {"kv_scale": torch.tensor(torch.inf)},
    {"kv_scale": torch.tensor(torch.nan)},
    {"kv_scale": torch.tensor(1.0), "v_scale": torch.tensor(1.0)},
]


def test_a_bad_scale_is_named_and_changes_nothing(llm, start, folder_with):
    before = scores(llm)
    for scales in BAD_SCALES:
        with pytest.raises((ValueError, RuntimeError), match=LAYER + next(iter(scales))):
            llm.update_weights({LAYER + name: scale for name, scale in scales.items()})
    assert scores(llm) == before
    with pytest.raises((ValueError, RuntimeError), match=LAYER + "k_scale has shape"):
        start(folder_with(BAD_SCALES[0]), kv_cache_dtype="fp8")


def test_a_bf16_cache_ignores_them(start, folder_with):
    with start(folder_with({"k_scale": torch.ones(3), "v_scale": torch.tensor(HUGE)}), layout="tp") as llm:
        with_scales = scores(llm)
        llm.update_weights(folder_with({}))
        assert scores(llm) == with_scales
