"""Processes under a launcher: the same answers as ever, and an orderly end when a process differs, dies or hangs."""

import os
import random
import shutil
import signal
import subprocess

import pytest
from checkpoints import make_model, write_checkpoint
from failures import expect_errors
from launching import MPIEXEC, Processes, has_ended, launch_line, parent_of
from parity import Judge, complete_in_mode
from quantized import write_quantized
from serving import BINARY, DEADLINE_SECONDS, FAULTY, Server, environment, run, strict_json, wait_until
from sglang_client import generate, logprobs_of, request
from small_models import write_config

pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="needs MPICH's mpiexec")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPT = list(range(5, 45))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("nodes"), "qwen3_moe")


@pytest.fixture(scope="module")
def judge(folder):
    return Judge(folder)


@pytest.mark.parametrize(
    ("device", "processes", "mode"),
    [
        ("cpu", 2, "rolling"),
        ("cpu", 2, "paused"),
        ("cpu", 4, "rolling"),
        pytest.param("cuda", 2, "rolling", marks=pytest.mark.gpu),
        pytest.param("cuda", 2, "paused", marks=pytest.mark.gpu),
        pytest.param("cuda", 4, "rolling", marks=pytest.mark.gpu),
    ],
)
def test_processes_agree_with_transformers(judge, device, processes, mode):
    prompts = [random.Random(length).choices(range(1000), k=length) for length in [1, 15, 17, 33, 70, 150]]
    judge.check_server(device, processes, prompts, 32, mode, lambda *flags: Processes(processes, *flags))


def replies_in_both_layouts(server):
    body = request(PROMPT, 6, n=5, sampling_seed=1, temperature=0.9, top_k=50)
    body |= {"return_routed_experts": True, "top_logprobs_num": 2, "token_ids_logprob": [3, 4]}
    body |= {"return_sampling_mask": True, "sampling_logprobs_mode": "support"}
    replies = []
    for layout in ["tp", "ep", "tp"]:
        server.post("/layout", {"layout": layout})
        replies += server.post("/generate", body | {"rid": "same"})
    return [reply | {"meta_info": reply["meta_info"] | {"e2e_latency": 0}} for reply in replies]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])  # the second has states, and snapshots that move
def test_processes_compute_what_threads_do_with_the_same_transport(family, tmp_path):
    folder = write_checkpoint(tmp_path, family)
    # Steps of one request each, which are the same whenever the samples arrive.
    flags = [folder, "--device", "cpu", "--max-num-seqs", 1, "--enable-return-routed-experts", "--layout", "tp"]
    flags += ["--ranks", 4, "--transport", "collective"]
    with Server(*flags) as server:
        assert "exchanging through collectives" in server.log
        expected = replies_in_both_layouts(server)
    with Processes(2, *flags) as server:
        assert replies_in_both_layouts(server) == expected
        # Each token needs a mask, which reaches the other process while its step is under way.
        for layout in ["ep", "tp"]:
            server.post("/layout", {"layout": layout})
            body = {"prompt": PROMPT, "n": 3, "allowed_token_ids": [7, 90], "return_token_ids": True}
            choices = server.post("/v1/completions", body)["choices"]
            assert {token for choice in choices for token in choice["token_ids"]} in ({7}, {90}, {7, 90})
    assert [reply["meta_info"]["cached_tokens"] for reply in expected] == [0] + [32] * 14


def test_more_processes_than_one_machine_has_gpus(tmp_path):
    judge = Judge(write_checkpoint(tmp_path, "qwen2_moe", num_attention_heads=16, num_hidden_layers=2))
    prompts = [random.Random(seed).choices(range(515), k=20) for seed in range(16)]
    with Processes(16, tmp_path, "--device", "cpu", "--kv-cache-tokens", 4096, "--heartbeat-timeout", 60) as server:
        for layout in ["tp", "ep", "tp"]:
            assert not judge.failures(f"P=16 {layout}", complete_in_mode(server, layout, prompts, 8))


