"""The soak, on a small load."""

import json
import subprocess
import sys
from pathlib import Path

from serving import BINARY, DEADLINE_SECONDS, environment


def run_script(name, *arguments):
    command = [sys.executable, Path(__file__).parents[3] / "benchmarks" / "load" / name, BINARY, *map(str, arguments)]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_short_soak_loses_and_leaks_nothing():
    # The soak fails if files or KV pages stay in use, or if memory grows by about 500 bytes a request.
    report = run_script("soak.py", "--requests", 2500, "--switches", 20, "--max-growth-mib", 1)
    assert report["requests"].keys() == {"whole", "streamed", "bad", "hang-up"}
    assert sum(report["requests"].values()) == 2500
    assert report["switches"] == 20
    assert report["switches_under_load"] > 0
