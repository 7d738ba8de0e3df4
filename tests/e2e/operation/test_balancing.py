"""A server whose routing is skewed moves its experts, and nobody can tell but by asking."""

import random
import re

import pytest
from checkpoints import write_checkpoint
from launching import MPIEXEC, Processes
from parity import Judge, complete_in_mode
from serving import Server, wait_until
from sglang_client import generate, logprobs_of, request, routes_of

FLAGS = ["--max-model-len", 512, "--kv-cache-tokens", 8192, "--max-num-seqs", 16, "--no-enable-prefix-caching"]
FLAGS += ["--enable-return-routed-experts"]
PROMPT = list(range(5, 45))
LAYERS, EXPERTS, CHOSEN = 2, 7, 3
WINDOW = [[7] * 128] * 86  # just over one of the balancer's, of a single token
WINDOW_TOKENS = 128 * 86


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its experts have biases, and need padding."""
    return write_checkpoint(tmp_path_factory.mktemp("balancing"), "gpt_oss", num_hidden_layers=LAYERS)


def counted(server, tokens):
    """The table, once it has all of so many tokens."""

    def whole():
        table = server.get("/experts")
        return table if all(sum(layer["tokens"]) == tokens * CHOSEN for layer in table["layers"]) else None

    return wait_until(whole, "the tokens to be counted", 30)


def skew(server):
    for window in [1, 2]:
        server.post("/generate", {"input_ids": WINDOW, "sampling_params": {"max_new_tokens": 1}})
        table = counted(server, window * WINDOW_TOKENS)
    return table


def is_balanced(table):
    """With two slots on a rank, the best placement pairs the hottest experts with the coldest."""
    for layer in table["layers"]:
        ordered = sorted([0, *layer["tokens"]])
        best = max(cold + hot for cold, hot in zip(ordered, reversed(ordered), strict=True))
        if layer["imbalance"] > 1.05 * best * 4 / sum(ordered):
            return False
    return True


def balance(server):
    skew(server)
    wait_until(lambda: is_balanced(server.get("/experts")), "the experts to be balanced", 30)
    table = server.get("/experts")
    assert table["swaps"] > 0
    return table


@pytest.mark.parametrize(
    ("device", "start"),
    [
        ("cpu", "switching"),
        ("cpu", "static"),
        pytest.param("cpu", "processes", marks=pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")),
        pytest.param("cpu", "gathering nodes", marks=pytest.mark.skipif(MPIEXEC is None, reason="needs mpiexec")),
        pytest.param("cuda", "switching", marks=pytest.mark.gpu),
    ],
)
def test_replies_and_routes_are_right_after_balancing(folder, device, start):
    flags = [folder, "--device", device, *FLAGS, "--layout", "tp" if start == "switching" else "ep"]
    flags += ["--no-switching"] if start == "static" else ["--enable-eplb"]
    flags += ["--ranks", 4, *(["--gather-weights", "on"] if start == "gathering nodes" else [])]
    processes = {"processes": 4, "gathering nodes": 2}.get(start)
    judge = Judge(folder)
    prompts = [random.Random(length).choices(range(500), k=length) for length in [1, 17, 70, 150]]
    with Processes(processes, *flags) if processes else Server(*flags) as server:
        assert start != "gathering nodes" or "EP gathers" in server.log
        table = balance(server)
        assert any(layer["ranks"] != [expert % 4 for expert in range(EXPERTS)] for layer in table["layers"])

        reply = server.post("/generate", request(PROMPT, 1) | {"return_routed_experts": True})
        routes = routes_of(reply, LAYERS, CHOSEN)
        after = counted(server, 2 * WINDOW_TOKENS + len(PROMPT))
        for index, (old, new) in enumerate(zip(table["layers"], after["layers"], strict=True)):
            added = [now - before for before, now in zip(old["tokens"], new["tokens"], strict=True)]
            assert added == [sum(expert in row[index] for row in routes) for expert in range(EXPERTS)]

        if start == "gathering nodes":  # each process reads only the experts that its ranks have now
            server.post("/release_memory_occupation", {})
            server.post("/resume_memory_occupation", {})
            server.post("/update_weights_from_disk", {"model_path": str(folder)})
        tokens = 16 if device == "cpu" else 240  # a reply must last for several switches
        for mode in ["ep"] if start == "static" else ["ep", "switching", "tp"]:
            assert not judge.failures(f"{start} {mode}", complete_in_mode(server, mode, prompts, tokens))


@pytest.mark.parametrize(("quantization", "gathers"), [("none", "on"), ("fp8", "off")])
def test_updates_and_sleep_keep_the_placement(folder, quantization, gathers):
    def observed():
        reply = server.post("/generate", request(PROMPT, 8, temperature=0) | {"return_routed_experts": True})
        return logprobs_of(reply), reply["meta_info"]["routed_experts"]

    flags = [folder, "--device", "cpu", "--ranks", 4, *FLAGS, "--quantization", quantization, "--layout", "tp"]
    flags += ["--gather-weights", gathers]
    with Server(*flags) as server:
        expected = observed()
    with Server(*flags) as server:
        table = balance(server)
        assert observed() == expected
        for layout in ["tp", "ep"]:
            server.post("/layout", {"layout": layout})
            server.post("/release_memory_occupation", {})
            server.post("/resume_memory_occupation", {})
            server.post("/update_weights_from_disk", {"model_path": str(folder)})
            server.post("/layout", {"layout": "tp"})
            assert observed() == expected
        server.post("/release_memory_occupation", {"keep_weights": True})
        server.post("/resume_memory_occupation", {})
        assert observed() == expected
        assert [layer["ranks"] for layer in server.get("/experts")["layers"]] == [
            layer["ranks"] for layer in table["layers"]
        ]


def test_swaps_among_steps_in_flight_change_no_bit_in_tp(folder):
    flags = [folder, "--device", "cpu", "--ranks", 4, *FLAGS, "--layout", "tp"]
    with Server(*flags) as server:
        body = request(PROMPT, 400, temperature=0)
        expected = logprobs_of(server.post("/generate", body))
        counted(server, len(PROMPT) + 399)
        # So that the second window ends at a reading in the middle of the reply.
        server.post("/generate", {"input_ids": WINDOW, "sampling_params": {"max_new_tokens": 1}})
        counted(server, len(PROMPT) + 399 + WINDOW_TOKENS)
        server.post("/generate", {"input_ids": WINDOW[:85], "sampling_params": {"max_new_tokens": 1}})
        assert counted(server, len(PROMPT) + 399 + WINDOW_TOKENS + 85 * 128)["swaps"] == 0
        assert logprobs_of(server.post("/generate", body)) == expected
        assert server.get("/experts")["swaps"] > 0


def test_turned_off_it_still_counts(folder):
    with Server(folder, "--device", "cpu", "--ranks", 4, *FLAGS, "--layout", "ep", "--no-enable-eplb") as server:
        skew(server)
        generate(server, PROMPT, 1)
        table = counted(server, 2 * WINDOW_TOKENS + len(PROMPT))
        assert table["swaps"] == 0 and not is_balanced(table)
        with server.send("GET", "/metrics") as connection:
            text = connection.getresponse().read().decode()
    by_rank = re.findall(r'^moebius:expert_tokens_total\{.*rank="\d"\} (\S+)', text, re.MULTILINE)
    exact = [0] * 4
    for layer in table["layers"]:
        for rank, tokens in zip(layer["ranks"], layer["tokens"], strict=True):
            exact[rank] += tokens
    assert [*map(float, by_rank)] == [tokens // 10_000 * 10_000 for tokens in exact]  # anyone may read these
    ratios = [*map(float, re.findall(r"^moebius:expert_\w*imbalance_ratio\S* (\S+)", text, re.MULTILINE))]
    worst = max(layer["imbalance"] for layer in table["layers"])
    assert ratios == [round(table["imbalance"], 2), round(worst, 2)] and ratios[0] > 1.1
