"""Without --ranks, every command starts a model that has too few heads for TP on all of them."""

import pytest
from serving import Server, run
from small_models import write_config

NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3}
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1}
FLAGS = ["--load-format", "dummy", "--device", "cpu", "--kv-cache-tokens", 1024]


@pytest.mark.parametrize(
    ("heads", "flags", "ranks"),
    [(ONE_HEAD, [], 1), (ONE_HEAD, ["--layout", "ep", "--no-switching"], 2), (NINE_HEADS, [], 2)],
)
def test_serve_takes_as_many_ranks_as_suit(tmp_path, heads, flags, ranks):
    with Server(write_config(tmp_path, **heads), *FLAGS, *flags) as server:
        assert len(server.get("/stats")["kv_share_by_rank"]) == ranks
        assert server.post("/v1/completions", {"prompt": [1]})["usage"]["completion_tokens"] == 16


def test_generate_starts_and_given_ranks_are_never_lowered(tmp_path):
    (tmp_path / "in").write_text('{"prompt": [1]}')
    command = ["generate", write_config(tmp_path, **ONE_HEAD), *FLAGS, "--input", tmp_path / "in"]
    assert run(*command).returncode == 0
    assert "TP cannot split 1 heads among 2 ranks" in run(*command, "--ranks", 2).stderr


def test_bench_step_starts(tmp_path):
    result = run("bench", "step", write_config(tmp_path, **ONE_HEAD), *FLAGS, "--decode", "1x8", "--steps", 1)
    assert result.returncode == 0, result.stderr


def test_the_demo_says_why_it_will_not_switch(tmp_path):
    from checkpoints import write_checkpoint

    result = run("demo", write_checkpoint(tmp_path, "qwen2", **ONE_HEAD), "--device", "cpu")
    assert result.returncode == 0, result.stderr
    assert "never switches" in result.stdout
