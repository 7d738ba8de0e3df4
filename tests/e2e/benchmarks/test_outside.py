"""The benchmark that times a server from outside, and its comparison of reports."""

import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

from clients import Reply
from serving import DEADLINE_SECONDS

SCRIPTS = Path(__file__).parents[3] / "benchmarks" / "load"


def run_script(name, *arguments):
    command = [sys.executable, SCRIPTS / name, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)


def test_every_kind_of_case_is_timed_and_one_that_fails_spares_the_rest(scripted, tmp_path):
    cases = ["--decode", "3x5x20", "--schema", "2x5x8", "--prefill", "1x9000,130x2", "--streams", "6x4x4@200,9x4x4"]
    path = tmp_path / "ours.json"
    flags = ["--vocabulary", 256, "--repeats", 1, "--warm-up", "brief"]
    result = run_script("outside.py", scripted.url + "/v1", path, *cases, *flags)
    assert result.returncode == 1 and "1 of 6 cases failed" in result.stderr
    report = json.loads(path.read_text())
    assert (report["name"], report["model"]) == ("ours", "scripted")
    assert report["version"] == scripted.get("/version")["version"]
    assert "maximum context length" in report["failures"]["Prefill, 1 x 9,000"]
    timed = {row.split(":")[0] for row, values in report["seconds"].items() if len(values) == 1}
    batches = {"Decode, 3 x 5", "Decode with a schema, 2 x 5", "Prefill, 130 x 2"}
    assert timed == batches | {"6 streams of 4 + 4 at 200 a second", "9 streams of 4 + 4 at once"}
    assert "| Prefill, 130 x 2 |" in run_script("side_by_side.py", path).stdout

    # A server that ends replies early would look fast.
    early = ["--decode", "1x5x8", "--prefill=", "--streams=", "--fields", json.dumps({"stop_token_ids": [*range(320)]})]
    assert "made 1 tokens of the 24" in run_script("outside.py", scripted.url, path, *early, *flags).stderr


def test_the_comparison_names_every_row_that_is_lost(tmp_path):
    def write(name, seconds, **more):
        report = {"name": name, "version": "1|2", "settings": {}, "failures": {}, "busiest_client": 0.1}
        (tmp_path / name).write_text(json.dumps(report | {"seconds": seconds} | more))
        return tmp_path / name

    ours = write("ours", {"a": [0.001, 0.002, 0.009], "b": [0.02], "c": [0.3]})
    theirs = write("theirs", {"a": [0.016], "b": [0.01]}, failures={"c": "too <long>"}, busiest_client=0.9)
    assert run_script("side_by_side.py", ours, theirs).stdout.splitlines() == [
        r"| ms | ours 1\|2 | theirs 1\|2 | theirs over ours |",
        "|---|---|---|---|",
        "| a | **2.00** ~ | 16.0 | 8.00 |",
        "| b | 20.0 | **10.0** | 0.50 |",
        "| c | **300** |  |  |",
        "",
        "- theirs takes 2.00 times as long as ours in the geometric mean of 2 rows, and 0.50 times in its best.",
        "- ours loses to theirs in these rows: b (0.50).",
        r"- theirs failed c: too \<long\>",
        "- A client of theirs was 90% busy. Time it again with more --clients.",
        "- A ~ marks a median whose repeats differ by more than 10%.",
    ]


def test_an_event_has_the_time_of_the_read_that_brought_it_however_the_bytes_are_cut():
    for chance in map(random.Random, range(50)):
        events = [
            b"data: " + json.dumps({"text": "\ndata: {" * chance.randrange(2)}).encode() + b"\n\n" for _ in range(9)
        ]
        head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        chunks = [b"%03x\r\n%s\r\n" % (len(event), event) for event in events]
        data = head + b"".join(chunks) + b"0\r\n\r\n"
        ends = [*sorted(chance.sample(range(1, len(data)), 40)), len(data)]
        reply = Reply(0, bytearray(data), read_times=ends, read_ends=ends)
        starts = itertools.accumulate(map(len, chunks[:-1]), initial=len(head) + len(b"000\r\ndata: {"))
        assert reply.event_times() == [min(end for end in ends if end >= start) for start in starts]
        assert reply.body() == b"".join(events)
