"""An update is held to the same rules as the first checkpoint, and one that breaks them costs no weights."""

import shutil

import torch
from checkpoints import write_checkpoint
from safetensors.torch import load_file, save_file
from serving import Server
from sglang_client import generate, logprobs_of


def test_each_refusal_names_its_cause_and_keeps_the_old_weights(tmp_path):
    good = write_checkpoint(tmp_path / "good", "qwen3")
    weights = load_file(good / "model.safetensors")
    head = weights["model.embed_tokens.weight"].clone()
    head[-1, -1] += 1
    lora = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    down = "model.layers.2.mlp.down_proj.weight"
    cases = [
        ("model.safetensors", {"lm_head.bias": torch.zeros(515)}, "no tensor lm_head.bias"),
        ("model.safetensors", {lora: torch.zeros(4, 128)}, f"no tensor {lora}"),
        ("model.safetensors", {"lm_head.weight": head}, "lm_head.weight differs"),
        ("model.safetensors", {"model.norm.weight": torch.full([128], torch.nan)}, "model.norm.weight holds a NaN"),
        ("model.safetensors", {down: torch.full([128, 576], 3.4e38)}, f"{down} holds"),
        ("adapter_model.safetensors", {}, "adapter_model.safetensors belongs to an adapter"),
        ("model-00001-of-00001.safetensors", {}, "lies beside model.safetensors"),
    ]
    with Server(good, "--device", "cpu", "--kv-cache-tokens", 1024, "--no-enable-prefix-caching") as server:
        before = logprobs_of(generate(server, [5, 6, 7], 8, temperature=0))
        for index, (file, tensors, cause) in enumerate(cases):
            folder = shutil.copytree(good, tmp_path / str(index))
            save_file(weights | tensors, folder / file)
            status, reply = server.request("POST", "/update_weights_from_disk", {"model_path": str(folder)})
            assert status == 400 and cause in reply["message"], reply
        assert logprobs_of(generate(server, [5, 6, 7], 8, temperature=0)) == before
