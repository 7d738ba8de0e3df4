"""Without --ranks, every command starts a model whose heads TP cannot split."""

import pytest
from serving import Server, run
from small_models import write_config

NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3}
FLAGS = ["--load-format", "dummy", "--device", "cpu", "--kv-cache-tokens", 1024]


@pytest.mark.parametrize(
    ("heads", "flags", "ranks"),
    [(NINE_HEADS, [], 1), (NINE_HEADS, ["--layout", "ep", "--no-switching"], 2), ({}, [], 2)],
)
def test_serve_takes_as_many_ranks_as_suit(tmp_path, heads, flags, ranks):
    with Server(write_config(tmp_path, **heads), *FLAGS, *flags) as server:
        assert len(server.get("/stats")["kv_share_by_rank"]) == ranks
        assert server.post("/v1/completions", {"prompt": [1]})["usage"]["completion_tokens"] == 16


def test_generate_starts_and_given_ranks_are_never_lowered(tmp_path):
    (tmp_path / "in").write_text('{"prompt": [1]}')
    command = ["generate", write_config(tmp_path, **NINE_HEADS), *FLAGS, "--input", tmp_path / "in"]
    assert run(*command).returncode == 0
    assert "TP cannot split 9 query heads" in run(*command, "--ranks", 2).stderr


def test_bench_step_starts(tmp_path):
    result = run("bench", "step", write_config(tmp_path, **NINE_HEADS), *FLAGS, "--decode", "1x8", "--steps", 1)
    assert result.returncode == 0, result.stderr


def test_the_demo_says_why_it_will_not_switch(tmp_path):
    from checkpoints import write_checkpoint

    result = run("demo", write_checkpoint(tmp_path, "qwen2", **NINE_HEADS), "--device", "cpu")
    assert result.returncode == 0, result.stderr
    assert "never switches" in result.stdout
