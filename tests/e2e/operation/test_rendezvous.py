"""Nodes that meet without a launcher: who is let in, how long the others are waited for, and what they can run."""

import contextlib
import http.client
import json
import random
import re
import signal
import socket

import pytest
from checkpoints import write_checkpoint
from launching import ONE_CARD
from nodes import Node, Nodes, free_address, node_flags, run_on_two_nodes
from parity import Judge
from serving import BINARY, DEADLINE_SECONDS, run, strict_json
from sglang_client import request

KEY = {"MOEBIUS_JOIN_KEY": "open sesame"}
FOUR_HEADS = ["--hf-overrides", '{"num_attention_heads": 4}']


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 8), pytest.param("cuda", 2, marks=pytest.mark.gpu)])
def test_two_nodes_agree_with_transformers(tmp_path, device, ranks):
    judge = Judge(write_checkpoint(tmp_path, "qwen3_moe"))
    prompts = [random.Random(length).choices(range(1000), k=length) for length in [1, 17, 70]]
    judge.check_server(device, ranks, prompts, 24, start=lambda *flags: Nodes(2, *flags, env=ONE_CARD))


def test_those_that_do_not_belong_are_told_why_and_keep_nobody_out(dummy_model):
    address = free_address()
    host, port = address.split(":")

    def node(rank, *flags, count=4, env=KEY):
        own = [*node_flags(count, rank, address), "--max-model-len", 256, "--switch-high", 8, "--port", 0]
        return stack.enter_context(Node(BINARY, "serve", *dummy_model, *FOUR_HEADS, *own, *flags, env=env))

    def refusal(*flags, **settings):
        refused = node(1, *flags, **settings)
        assert refused.wait() == 1
        return refused.log

    with contextlib.ExitStack() as stack:
        early = node(1)
        early.wait_for_log("waiting up to 600 s for node 0")
        leader = node(0, "--api-key", "secret")
        leader.wait_for_log("node 1 has joined")

        stack.enter_context(socket.create_connection((host, port)))  # and says nothing
        browser = stack.enter_context(contextlib.closing(http.client.HTTPConnection(address, timeout=DEADLINE_SECONDS)))
        browser.request("GET", "/v1/models")
        assert b"where the nodes of a Moebius server meet" in browser.getresponse().read()
        assert "MOEBIUS_JOIN_KEY" in refusal(env={"MOEBIUS_JOIN_KEY": "open barley"})
        assert "disagree on --max-num-seqs: node 0 has none, and node 1 has 7" in refusal("--max-num-seqs", 7)
        assert "disagree on --nnodes" in refusal(count=2)
        assert "has --node-rank 1 too" in refusal()

        early.process.kill()
        leader.wait_for_log("node 1 has left")
        late = [node(rank, "--tool-call-parser", "hermes") for rank in (3, 1, 2)]
        leader.wait_for_log("ready")
        assert leader.log.count("refused 127.0.0.1") == 5 and "sesame" not in leader.log

        late[0].process.send_signal(signal.SIGTERM)
        assert [each.wait() for each in [leader, *late]] == [0] * 4


@pytest.mark.parametrize("flag", ["--api-key", "--admin-api-key"])
def test_a_server_with_keys_needs_one_for_joining(dummy_model, flag):
    result = run("serve", *dummy_model, *node_flags(2, 0, free_address()), flag, "secret", "--port", 0)
    assert result.returncode == 1
    assert "set MOEBIUS_JOIN_KEY" in result.stderr


@pytest.mark.parametrize("rank", [0, 1])
def test_joining_beyond_loopback_needs_a_key_or_the_flag(dummy_model, rank):
    def refusal(*flags, env=None):
        everywhere = free_address().replace("127.0.0.1", "0.0.0.0")
        with Node(BINARY, "serve", *dummy_model, *node_flags(2, rank, everywhere), *flags, env=env) as node:
            assert node.wait() == 1 and "waiting" not in node.log
            return node.log

    assert re.search("set MOEBIUS_JOIN_KEY.*--allow-unauthenticated-nodes", refusal(env={"MOEBIUS_JOIN_KEY": ""}))
    assert "give only one of them" in refusal("--allow-unauthenticated-nodes", env=KEY)


