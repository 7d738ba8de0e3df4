"""Each family loads as its makers publish it: in their spellings, beside a vision tower, and in their number format."""

import functools
import random

import pytest
import quantizers
import torch
import transformers
from checkpoints import make_model, write_checkpoint
from configs import TINY
from parity import Judge, complete, complete_batch
from published import MAKERS, publish
from quantized import WRITERS, Written, fp8_blocks, load, mxfp4, roughen, save, save_plain, write_quantized
from serving import Server

FLAGS = ["--device", "cpu", "--ranks", 2, "--layout", "tp", "--max-num-seqs", 4, "--kv-cache-tokens", 1024]
PROMPT = list(range(3, 500, 13))


def reply_of(folder, *flags):
    with Server(folder, *FLAGS, *flags) as server:
        return complete(server, PROMPT, max_tokens=4, seed=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save_and_ask(family):
        folder = write_checkpoint(tmp_path_factory.mktemp(family), family)
        return folder, reply_of(folder)

    return save_and_ask


@pytest.mark.parametrize("model_type", MAKERS)
def test_the_makers_form_loads_and_updates_as_the_same_model(saved, tmp_path, model_type):
    source, expected = saved(MAKERS[model_type][0])
    folder = publish(tmp_path / "published", source, model_type)
    with Server(folder, *FLAGS, "--load-format", "dummy") as server:
        server.post("/layout", {"layout": "ep"})
        server.post("/update_weights_from_disk", {"model_path": str(folder)})
        server.post("/layout", {"layout": "tp"})
        assert complete(server, PROMPT, max_tokens=4, seed=1) == expected


def test_choice_biases_keep_the_bits_that_bf16_lacks(saved, tmp_path):
    """Raising them all alike changes no choice, unless they are then rounded."""
    source, expected = saved("hy_v3")
    raised = {name: tensor.float() + 256 for name, tensor in load(source).items() if name.endswith("expert_bias")}
    assert raised and reply_of(save(tmp_path / "raised", source, load(source) | raised)) == expected


def test_a_model_without_shared_experts_has_empty_ones(saved, tmp_path):
    source, _ = saved("deepseek_v3")
    tensors = load(source)
    empty = {name: tensors.pop(name)[:0] for name in list(tensors) if "shared_experts" in name}
    folders = [save(tmp_path / "empty", source, tensors | empty), save(tmp_path / "absent", source, tensors)]
    first, second = (reply_of(folder, "--hf-overrides", '{"n_shared_experts": 0}') for folder in folders)
    assert empty and first == second


TOWERS = {
    "qwen3_5_moe": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128},
    "kimi_k25": {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2},
}


@pytest.mark.parametrize("published_names", [True, False])
@pytest.mark.parametrize("model_type", TOWERS)
def test_a_vision_tower_that_transformers_saved_is_skipped(saved, tmp_path, model_type, published_names):
    family = MAKERS[model_type][0]
    text = make_model(family)
    parts = {"text_config": text.config.to_dict(), "vision_config": TOWERS[model_type], "tie_word_embeddings": False}
    whole = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(model_type, **parts))
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head = text.lm_head
    whole.save_pretrained(tmp_path, save_original_format=published_names)
    assert reply_of(tmp_path) == saved(family)[1]


def test_overrides_cut_listed_layers_inside_text_config(saved, tmp_path):
    source, whole = saved("qwen3_5_moe_text")
    folder = publish(tmp_path / "published", source, "qwen3_5_moe")
    cut = reply_of(source, "--hf-overrides", '{"num_hidden_layers": 2}')
    assert reply_of(folder, "--hf-overrides", '{"text_config": {"num_hidden_layers": 2}}') == cut != whole


def is_matrix(name):
    """What the makers quantize."""
    endings = ["_proj", "_mqa", "_qkv", "_qkvz", "_z", "w1", "w2", "w3", "wq_b", "wk"]
    return name.endswith(tuple(f"{ending}.weight" for ending in endings)) and "weights_proj" not in name


def own(writer, chosen=is_matrix):
    return functools.partial(write_quantized, writer=writer, chosen=chosen)


def compressed(presets, *ignore):
    def write(root, source):
        pytest.importorskip("compressed_tensors")
        return quantizers.by_compressed_tensors(root, source, presets, ["lm_head", "re:.*gate$", *ignore])

    return write


def fp8_with_ue8m0(root, source):
    tensors, values = load(source), {}
    for name in list(filter(is_matrix, tensors)):
        parts, values[name] = fp8_blocks(tensors[name], powers_of_two=True)
        tensors |= {name: parts["weight"], f"{name}_scale_inv": parts["weight_scale_inv"]}
    settings = WRITERS["fp8"][1] | {"scale_fmt": "ue8m0"}
    return Written(save(root / "quantized", source, tensors, settings), save_plain(root, source, values))


