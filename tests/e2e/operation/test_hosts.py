"""Nodes on hosts of their own, over a network that delays: right replies, and an end for all when a host is lost."""

import http.client
import os
import random
import shlex
import signal

import pytest
from checkpoints import write_checkpoint
from failures import expect_errors
from hosts import SUBNET, connected_hosts
from launching import MPIEXEC, OPEN_MPI, open_mpi_line
from nodes import Node, Nodes, node_flags
from parity import Judge, complete_in_mode
from serving import BINARY, DEADLINE_SECONDS, Server, wait_until
from small_models import write_config

DELAY_SECONDS = 0.002
KEY = {"MOEBIUS_JOIN_KEY": "open sesame"}


class OnHosts(Server):
    """Its clients are on the first host."""

    hosts = ()

    def connect(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = self.hosts[0].socket()
        connection.sock.settimeout(DEADLINE_SECONDS)
        connection.sock.connect(("127.0.0.1", self.port))
        return connection


class NodesOnHosts(OnHosts, Nodes):
    pass


def without_a_launcher(hosts, flags, _folder):
    server = NodesOnHosts(len(hosts), *flags, env=KEY, address=f"{hosts[0].address}:20000")
    server.commands = [[*host.enter, *command] for host, command in zip(hosts, server.commands, strict=True)]
    return server


def under_mpich(hosts, flags, _folder):
    """Its launcher talks to the processes over sockets that they inherit, so it can stay outside."""
    if MPIEXEC is None:
        pytest.skip("needs MPICH's mpiexec")
    server = OnHosts(*flags, env={"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "wire0"})
    parts = [word for host in hosts for word in [":", "-n", "1", *host.enter, *server.command]]
    server.command = [MPIEXEC, "-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1", *parts[1:]]
    return server


def under_open_mpi(hosts, flags, folder):
    """Its launcher runs on the first host, and starts its daemons on the others as it would with ssh."""
    if OPEN_MPI is None:
        pytest.skip("needs Open MPI, which `scripts/test e2e/operation` installs")
    agent = folder / "agent"
    cases = "".join(f'{host.address}) exec {shlex.join(host.enter)} sh -c "$*";;\n' for host in hosts)
    agent.write_text(f"#!/bin/sh\nhost=$1\nshift\ncase $host in\n{cases}esac\n")
    agent.chmod(0o755)
    server = OnHosts(*flags, env={"TMPDIR": str(folder)})
    settings = ["--prtemca", "plm_ssh_agent", agent, "--host", ",".join(host.address for host in hosts)]
    settings += ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", f"{SUBNET}.0/24"]
    server.command = [*hosts[0].enter, *open_mpi_line(len(hosts), *settings, *server.command)]
    return server


def serve(launch, hosts, flags, folder):
    server = launch(hosts, [*flags, "--device", "cpu", "--ranks", 4], folder)
    server.hosts = hosts
    return server


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Judge(write_checkpoint(tmp_path_factory.mktemp("hosts"), "qwen3_moe", num_hidden_layers=2))


@pytest.mark.parametrize("launch", [without_a_launcher, under_mpich, under_open_mpi])
def test_two_hosts_of_two_ranks_agree_with_transformers(launch, judge, tmp_path):
    prompts = [random.Random(length).choices(range(1000), k=length) for length in [1, 15, 33, 70]]
    flags = [judge.model, "--kv-cache-tokens", 4096]
    with connected_hosts(2, DELAY_SECONDS) as hosts, serve(launch, hosts, flags, tmp_path) as server:
        assert "4 ranks in 2 processes on 2 nodes" in server.log
        for layout in ["ep", "tp"]:
            assert not judge.failures(layout, complete_in_mode(server, layout, prompts, 12))
        os.kill(hosts[1].pids("moebius")[0], signal.SIGTERM)
        assert server.process.wait(DEADLINE_SECONDS) == 0


def cut_off(host):
    host.is_cut_off = True


def kill(host):
    host.kill("moebius")


@pytest.mark.parametrize(
    ("launch", "count", "fault", "cause"),
    [
        (without_a_launcher, 4, kill, "node 3.* has ended"),
        (without_a_launcher, 2, cut_off, "node 1 on host-1 has been silent"),
        (under_mpich, 2, cut_off, "process 1 on host-1 has been silent"),
        (under_mpich, 2, kill, "the launcher has ended the job|MPI (failed|crashed)"),
        (under_open_mpi, 2, cut_off, "process 1 on host-1 has been silent"),
        (under_open_mpi, 2, kill, "process 1|MPI failed"),
    ],
)
def test_a_lost_host_ends_every_request_and_every_process(launch, count, fault, cause, tmp_path):
    model = write_config(tmp_path, max_position_embeddings=32768, num_attention_heads=4)
    flags = [model, "--load-format", "dummy", "--kv-cache-tokens", 2**17, "--heartbeat-timeout", 3]
    with connected_hosts(count, DELAY_SECONDS) as hosts, serve(launch, hosts, flags, tmp_path) as server:
        assert all(host.pids("moebius") for host in hosts)
        expect_errors(server, lambda: fault(hosts[-1]), cause)
        wait_until(lambda: not any(host.pids("moebius") for host in hosts), "the processes' end")
        hosts[-1].is_cut_off = False  # a launcher may wait for its daemon there
        assert server.process.wait(DEADLINE_SECONDS) != 0


def test_a_name_is_waited_for_and_listened_for_on_every_interface(dummy_model):
    def node(host, rank, address, seconds):
        flags = [*node_flags(2, rank, address), "--dist-timeout", seconds, "--switch-high", 8, "--max-model-len", 256]
        return Node(*host.enter, BINARY, "serve", *dummy_model, *flags, "--allow-unauthenticated-nodes")

    with connected_hosts(2, DELAY_SECONDS) as (first, second):
        with node(second, 1, "leader.invalid:20000", 1) as lost:
            assert lost.wait() == 1 and "gave up on node 0 after 1 s: cannot reach leader.invalid" in lost.log
        with node(second, 0, f"{first.address}:20000", 1) as misplaced:
            assert misplaced.wait() == 1 and "a free port of the node with --node-rank 0" in misplaced.log
        with node(first, 0, "leader.invalid:20000", 300) as leader, node(second, 1, f"{first.address}:20000", 300):
            leader.wait_for_log("ready")
