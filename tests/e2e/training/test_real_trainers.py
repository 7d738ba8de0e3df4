"""Trainers' own clients drive the server. They are large, so each test is skipped unless its package is installed."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from proxy import Proxy
from safetensors.torch import load_file
from serving import Server, wait_until
from sglang_client import generate, logprobs_of, request
from small_models import MARKS, write_marked_model
from trainers import ArealTrainer, nccl_environment

FLAGS = ["--device", "cpu", "--max-model-len", 8192, "--kv-cache-tokens", 32768, "--enable-return-routed-experts"]


@pytest.fixture
def marked(tmp_path_factory):
    return [write_marked_model(tmp_path_factory.mktemp("marked"), mark) for mark in MARKS[:2]]


def test_areal_generates_across_a_pause_and_an_update(marked, tmp_path):
    remote = pytest.importorskip("areal.engine.sglang_remote")
    from areal.api import ModelRequest, WeightUpdateMeta
    from areal.api.cli_args import GenerationHyperparameters, InferenceEngineConfig, NameResolveConfig
    from areal.utils import name_resolve, names

    name_resolve.reconfigure(NameResolveConfig(type="nfs", nfs_record_root=str(tmp_path)))
    config = InferenceEngineConfig(
        experiment_name="test", trial_name="test", backend="sglang:d1", return_routed_experts=True
    )
    engine = remote.RemoteSGLangEngine(config)

    def roll_out(tokens):
        sampling = GenerationHyperparameters(max_new_tokens=tokens, max_tokens=8192, greedy=True, ignore_eos=True)
        return asyncio.run(engine.agenerate(ModelRequest(input_ids=[1, 2, 3], gconfig=sampling)))

    with Server(marked[0], *FLAGS, "--enable-weights-cpu-backup") as server, ThreadPoolExecutor(1) as pool:
        engine.initialize(addr=f"127.0.0.1:{server.port}", train_data_parallel_size=1)
        try:
            short = roll_out(5)
            assert (short.output_tokens, short.routed_experts.shape) == ([MARKS[0]] * 5, (7, 2))

            rollout = pool.submit(roll_out, 8000)
            wait_until(lambda: server.get("/layout")["generated_tokens"] > 20)
            engine.pause_generation()
            name_resolve.add(names.update_weights_from_disk("test", "test", 0), str(time.time()))
            engine.update_weights_from_disk(WeightUpdateMeta(type="disk", path=str(marked[1]))).result()
            engine.set_version(1)
            engine.continue_generation()

            reply = rollout.result()
            assert set(reply.output_versions) == {0, 1} and len(reply.output_logprobs) == 8000
            assert reply.output_tokens == [MARKS[version] for version in reply.output_versions]
            engine.offload()
            assert server.get("/layout")["hindrance"]
            engine.onload()
            assert roll_out(2).output_tokens == [MARKS[1]] * 2
        finally:
            engine.destroy()


def test_areal_makes_a_group_and_broadcasts(marked, monkeypatch):
    remote = pytest.importorskip("areal.engine.sglang_remote")
    from areal.api import ModelAllocation, ParamSpec, WeightUpdateMeta
    from areal.api.cli_args import InferenceEngineConfig

    monkeypatch.setattr(remote, "current_platform", types.SimpleNamespace(communication_backend="nccl"))
    config = InferenceEngineConfig(experiment_name="test", trial_name="test", backend="sglang:d1t2")
    engine = remote.RemoteSGLangEngine(config)
    tensors = list(load_file(marked[1] / "model.safetensors").items())
    buckets = [dict(tensors[:3]), dict(tensors[3:])]

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(marked[0], *FLAGS, env=nccl_environment("cpu")))
        proxy = stack.enter_context(Proxy(server, dropped_headers=("Host",)))
        engine.initialize(addr=f"127.0.0.1:{proxy.server_port}", train_data_parallel_size=1)
        stack.callback(engine.destroy)
        wire = stack.push(ArealTrainer(server, "cpu"))
        meta = WeightUpdateMeta.from_fsdp_xccl(ModelAllocation.from_str(config.backend))
        meta.nccl_master_address, meta.nccl_master_port, meta.nccl_group_name = "127.0.0.1", wire.port, wire.name
        made = engine.init_weights_update_group(meta)
        wire.make_group()
        made.result()

        engine.pause_generation()
        for bucket in buckets:
            specs = [ParamSpec(name, tuple(t.shape), str(t.dtype).removeprefix("torch.")) for name, t in bucket.items()]
            written = engine.update_weights_from_distributed(meta, specs)
            wire.broadcast(list(bucket.values()))
            written.result()
        engine.continue_generation()
        reply = generate(server, [1, 2, 3], 2, temperature=0)
        assert reply["output_ids"] == [MARKS[1]] * 2
        server.post("/update_weights_from_disk", {"model_path": str(marked[1])})
        assert logprobs_of(generate(server, [1, 2, 3], 2, temperature=0)) == logprobs_of(reply)

        assert proxy.posted("/init_weights_update_group") == [wire.invitation()]
        assert proxy.posted("/update_weights_from_distributed") == [wire.bucket(bucket) for bucket in buckets]
        assert proxy.posted("/pause_generation") == proxy.posted("/continue_generation") == [{}]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_sglang_router_registers_the_server_and_forwards_to_it(marked):
    pytest.importorskip("sglang_router")
    router = Server()  # only to talk to
    router.port = free_port()
    places = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--port", router.port]
    command = [sys.executable, "-m", "sglang_router.launch_router", *places, "--prometheus-port", free_port()]

    def workers():
        with contextlib.suppress(ConnectionError):
            return router.get("/workers")

    with Server(marked[0], *FLAGS) as server, subprocess.Popen([*map(str, command)]) as process:
        try:
            wait_until(workers, "the router")
            assert router.request("POST", "/workers", {"url": server.url, "worker_type": "regular"})[0] == 202
            wait_until(lambda: any(worker["is_healthy"] for worker in workers()["workers"]), "the registration")

            reply = generate(router, [1, 2, 3], 4, temperature=0)
            assert (reply["output_ids"], len(logprobs_of(reply))) == ([MARKS[0]] * 4, 4)
            *_, last = router.stream("/generate", request([1, 2, 3], 9, temperature=0))
            assert last["output_ids"] == [MARKS[0]] * 9
        finally:
            process.kill()
