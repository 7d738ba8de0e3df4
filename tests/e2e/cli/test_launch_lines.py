"""Published launch lines of vLLM and SGLang start a server, or are refused for a feature that Moebius lacks.

Only a line's program is replaced. It runs with no GPU in sight, in a folder where its model's id is the path of a tiny
checkpoint of that family. After it come a loopback address and a free port, which win since they are last. As in
other tests, a threshold for switching spares the calibration.
"""

import functools
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from checkpoints import write_checkpoint
from configs import TINY, YARN, heads
from published import MAKERS, publish
from serving import Server, run
from small_models import TEMPLATE, write_tokenizer

LINES = tomllib.loads(Path(__file__).with_name("launch_lines.toml").read_text())["lines"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def tiny_checkpoint(tmp_path_factory):
    @functools.cache
    def write(model_type):
        """It has a head for each of 8 ranks, and the longest context that a line asks for."""
        family = MAKERS[model_type][0] if model_type in MAKERS else model_type
        changes = heads(8, 8 if "q_lora_rank" in TINY[family] else 2) | {"max_position_embeddings": 2**18}
        if "linear_num_key_heads" in TINY[family]:
            changes |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
        if family == "gpt_oss":
            changes["rope_parameters"] = YARN | {"original_max_position_embeddings": 2**14}
        folder = write_checkpoint(tmp_path_factory.mktemp(model_type), family, **changes)
        if model_type in MAKERS:
            folder = publish(folder / "published", folder, model_type)
        write_tokenizer(folder)
        return folder

    return write


def prepare(entry, checkpoint):
    """Writes the files that the line names, and returns its arguments."""
    words = shlex.split(re.sub(r"^(vllm serve|python3? -m sglang\.launch_server) ", "", entry["line"]))
    model = Path(words[1] if words[0].startswith("--model") else words[0])
    model.parent.mkdir()
    model.symlink_to(checkpoint)
    for flag, text in [("--chat-template", TEMPLATE), ("--config", entry.get("config"))]:
        if flag in words:
            file = Path(words[words.index(flag) + 1])
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    return [*words, "--host", "127.0.0.1"]


@pytest.mark.parametrize("entry", LINES, ids=[f"{index}-{entry['family']}" for index, entry in enumerate(LINES, 1)])
def test_published_line(entry, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = prepare(entry, tiny_checkpoint(entry["family"]))
    if "lacks" in entry:
        result = run("serve", *arguments, "--port", 0, env=NO_GPU)
        reasons = [line for line in result.stderr.splitlines() if "options cannot be used" not in line]
        assert result.returncode == 2 and all(entry["lacks"] in reason for reason in reasons), result.stderr
        return
    with Server(*arguments, env=NO_GPU) as server:
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "ignore_eos": True}
        assert server.post("/v1/chat/completions", request)["usage"]["completion_tokens"] == 4
        assert len(server.get("/stats")["kv_share_by_rank"]) == entry.get("ranks", 2)
        assert not server.get("/layout")["pinned"]
        assert server.log.count("no speculative decoding") == ("--speculative" in entry["line"])
