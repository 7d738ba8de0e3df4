"""The benchmarks that compare layouts run identical work on each, and their reports can be drawn."""

import subprocess
import sys
from pathlib import Path

import pytest
from serving import run, strict_json

SYSTEMS = ["tp", "ep", "switching"]
OUT_OF_ORDER = ["--systems", "tp,switching,ep"]
LIMITS = ["--max-model-len", 1024, "--kv-cache-tokens", 65536, "--max-num-seqs", 64]
POLICY = ["--switch-high", 8, "--switch-cooldown", 0]
BURSTS = ["--burst-seconds", 0.2, "--quiet-seconds", 0.4, "--quiet-rate", 20, "--scale", 0.02, "--bin-seconds", 0.1]
CASES = {
    "sweep": ["--batches", "1,16,65", "--context", 20, "--warm-up-steps", 16, "--steps", 4, *OUT_OF_ORDER],
    "rollout": ["--requests", 32, "--tails", "5000,20000", "--scale", 0.02, *OUT_OF_ORDER],
    "trace": BURSTS,
    "switch": ["--requests", 64, "--occupancies", "0,50,100", "--rounds", 1, "--decode", "8x40"],
}
TRACE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-03-15 18:17:03.5,40,10\n2024-03-15 18:17:23.5,200,4\n"


@pytest.fixture(scope="module")
def reports(dummy_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    for name, flags in CASES.items():
        result = run("bench", name, *dummy_model, *LIMITS, *([] if name == "switch" else POLICY), *flags, "--json")
        assert result.returncode == 0, result.stderr
        (folder / f"{name}.json").write_text(result.stdout)
    return folder


def read(reports, name):
    return strict_json((reports / f"{name}.json").read_bytes())


def test_sweep_times_each_system_and_skips_what_does_not_fit(reports):
    cases = read(reports, "sweep")["cases"]
    assert [(case["system"], case["requests"]) for case in cases] == [(s, n) for s in SYSTEMS for n in [1, 16, 65]]
    assert [case.get("layout") for case in cases] == ["tp", "tp", None, "ep", "ep", None, "tp", "ep", None]
    better = min(cases[1]["seconds"], cases[4]["seconds"])
    assert cases[7]["over_better_static"] == pytest.approx(cases[7]["seconds"] / better)


def test_sweep_shows_progress_and_compares_with_no_lone_static_layout(dummy_model):
    flags = ["--systems", "ep,switching", "--batches", 1, "--context", 20, "--json"]
    result = run("bench", "sweep", *dummy_model, *LIMITS, *POLICY, *flags)
    assert "over_better_static" not in result.stdout
    assert "1 of 2" in result.stderr


def test_rollout_generates_the_same_tokens_and_only_one_system_switches(reports):
    for tail in [5000, 20000]:
        tp, ep, switching = (case for case in read(reports, "rollout")["cases"] if case["p99_reply_tokens"] == tail)
        assert tp["tokens"] == ep["tokens"] == switching["tokens"] > 32 * 30
        assert [case["switches"] for case in (tp, ep, switching)] == [0, 0, 2]
        assert [point["layout"] for point in switching["timeline"]][-1] == "tp"
        assert switching["free_switching_seconds"] <= min(tp["seconds"], ep["seconds"])


def test_trace_bins_hold_every_arrival(reports):
    cases = read(reports, "trace")["cases"]
    assert [case["system"] for case in cases] == SYSTEMS
    assert len({(case["tokens"], case["arrivals"]) for case in cases}) == 1
    for case in cases:
        assert sum(period["arrivals"] for period in case["bins"]) == case["arrivals"]
        assert case["longest_gap_seconds"] == max(period["longest_gap_seconds"] for period in case["bins"])
    assert [case["ep_share"] for case in cases[:2]] == [0, 1]


def test_switch_moves_the_same_bytes_by_every_transfer(reports):
    report = read(reports, "switch")
    moved = {}
    for row in report["phases"]:
        moved.setdefault(row["transfer"], []).append(
            (row["to"], row["occupancy"], row["weight_bytes"], row["kv_bytes"])
        )
    assert moved["direct"] == moved["staged"] == moved["double-buffered"]
    assert [row[:2] for row in moved["direct"]] == [(to, share) for share in [0, 0.5, 1] for to in ["ep", "tp"]]
    assert [(row["mode"], row["moves"]) for row in report["gaps"]] == [("paused", 1)] * 2 + [("rolling", 2)] * 2


def test_every_report_is_drawn(reports, tmp_path):
    script = Path(__file__).parents[3] / "benchmarks" / "reports" / "figures.py"
    subprocess.run([sys.executable, script, *reports.iterdir(), "--out", tmp_path], check=True)
    for name in CASES:
        assert read(reports, name)["hardware"] in (tmp_path / f"{name}.svg").read_text()
    assert all(word in (tmp_path / "switch.svg").read_text() for word in ["weights", "restart", "recapture"])


def test_a_csv_is_replayed_faster(dummy_model, tmp_path):
    (tmp_path / "trace.csv").write_text(TRACE)
    flags = ["--csv", tmp_path / "trace.csv", "--speed-up", 100, "--systems", "adaptive", "--json"]
    report = strict_json(run("bench", "trace", *dummy_model, *LIMITS, *flags).stdout.encode())
    assert (report["prompt_tokens"], report["last_arrival_seconds"], report["cases"][0]["tokens"]) == (240, 0.2, 14)
    assert report["cases"][0]["seconds"] > 0.2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("sweep --ranks 1", "--ranks 2"),
        ("sweep --systems dp", "--systems"),
        ("rollout --tails 10", "--tails"),
        ("rollout", "1024"),
        ("trace --csv no-such.csv", "no-such.csv: No such file"),
        ("trace --csv .", "Is a directory"),
        ("trace --speed-up 2,5", "without a comma"),
        ("trace --burst-seconds 0 --quiet-rate 0", "no request arrives"),
        ("switch --occupancies 101", "--occupancies"),
        ("switch --decode 65x16", "--decode 65x16"),
    ],
)
def test_errors_name_their_cause(dummy_model, words, cause):
    result = run("bench", *words.split(), *dummy_model, *LIMITS)
    assert result.returncode != 0
    assert cause in result.stderr.splitlines()[-1]