@pytest.mark.parametrize("device", DEVICES)
def test_weights_and_memory_change_on_all_processes_or_none(folder, tmp_path, device):
    def scores():
        server.get("/flush_cache")
        return logprobs_of(generate(server, PROMPT, 8, temperature=0))

    flags = ["--device", device, "--ranks", 4 if device == "cpu" else 2, "--kv-cache-tokens", 4096, "--layout", "ep"]
    with Processes(2, folder, *flags) as server:
        expected = scores()
    with Processes(2, folder, *flags, "--load-format", "dummy") as server:
        before = scores()
        # Only the leader can see this folder, as if it were on its own disk.
        unshared = f"/proc/self/fd/../task/{server.pids[0]}/root{folder}"
        status, reply = server.request("POST", "/update_weights_from_disk", {"model_path": unshared})
        assert status != 200 and "process 1" in reply["message"]
        assert scores() == before != expected

        server.post("/update_weights_from_disk", {"model_path": str(folder)})
        assert scores() == expected
        server.post("/release_memory_occupation", {"keep_weights": True})
        server.post("/resume_memory_occupation", {})
        assert scores() == expected


@pytest.mark.parametrize("device", DEVICES)
def test_gathered_weights_follow_updates_sleep_and_switches(folder, device):
    def scores():
        return logprobs_of(generate(server, PROMPT, 8, temperature=0))

    flags = ["--device", device, "--kv-cache-tokens", 4096, "--layout", "ep", "--no-enable-prefix-caching"]
    with Processes(2, folder, *flags) as server:
        expected = scores()
    with Processes(2, folder, *flags, "--gather-weights", "on", "--load-format", "dummy") as server:
        assert "EP gathers" in server.log
        assert scores() != expected
        server.post("/update_weights_from_disk", {"model_path": str(folder)})
        assert scores() == expected
        for layout in ["ep", "tp"]:
            server.post("/layout", {"layout": layout})
            server.post("/release_memory_occupation", {})
            server.post("/resume_memory_occupation", {"tags": ["weights"]})
            server.post("/update_weights_from_disk", {"model_path": str(folder)})
            server.post("/resume_memory_occupation", {"tags": ["kv_cache"]})
            server.post("/layout", {"layout": "ep"})
            assert scores() == expected


def test_calibration_and_idle_switches_run_on_all(dummy_model):
    with Processes(2, *dummy_model, "--max-model-len", 256, "--max-num-seqs", 8, calibrated=True) as server:
        assert len(generate(server, PROMPT, 4)["output_ids"]) == 4


def refusal_of(*commands):
    line = launch_line([[*command, "--device", "cpu", "--port", 0] for command in commands])
    done = subprocess.run(
        line, env=environment(), capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=False
    )
    assert done.returncode != 0 and "ready" not in done.stderr
    return done.stderr


def test_processes_that_differ_do_not_start(folder, tmp_path):
    serve = [BINARY, "serve", folder]
    keys = ["--api-key", "secret-1", "--admin-api-key", "secret-2"]
    refusal = refusal_of([*serve, *keys], [*serve, "--max-num-seqs", 7])
    assert "disagree on --max-num-seqs" in refusal and "secret" not in refusal
    assert "disagree on --kv-cache-dtype" in refusal_of(serve, [*serve, "--kv-cache-dtype", "fp8"])

    other_shape = write_checkpoint(tmp_path / "shape", "qwen3_moe", num_experts_per_tok=2)
    assert "disagree on num_experts_per_tok" in refusal_of(serve, [BINARY, "serve", other_shape])

    quantized = write_quantized(tmp_path, folder, "fp8").folder
    assert "disagree on the weights' formats" in refusal_of(serve, [BINARY, "serve", quantized])

    model = make_model("qwen3_moe")
    model.lm_head.weight.data.neg_()
    model.save_pretrained(tmp_path / "weights")
    assert "disagree on the weights" in refusal_of(serve, [BINARY, "serve", tmp_path / "weights"])

    version = run("--version").stdout.split()[1].encode()
    later = BINARY.with_name(f"moebius-{os.getpid()}")  # where it finds the same libraries
    try:
        shutil.copy(BINARY, later)
        later.write_bytes(BINARY.read_bytes().replace(version + b"\0", b"9" + version[1:] + b"\0"))
        assert "disagree on the version" in refusal_of(serve, [later, *serve[1:]])
    finally:
        later.unlink()


def test_what_cannot_be_launched_is_named(folder, tmp_path):
    serve = [BINARY, "serve", folder]
    assert "a power of two" in refusal_of(serve, serve, serve)
    assert "--ranks is 1" in refusal_of(*[[*serve, "--ranks", 1]] * 2)
    assert "--transport direct" in refusal_of(*[[*serve, "--transport", "direct"]] * 2)
    assert "process 1" in refusal_of(serve, [BINARY, "serve", tmp_path])


