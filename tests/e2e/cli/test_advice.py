"""An error's remedies name only flags that the command takes."""

import re

import pytest
from serving import run
from small_models import QWEN3_235B, write_config

MODELS = {
    "one head": {"num_attention_heads": 1, "num_key_value_heads": 1},
    "too large": QWEN3_235B | {"num_hidden_layers": 1024},
    "window": {"model_type": "mixtral", "sliding_window": 8, "intermediate_size": 64},
}
CPU = ["--device", "cpu", "--ranks", 2, "--load-format", "dummy"]
COMMANDS = {
    "serve": [*CPU, "--port", 0],
    "bench step": CPU,
    "bench sweep": CPU,
    "plan": ["--ranks", 2, "--gpu-memory", "80GB"],
    "demo": ["--device", "cpu"],
}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z-]+", text))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("command", COMMANDS)
def test_advice_names_only_the_commands_flags(tmp_path, command, model):
    result = run(*command.split(), write_config(tmp_path, **MODELS[model]), *COMMANDS[command])
    output = result.stdout + result.stderr
    assert re.search("error: |cannot split", output)
    options = [line for line in run(*command.split(), "--help").stdout.splitlines() if re.match(r" {1,12}-", line)]
    assert flags_in(output) <= flags_in(" ".join(line.strip().split("  ")[0] for line in options))


def test_the_other_remedies_stay(tmp_path):
    folder = write_config(tmp_path, **MODELS["one head"])
    assert run("bench", "step", folder, *CPU).stderr.endswith("make --ranks, or a launcher's processes, at most 1\n")
    assert run("serve", folder, *COMMANDS["serve"]).stderr.endswith(", at most 1, or use --layout ep --no-switching\n")


@pytest.mark.parametrize("command", ["plan", "serve"])
def test_an_unknown_family_is_named_before_its_quantization(tmp_path, command):
    folder = write_config(tmp_path, model_type="deepseek_v4", kv_lora_rank=512, quantization_config={"fmt": "e4m3"})
    assert 'model_type "deepseek_v4" is not supported' in run(command, folder, *COMMANDS[command]).stderr