def fp8_by_tensor(root, source):
    tensors, values = load(source), {}
    for name in list(filter(is_matrix, tensors)):
        scale = (tensors[name].abs().max() / 448).bfloat16()
        codes = (tensors[name].float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        values[name] = codes.float() * scale.float()
        tensors |= {name: codes, f"{name}_scale": scale, name.replace(".weight", ".input_scale"): torch.ones(1)}
    settings = {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}
    return Written(save(root / "quantized", source, tensors, settings), save_plain(root, source, values))


def fp8_with_keys_by_head(root, source):
    written = write_quantized(root / "usual", source, "fp8", is_matrix)
    tensors, values = load(written.folder), load(written.plain)
    name = "model.layers.0.self_attn.k_proj.weight"
    parts, heads = zip(*map(fp8_blocks, load(source)[name].split(192)), strict=True)
    tensors |= {name.replace("weight", ending): torch.cat([part[ending] for part in parts]) for ending in parts[0]}
    values[name] = torch.cat(heads)
    return Written(save(root / "quantized", source, tensors, WRITERS["fp8"][1]), save_plain(root, source, values))


def mxfp4_experts(root, source):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, values = load(source), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        stack = tensors.pop(name).transpose(1, 2)
        parts, _ = mxfp4(stack.flatten(0, 1))
        blocks = tensors[f"{name}_blocks"] = parts["weight"].view(*stack.shape[:2], -1, 16)
        scales = tensors[f"{name}_scales"] = parts["weight_scale"].view(blocks.shape[:-1])
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folder = save(root / "quantized", source, tensors, {"quant_method": "mxfp4"})
    return Written(folder, save_plain(root, source, values))


# The model_type, and what quantizes it. The last three also have the narrow matrices that makers leave alone.
FORMATS = {
    "deepseek_fp8": ("deepseek_v32", fp8_with_ue8m0),
    "minimax_fp8": ("minimax_m2", own("fp8")),
    "qwen3_5_fp8": ("qwen3_5_moe", own("fp8")),
    "hy3_fp8": ("hy_v3", fp8_by_tensor),
    "mimo_fp8": ("mimo_v2_flash", fp8_with_keys_by_head),
    "glm_fp8_channels": ("glm4_moe", compressed({"FP8_DYNAMIC": ["Linear"]})),
    "kimi_int4": ("kimi_k25", compressed({"W4A16": ["Linear"]}, "re:.*self_attn.*", "re:.*shared_experts.*")),
    "gpt_oss_mxfp4": ("gpt_oss", mxfp4_experts),
    "qwen3_next_awq": ("qwen3_next", own("awq", lambda name: is_matrix(name) or "in_proj" in name)),
    "qwen3_next_fp8": ("qwen3_next", own("fp8", lambda name: is_matrix(name) or "in_proj" in name)),
    "glm_nvfp4": ("glm_moe_dsa", own("nvfp4", lambda name: is_matrix(name) or "weights_proj" in name)),
}
WIDTHS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "intermediate_size": 128}


def write_wider(folder, family):
    changes = {key: width for key, width in WIDTHS.items() if key in TINY[family]}
    changes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4} if family == "qwen3_next" else {}
    return roughen(write_checkpoint(folder, family, hidden_size=256, **changes), is_matrix)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", FORMATS)
def test_the_makers_number_format_agrees_with_transformers(tmp_path, case, device):
    model_type, write = FORMATS[case]
    family = MAKERS[model_type][0] if model_type in MAKERS else model_type
    written = write(tmp_path, write_wider(tmp_path / "source", family))
    folder = publish(tmp_path / "published", written.folder, model_type) if model_type in MAKERS else written.folder
    generator = random.Random(0)
    prompts = [generator.choices(range(515), k=length) for length in [17, 33, 49, 70]]
    # Short steps keep activations in BF16 on a GPU too. The weights load in one layout and are used in the other.
    with Server(folder, *FLAGS[2:], "--device", device, "--max-num-batched-tokens", 16) as server:
        replies = complete_batch(server, prompts[:2], 48)
        server.post("/layout", {"layout": "ep"})
        replies += complete_batch(server, prompts[2:], 48)
    assert not Judge(written.plain).failures(case, replies)


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "deepseek_v32"])
def test_quantizing_while_loading_agrees_with_transformers(tmp_path, family):
    source = write_wider(tmp_path / "source", family)
    values = {name: tensor.float() for name, tensor in load(source).items()}
    for name, tensor in values.items():
        step = 2 if "gate_up" in name else 1
        stacked = [expert[:, i::step].T for expert in tensor for i in range(step)] if name.endswith("_proj") else []
        for matrix in [tensor] if is_matrix(name) and "kv_b_proj" not in name else stacked:
            matrix.copy_(fp8_blocks(matrix)[1])
    with Server(source, *FLAGS, "--quantization", "fp8") as server:
        replies = complete_batch(server, [PROMPT, PROMPT[::-1] + PROMPT, PROMPT[::2], PROMPT[1::2]], 48)
        assert "FP8 in blocks of 128 x 128 (attention, " in server.log
    assert not Judge(save_plain(tmp_path, source, values)).failures(family, replies)
