"""A rank that fails or stands still takes the server down in order, and `moebius check` passes a sound machine."""

import contextlib
import json
import math
import signal
import subprocess

import pytest
from serving import DEADLINE_SECONDS, FAULTY, Server, events, run, strict_json
from small_models import write_config

ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 30000, "ignore_eos": True}
with_each_fault = pytest.mark.parametrize(
    ("fault", "cause"), [(signal.SIGHUP, "fell off the bus"), (signal.SIGUSR2, "is stuck")]
)


@pytest.fixture
def faulty(tmp_path):
    """Makes the start of a command line."""
    if not FAULTY.exists():
        pytest.skip("needs the build folder's tests/faulty_moebius")
    model = write_config(tmp_path, max_position_embeddings=32768)
    return lambda command, stall_seconds: [str(FAULTY), command, str(model), str(stall_seconds)]


@with_each_fault
def test_a_fault_ends_every_request_and_then_the_process(faulty, fault, cause):
    server = Server()
    server.command = faulty("serve", 2)
    with server, contextlib.ExitStack() as stack:
        streamed, *wholes = (
            stack.enter_context(server.send("POST", "/v1/completions", {**ENDLESS, "stream": index == 0}))
            for index in range(4)
        )
        server.wait_for_layout(running=2, waiting=2)
        server.process.send_signal(fault)

        for connection in wholes:
            response = connection.getresponse()
            assert response.status == 500
            assert cause in strict_json(response.read())["error"]["message"]
        status, health = server.request("GET", "/health")
        assert (status, cause in health["error"]["message"]) == (503, True)
        *_, last = events(streamed.getresponse())
        assert cause in last["error"]["message"]
        assert server.process.wait(DEADLINE_SECONDS) == 1


def test_a_stuck_rank_does_not_hold_up_a_stop(faulty):
    server = Server()
    server.command = faulty("serve", 10 * DEADLINE_SECONDS)
    with server, server.send("POST", "/v1/completions", ENDLESS) as connection:
        server.wait_for_layout(running=1)
        server.process.send_signal(signal.SIGUSR2)
        server.process.send_signal(signal.SIGINT)
        assert connection.getresponse().status == 503
        assert server.process.wait(DEADLINE_SECONDS) == 0


@with_each_fault
def test_a_fault_ends_a_batch_and_keeps_what_it_finished(faulty, tmp_path, fault, cause):
    requests = tmp_path / "requests.jsonl"
    requests.write_text("".join(json.dumps(line) + "\n" for line in [ENDLESS | {"max_tokens": 1}, ENDLESS]))
    command = [*faulty("generate", 2), str(requests)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        results = (json.loads(line) for line in process.stdout if line.startswith("{"))
        assert next(results)["error"] is None
        process.send_signal(fault)
        assert cause in next(results)["error"]["message"]
        assert process.wait(DEADLINE_SECONDS) == 1


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 4), pytest.param("cuda", 8, marks=pytest.mark.gpu)])
def test_check_passes(device, ranks):
    result = run("check", "--device", device, "--ranks", ranks, "--seconds", 0)
    print(result.stdout)
    *findings, verdict = result.stdout.splitlines()
    assert (result.returncode, verdict) == (0, "This machine passed.")
    assert [line.split()[0] for line in findings] == ["ok"] * (10 + ranks + math.comb(ranks, 2))
    assert f"{ranks} ranks" in findings[0]
    assert sum("a pattern arrived whole" in line for line in findings) == math.comb(ranks, 2)
    for exchange, line in zip(["all-reduce", "dispatch and combine"], findings[-2:], strict=True):
        micros = [float(part.split()[-2]) for part in line.split(", ")[-3:]]
        assert exchange in line and min(micros) > 0