def test_the_flag_lets_nodes_join_without_a_key(dummy_model):
    flags = [*FOUR_HEADS, "--max-model-len", 256, "--ranks", 4, "--allow-unauthenticated-nodes"]
    with Nodes(2, *dummy_model, *flags, "--admin-api-key", "secret") as server:
        assert "warning: with --allow-unauthenticated-nodes" in server.log
        assert server.get("/server_info")["nnodes"] == 2


def test_nobody_waits_past_the_deadline(dummy_model):
    def node(rank, address, seconds):
        flags = [*node_flags(4, rank, address), "--dist-timeout", seconds, "--port", 0]
        return Node(BINARY, "serve", *dummy_model, *flags)

    address = free_address()
    with node(2, address, 300) as patient, node(1, free_address(), 1) as lonely:
        patient.wait_for_log("waiting")
        with node(0, address, 2) as leader:
            assert [each.wait() for each in (leader, patient, lonely)] == [1] * 3
            assert all("nodes 1, 3 did not join within 2 s" in each.log for each in (leader, patient))
            assert "gave up on node 0 after 1 s" in lonely.log and "Connection refused" in lonely.log


def test_what_cannot_be_joined_is_named(dummy_model, dummy_server):
    def refusal(*flags):
        done = run("serve", *dummy_model, "--port", 0, *flags)
        assert done.returncode != 0
        return done.stderr

    taken = f"127.0.0.1:{dummy_server.port}"
    assert "needs --dist-init-addr" in refusal("--nnodes", 2)
    assert "must be below --nnodes" in refusal(*node_flags(2, 2, taken))
    assert "3 not in {1,2,4,8,16,32}" in refusal(*node_flags(3, 0, taken))
    assert "expected a host and a port" in refusal(*node_flags(2, 0, "node-a"))
    assert "Address already in use" in refusal(*node_flags(2, 0, taken))
    assert "not a node of Moebius" in refusal(*node_flags(2, 1, taken))


def test_the_launch_lines_of_vllm_join_nodes_that_drain_together(dummy_model):
    host, port = free_address().split(":")
    sizes = ["-dp", 4, "-dpl", 2, "-ep", "--data-parallel-address", host, "--data-parallel-rpc-port", port]
    server = Nodes(2, *dummy_model, *FOUR_HEADS, "--max-model-len", 4096, *sizes)
    server.commands = [server.command, [*server.command, "--headless", "--data-parallel-start-rank", 2]]
    with server:
        assert "4 ranks in 2 processes on 2 nodes" in server.log
        with server.send("POST", "/generate", request([1], 500)) as connection:
            server.wait_for_layout(running=1)
            server.followers[0].process.send_signal(signal.SIGTERM)
            assert len(strict_json(connection.getresponse().read())["output_ids"]) == 500
        assert server.process.wait(DEADLINE_SECONDS) == server.followers[0].wait() == 0


def test_check_spans_nodes():
    output = run_on_two_nodes("check", "--device", "cpu", "--ranks", 4, "--seconds", 0)
    assert "4 ranks in 2 processes on 2 nodes" in output and "FAILED" not in output
    assert "dispatch and combine (ep), timed" in output
    assert (
        "ranks 2 and 3: a pattern arrived whole" in output and "logprobs on 4 ranks differ from those on one" in output
    )


def test_a_benchmark_spans_nodes_with_one_engine_after_another(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe")
    cases = ["--systems", "tp,ep", "--batches", 2, "--context", 16, "--steps", 2, "--warm-up-steps", 1]
    report = json.loads(run_on_two_nodes("bench", "sweep", folder, "--device", "cpu", "--ranks", 4, *cases, "--json"))
    assert "4 ranks in 2 processes" in report["hardware"]
    assert [(case["layout"], case["seconds"] > 0) for case in report["cases"]] == [("tp", True), ("ep", True)]
