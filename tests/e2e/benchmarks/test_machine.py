"""`moebius bench machine` and `moebius bench projection`, on a model that is cut down for the CPU."""

import html.parser
import json

import pytest
from serving import run, strict_json

TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "head_dim": 64,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "vocab_size": 512,
    "max_position_embeddings": 2048,
}


class Report(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.tags[-1:] != ["script"]:
            self.text += data + " "
        elif data.strip():
            self.results = strict_json(data.encode())


def bench_machine(output, *flags, **changes):
    model = ["--hf-overrides", json.dumps(TINY | changes), "--device", "cpu"]
    return run("bench", "machine", *model, "--requests", 8, "--minutes", 0, "--output", output, *flags)


def test_the_report_has_every_part_beside_the_papers_figures(tmp_path):
    result = bench_machine(tmp_path / "report.html", "--kv-cache-tokens", 8192)
    assert result.returncode == 0, result.stderr
    report = Report(tmp_path / "report.html")
    results = report.results

    assert results["check"]["passed"]
    assert [case["tokens"] for case in results["exchanges"]["cases"]] == [1, 2, 4, 8]
    assert all(case["all_reduce_seconds"] > 0 < case["all_to_all_seconds"] for case in results["exchanges"]["cases"])
    assert len(results["sweep"]["cases"]) == 3 * 4
    for case in results["sweep"]["cases"]:
        assert f" {case['seconds'] * 1e3:.2f}" in report.text
    assert {phase["occupancy"] > 0 for phase in results["switch"]["phases"]} == {False, True}
    assert len({case["tokens"] for case in results["rollout"]["cases"]}) == 1
    assert f"{results['rollout']['cases'][-1]['gain_on_better_static']:.2f} 1.16 to 1.25" in report.text
    assert report.tags.count("svg") == 3
    assert "not those of separate GPUs" in report.text
    assert "had not finished" not in report.text


def test_a_part_that_fails_leaves_the_parts_before_it(tmp_path):
    # The sweep skips requests that are too long, and the projection refuses them.
    result = bench_machine(tmp_path / "report.html", "--kv-cache-tokens", 8192, max_position_embeddings=64)
    assert result.returncode != 0
    report = Report(tmp_path / "report.html")
    assert {"check", "exchanges", "sweep"} <= report.results.keys()
    assert "projection" not in report.results
    assert "64" in report.results["failure"]
    assert f"what came before is in {tmp_path / 'report.html'}" in result.stderr
    assert f"The run stopped early: {report.results['failure']}" in report.text


def test_a_run_that_outlasts_its_limit_stops_with_a_report(tmp_path):
    result = bench_machine(tmp_path / "report.html", "--kv-cache-tokens", 8192, "--max-minutes", 0.001)
    assert result.returncode == 1
    report = Report(tmp_path / "report.html")
    assert "The run stopped early: 0.001 minutes were up; raise --max-minutes" in report.text
    assert "rollout" not in report.results and "what came before is in" in result.stderr


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("absent/report.html", [], "cannot write"),
        ("report.html", ["--ranks", 1], "on one rank the layouts are the same"),
        ("report.html", ["--kv-cache-tokens", 2048], "even with one layer"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_runs(tmp_path, name, flags, cause):
    result = bench_machine(tmp_path / name, *flags)
    assert result.returncode != 0
    assert cause in result.stderr
    assert result.stdout == ""


def test_the_projection_adds_each_layers_exchanges():
    model = ["--hf-overrides", json.dumps(TINY | {"num_hidden_layers": 94}), "--device", "cpu"]
    result = run("bench", "projection", *model, "--requests", 12, "--context", 4, "--json")
    assert result.returncode == 0, result.stderr
    first, last = strict_json(result.stdout.encode())["cases"]
    assert (first["requests"], last["requests"]) == (8, 12)
    assert first["tp_exchange_seconds"] == pytest.approx(94 * 2 * 4.6e-6)
    assert first["ep_exchange_seconds"] == pytest.approx(94 * 2 * 11e-6)
