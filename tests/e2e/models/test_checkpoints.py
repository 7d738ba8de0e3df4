"""Every form of a checkpoint is the same model, and a damaged one gets one clear message."""

import json
import os
import shutil

import pytest
import torch
from checkpoints import FORMS, TINY, write_checkpoint
from parity import complete
from safetensors.torch import load_file, save_file
from serving import Server, run

FLAGS = ["--device", "cpu", "--ranks", 2, "--kv-cache-tokens", 2048]
PROMPT = list(range(3, 500, 13))
KEY = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("forms")
    return {(family, form): write_checkpoint(root / family / form, family, form) for family in TINY for form in FORMS}


def reply_of(folder, *flags):
    with Server(folder, *FLAGS, *flags) as server:
        return complete(server, PROMPT, max_tokens=8, seed=1)


@pytest.mark.parametrize(
    ("family", "form", "expert"),
    [
        ("qwen3_moe", "published", "mlp.experts.11.up_proj.weight"),
        ("qwen3_moe", "fused", "mlp.experts.gate_up_proj"),
        ("granitemoe", "published", "block_sparse_moe.input_linear.weight"),
        ("granitemoe", "fused", "block_sparse_moe.experts.gate_up_proj"),
        ("mixtral", "published", "block_sparse_moe.experts.7.w3.weight"),
        ("mixtral", "fused", "mlp.experts.gate_up_proj"),
        ("olmoe", "published", "mlp.experts.9.up_proj.weight"),
        ("qwen2_moe", "published", "mlp.experts.14.up_proj.weight"),
    ],
)
def test_the_forms_really_differ(folders, family, form, expert):
    assert f"model.layers.0.{expert}" in load_file(folders[family, form] / "model.safetensors")
    assert len(list(folders[family, "fp16_shards"].glob("*.safetensors"))) > 1


@pytest.mark.parametrize("family", TINY)
def test_every_form_gives_the_same_logprobs(folders, family):
    first, *others = (reply_of(folders[family, form], "--layout", "tp") for form in FORMS)
    assert others == [first] * len(others)


@pytest.mark.parametrize("layout", ["tp", "ep"])
@pytest.mark.parametrize("family", ["qwen3_moe", "olmoe", "qwen2_moe", "llama"])
def test_holding_one_layout_gives_the_same_logprobs(folders, family, layout):
    folder = folders[family, "published"]
    assert reply_of(folder, "--layout", layout, "--no-switching") == reply_of(folder, "--layout", layout)


def test_heads_that_tp_cannot_split_still_run_under_ep(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen2", num_attention_heads=2)
    assert "at most 2," in run("serve", folder, "--device", "cpu", "--ranks", 4).stderr
    with Server(folder, "--device", "cpu", "--ranks", 4, "--layout", "ep", "--no-switching") as server:
        reply = complete(server, PROMPT, max_tokens=8, seed=1)
    assert reply.logprobs == pytest.approx(reply_of(folder, "--layout", "ep").logprobs, abs=1e-4)


def test_overrides_cut_layers(folders):
    folder = folders["qwen3_moe", "published"]
    assert reply_of(folder, "--hf-overrides", '{"num_hidden_layers": 1}').logprobs != reply_of(folder).logprobs


def shard_with_key(folder):
    return folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][KEY]


def edit_tensors(change):
    def damage(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard_with_key(folder)).items()}
        change(tensors)
        save_file(tensors, shard_with_key(folder))

    return damage


def edit_config(**changes):
    def damage(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return damage


def spoil(tensors):
    tensors[KEY][-1, -1] = torch.inf


def add_tensor(name):
    return edit_tensors(lambda tensors: tensors.update({name: torch.zeros(256)})), f"no tensor {name}"


DAMAGE = {
    "unused bias": add_tensor("model.layers.0.self_attn.q_proj.bias"),
    "one expert too many": add_tensor("model.layers.0.mlp.experts.12.up_proj.weight"),
    "one layer too many": (edit_config(num_hidden_layers=2), "no tensor model.layers.2."),
    "infinity": (edit_tensors(spoil), f"{KEY} holds a NaN or an infinity"),
    "adapter": (lambda folder: (folder / "adapter_config.json").write_text("{}"), "belongs to an adapter"),
    "classifier": (edit_config(architectures=["Qwen3MoeForSequenceClassification"]), "architectures is"),
    "missing tensor": (edit_tensors(lambda tensors: tensors.pop(KEY)), f"no tensor {KEY}"),
    "wrong shape": (edit_tensors(lambda tensors: tensors.update({KEY: tensors[KEY][1:]})), f"{KEY} has shape"),
    "integers": (edit_tensors(lambda tensors: tensors.update({KEY: tensors[KEY].to(torch.int8)})), "dtype I8"),
    "cut short": (lambda folder: os.truncate(shard_with_key(folder), 100_000), "cut short"),
    "pointer file": (lambda folder: shard_with_key(folder).write_text("version git-lfs\n"), "download it again"),
    "missing shard": (lambda folder: shard_with_key(folder).unlink(), "cannot open"),
    "no index": (lambda folder: (folder / "model.safetensors.index.json").unlink(), "--load-format dummy"),
    "broken config": (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
    "other family": (edit_config(model_type="gpt2", quantization_config={}), '"gpt2" is not supported'),
    "quantized": (edit_config(quantization_config={"quant_method": "hqq"}), "quantization_config.quant_method"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_gets_one_clear_message(folders, tmp_path, kind):
    damage, message = DAMAGE[kind]
    folder = shutil.copytree(folders["qwen3_moe", "fp16_shards"], tmp_path / "model")
    damage(folder)
    result = run("serve", folder, *FLAGS, "--port", 0)
    assert result.returncode > 0
    assert (result.stdout + result.stderr).count(message) == 1, result.stderr


def test_finite_weights_whose_logits_overflow_give_an_error_and_no_text(folders, tmp_path):
    folder = shutil.copytree(folders["qwen3_moe", "published"], tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"].fill_(3e38)
    save_file(tensors, folder / "model.safetensors")
    with Server(folder, *FLAGS) as server:
        for path, request in [
            ("/v1/completions", {"prompt": PROMPT, "temperature": 0}),
            ("/v1/completions", {"prompt": PROMPT, "n": 2, "top_p": 0.5}),
            ("/v1/completions", {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 1}),
            ("/generate", {"input_ids": PROMPT}),
        ]:
            status, reply = server.request("POST", path, request)
            assert (status, "not finite" in json.dumps(reply)) == (500, True), (request, reply)
        server.wait_for_log("not finite")
        server.wait_until_idle()