def test_nobody_waits_for_ever_for_a_process_that_never_joins(folder):
    serve = [BINARY, "serve", folder, "--heartbeat-timeout", 1]
    assert "not all processes have joined" in refusal_of(serve, [*serve, "--no-such-flag"])


def test_a_process_with_too_few_cpus_says_so(dummy_model):
    server = Processes(2, *dummy_model, "--max-model-len", 256)
    server.command = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *server.command]
    with server:
        server.wait_for_log("process 1 .* may use only 1 of the 4 CPUs")


def test_a_server_can_stay_apart_from_its_launcher(dummy_model):
    with Server(*dummy_model, "--no-mpi", "--max-model-len", 256, env={"SLURM_STEP_NUM_TASKS": "4"}) as server:
        assert server.get("/server_info")["tp_size"] == 2


@pytest.fixture
def long_model(tmp_path):
    return write_config(tmp_path, max_position_embeddings=32768, num_attention_heads=4)


def expect_errors_and_exits(server, victim, how, cause):
    expect_errors(server, lambda: os.kill(server.pids[victim], how), cause)
    assert server.process.wait(DEADLINE_SECONDS) != 0
    wait_until(lambda: all(map(has_ended, server.pids)), "the processes' end")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_process_that_dies_or_hangs_ends_requests_and_the_others(long_model, device, how):
    flags = ["--load-format", "dummy", "--device", device, "--kv-cache-tokens", 2**17, "--heartbeat-timeout", 3]
    with Processes(2 if device == "cuda" else 4, long_model, *flags) as server:
        expect_errors_and_exits(server, -1, how, "has been silent|MPI failed|NCCL failed")


def test_clients_get_an_error_even_if_the_launcher_kills_the_job(long_model):
    with Processes(2, long_model, "--load-format", "dummy", "--device", "cpu", "--kv-cache-tokens", 2**17) as server:
        assert server.get("/server_info")["nnodes"] == 1
        keeper = parent_of(server.pids[1])  # whose child dies with it
        expect_errors(
            server, lambda: os.kill(keeper, signal.SIGKILL), "the launcher has ended the job|MPI (failed|crashed)"
        )
        assert server.process.wait(DEADLINE_SECONDS) != 0
        wait_until(lambda: all(map(has_ended, server.pids)), "the processes' end")


def test_a_death_ends_requests_when_mpi_uses_tcp_as_between_machines(long_model):
    server = Processes(4, long_model, "--load-format", "dummy", "--device", "cpu", "--kv-cache-tokens", 2**17)
    server.env |= {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
    with server:
        expect_errors_and_exits(server, 2, signal.SIGKILL, "process 2|MPI failed")


@pytest.mark.skipif(not FAULTY.exists(), reason="needs the build folder's tests/faulty_moebius")
@pytest.mark.parametrize(("fault", "cause"), [(signal.SIGHUP, "fell off the bus"), (signal.SIGUSR2, "is stuck")])
def test_a_rank_that_fails_in_a_live_process_ends_all(long_model, fault, cause):
    server = Processes(2)
    server.run_each([[FAULTY, "serve", long_model, 2]] * 2)
    with server:
        expect_errors_and_exits(server, 1, fault, cause)


def test_the_others_end_with_the_leader(dummy_model):
    with Processes(2, *dummy_model, "--max-model-len", 256, "--heartbeat-timeout", 2) as server:
        os.kill(server.pids[0], signal.SIGKILL)
        assert server.process.wait(DEADLINE_SECONDS) != 0
        assert has_ended(server.pids[1]) and "process 0" in server.log


@pytest.mark.parametrize("whom", ["worker", "keeper", "launcher"])
def test_a_signal_to_any_process_drains_the_server(dummy_model, whom):
    with Processes(2, *dummy_model, "--max-model-len", 4096, "--shutdown-timeout", 120) as server:
        with server.send("POST", "/generate", request([1], 2000)) as connection:
            server.wait_for_layout(running=1)
            pids = {"worker": server.pids[1], "keeper": parent_of(server.pids[1]), "launcher": server.process.pid}
            os.kill(pids[whom], signal.SIGTERM)
            assert len(strict_json(connection.getresponse().read())["output_ids"]) == 2000
        assert server.process.wait(DEADLINE_SECONDS) == 0
        assert "draining" in server.log
