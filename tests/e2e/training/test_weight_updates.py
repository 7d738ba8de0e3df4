"""A trainer's control routes: pausing, new weights from disk, and lending memory."""

import contextlib
import dataclasses
import itertools
import json
import os
import random
import re
import select
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from checkpoints import make_model
from parity import Judge, Reply, switching
from safetensors.torch import load, load_file, save, save_file
from serving import Server, events, strict_json, wait_until
from sglang_client import generate, logprobs_of, request
from small_models import MARKS, write_marked_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LIMITS = ["--ranks", 2, "--max-model-len", 8192, "--kv-cache-tokens", 32768]
PROMPT = list(range(5, 45))


def update(server, folder, **fields):
    return server.request("POST", "/update_weights_from_disk", {"model_path": str(folder), **fields})


def scores(server):
    return logprobs_of(generate(server, PROMPT, 8, temperature=0))


def await_tokens(server, count):
    enough = server.get("/layout")["generated_tokens"] + count
    wait_until(lambda: server.get("/layout")["generated_tokens"] >= enough, "more tokens")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two versions of a model."""
    model = make_model("qwen3_moe")
    folders = [tmp_path_factory.mktemp("trained") for _ in range(2)]
    for folder in folders:
        model.save_pretrained(folder)
        for name, weight in model.named_parameters():
            weight.data = weight.data.flip(0) if "proj" in name else weight.data
    return folders


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Each version of this model replies with a letter of its own."""
    return [write_marked_model(tmp_path_factory.mktemp("marked"), mark) for mark in MARKS]


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_in_either_layout_is_as_good_as_a_restart(trained, device):
    flags = ["--device", device, "--ranks", 2, "--kv-cache-tokens", 4096, "--layout", "tp"]
    with Server(trained[1], *flags) as server:
        expected = scores(server)
    with Server(trained[0], *flags, "--weight-version", "first") as server:
        first = scores(server)
        assert server.get("/get_weight_version") == {"weight_version": "first"}
        for layout in ["ep", "tp"]:
            server.post("/layout", {"layout": layout})
            assert update(server, trained[1], weight_version=layout)[1]["success"]
            server.post("/layout", {"layout": "tp"})
            reply = generate(server, PROMPT, 8, temperature=0)
            assert logprobs_of(reply) == expected != first
            assert (reply["meta_info"]["cached_tokens"], reply["meta_info"]["weight_version"]) == (0, layout)
            assert server.post("/v1/completions", {"prompt": [1]})["choices"][0]["weight_version"] == layout

            assert update(server, trained[0])[0] == 200
            assert scores(server) == first


def as_judged(judge, prompt, reply):
    """Only the tokens of its last version are the server's to answer for."""
    start = reply["meta_info"]["weight_versions"][-1]["start"]
    whole = Reply(len(prompt) + start, (*prompt, *reply["output_ids"]), [], [])
    truth = judge.fp32.logprobs([whole])[0]
    return dataclasses.replace(whole, logprobs=truth[: whole.prompt_length - 1] + logprobs_of(reply)[start:])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_no_kv_of_old_weights_reaches_a_later_request(trained, device, mode):
    judges = [Judge(folder) for folder in trained]
    replies = [[], []]
    flags = ["--device", device, "--ranks", 2, "--kv-cache-tokens", 16384]
    with Server(trained[0], *flags) as server, switching(server), contextlib.ExitStack() as stack:
        for version in [1, 0] * 3:
            survivor = stack.enter_context(server.send("POST", "/generate", request(PROMPT, 980)))
            await_tokens(server, 20)
            server.post("/pause_generation", {"mode": mode})
            assert update(server, trained[version])[0] == 200
            server.post("/continue_generation", {})

            samples = generate(server, PROMPT, 16, n=4) + generate(server, PROMPT, 16, n=4)
            assert sum(sample["meta_info"]["cached_tokens"] == 32 for sample in samples) >= 4
            server.post("/abort_request", {"abort_all": True})
            survived = strict_json(survivor.getresponse().read())
            if mode == "retract" and len(survived["meta_info"]["weight_versions"]) == 2:
                samples.append(survived)
            replies[version] += [as_judged(judges[version], PROMPT, sample) for sample in samples]
    assert not [line for judge, own in zip(judges, replies, strict=True) for line in judge.failures(mode, own)]
    assert judges[0].failures("the other version", replies[1])


def test_a_bad_checkpoint_leaves_the_old_weights_serving(trained, tmp_path):
    def damaged(name, change):
        folder = shutil.copytree(trained[1], tmp_path / name)
        change(folder)
        return folder

    def with_other_rope(folder):
        config = json.loads((folder / "config.json").read_text())
        config["rope_parameters"]["rope_theta"] = 5e5
        (folder / "config.json").write_text(json.dumps(config))

    def with_a_dangling_config(folder):
        (folder / "config.json").unlink()
        (folder / "config.json").symlink_to("gone")

    def diverged(folder):
        norm = {"model.norm.weight": torch.full([128], torch.nan)}
        save_file(load_file(trained[1] / "model.safetensors") | norm, folder / "model.safetensors")

    def of_another_shape(folder):
        make_model("qwen3_moe", moe_intermediate_size=64).save_pretrained(folder)
        (folder / "config.json").unlink()

    def with_an_adapter(folder):
        adapter = {"model.layers.0.self_attn.q_proj.lora_A.weight": torch.zeros(4, 128)}
        save_file(load_file(trained[1] / "model.safetensors") | adapter, folder / "model.safetensors")

    with Server(trained[0], "--device", "cpu", "--no-enable-prefix-caching") as server:
        before = scores(server)
        for folder, words in [
            (tmp_path / "absent", "is not a folder"),
            (damaged("empty", lambda folder: (folder / "model.safetensors").unlink()), "safetensors"),
            (damaged("cut", lambda folder: os.truncate(folder / "model.safetensors", 2_000_000)), "model.safetensors"),
            (damaged("rope", with_other_rope), "rope_theta 5e+05"),
            (damaged("link", with_a_dangling_config), "config.json"),
            (damaged("nan", diverged), "model.norm.weight"),
            (damaged("shape", of_another_shape), "has shape"),
            (damaged("adapter", with_an_adapter), "lora_A"),
        ]:
            status, reply = update(server, folder, weight_version="bad")
            assert (status, reply["success"]) == (400, False) and words in reply["message"]
        assert scores(server) == before
        assert server.get("/get_weight_version") == {"weight_version": "default"}


@contextlib.contextmanager
def waiting_update(server, folder):
    """Yields the connections of an update, which waits with its files open, and of a request behind it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(server.send("POST", "/generate", request([1], 15000) | {"rid": "long"}))
        server.wait_for_layout(running=1)
        updating = stack.enter_context(server.send("POST", "/update_weights_from_disk", {"model_path": str(folder)}))

        def held_request():
            connection = stack.enter_context(server.send("POST", "/generate", request([1], 2, temperature=0)))
            wait_until(lambda: select.select([connection.sock], [], [], 0)[0] or server.get("/layout")["waiting"] == 1)
            await_tokens(server, 8)
            return connection if server.get("/layout")["waiting"] == 1 else None

        yield updating, wait_until(held_request)


def answer_of(connection):
    response = connection.getresponse()
    return response.status, strict_json(response.read())


def saved_again_in_place(shard):
    shard.write_bytes(save(load(shard.read_bytes()), {"note": "x" * 1000}))


@pytest.mark.parametrize("change", [saved_again_in_place, lambda shard: os.truncate(shard, 100_000)])
def test_a_shard_that_changes_while_its_update_waits_leaves_the_old_weights(marked, tmp_path, change):
    folder = shutil.copytree(marked[1], tmp_path / "changing")
    with Server(marked[0], "--device", "cpu", *LIMITS, "--max-model-len", 16000) as server:
        with waiting_update(server, folder) as (updating, held):
            change(folder / "model.safetensors")
            server.post("/abort_request", {"rid": "long"})
            status, reply = answer_of(updating)
            assert status == 400 and re.search("model.safetensors.*nothing has changed", reply["message"])
            assert answer_of(held)[1]["output_ids"] == [MARKS[0]] * 2
        assert server.get("/health") and server.get("/get_weight_version") == {"weight_version": "default"}


def test_an_update_that_fails_halfway_is_a_503_for_all_until_another_succeeds(tmp_path):
    # Its embedding is too large to be screened before it is written.
    model = make_model("qwen3_moe", vocab_size=2**18 + 64, tie_word_embeddings=True, max_position_embeddings=16384)
    model.save_pretrained(tmp_path / "good")
    model.lm_head.weight.data[-1, -1] = torch.nan
    model.save_pretrained(tmp_path / "bad")
    with Server(tmp_path / "good", "--device", "cpu", *LIMITS, "--max-model-len", 16000, "--max-num-seqs", 4) as server:
        before = scores(server)
        with waiting_update(server, tmp_path / "bad") as (updating, held):
            server.post("/abort_request", {"rid": "long"})
            status, reply = answer_of(updating)
            assert status == 500 and re.search("embed_tokens.*serving has stopped", reply["message"])
            answers = [answer_of(held), server.request("POST", "/generate", request([1], 1))]
        for status, reply in [*answers, server.request("GET", "/health")]:
            assert (status, reply["error"]["code"]) == (503, "engine_hindered")
            assert "update the weights" in reply["error"]["message"]
        server.post("/release_memory_occupation", {"tags": ["kv_cache"]})
        assert server.request("GET", "/health")[0] == 503
        server.post("/resume_memory_occupation", {})
        assert update(server, tmp_path / "good")[0] == server.request("GET", "/health")[0] == 200
        assert scores(server) == before


def test_nobody_waits_for_an_engine_that_continues_without_its_weights(marked):
    with Server(marked[0], "--device", "cpu", *LIMITS) as server, contextlib.ExitStack() as stack:
        retracted = stack.enter_context(server.send("POST", "/generate", request([1], 8000)))
        await_tokens(server, 3)
        server.post("/pause_generation", {"mode": "retract"})
        server.post("/release_memory_occupation", {})
        streamed = stack.enter_context(server.send("POST", "/v1/completions", {"prompt": [1], "n": 2, "stream": True}))
        server.wait_for_layout(waiting=3)
        server.post("/continue_generation", {})
        status, reply = answer_of(retracted)
        assert status == 503 and "released" in reply["error"]["message"]
        assert [event["error"]["code"] for event in events(streamed.getresponse())] == ["engine_hindered"]
        server.wait_until_idle()

        assert server.request("GET", "/health")[0] == 200  # asleep
        server.post("/resume_memory_occupation", {})
        assert {server.request("GET", path)[0] for path in ["/health", "/health_generate", "/ping"]} == {503}
        assert update(server, marked[1])[0] == server.request("GET", "/health")[0] == 200
        assert generate(server, [1], 2, temperature=0)["output_ids"] == [MARKS[1]] * 2


def test_after_any_controls_a_request_gets_the_last_weights_or_hears_that_there_are_none(marked):
    chance = random.Random(0)
    mark, released, outcomes = MARKS[0], set(), set()
    with Server(marked[0], "--device", "cpu", *LIMITS) as server:
        for _ in range(60):
            server.post("/pause_generation", {"mode": chance.choice(["abort", "retract", "in_place"])})
            with server.send("POST", "/generate", request([1], 2, temperature=0)) as waiting:
                server.wait_for_layout(waiting=1)
                for action in chance.choices(["release", "resume", "update", "pin"], [2, 4, 2, 1], k=3):
                    tags = chance.sample(["weights", "kv_cache"], chance.randint(1, 2))
                    if action == "release":
                        keep = chance.random() < 0.5
                        server.post("/release_memory_occupation", {"tags": tags, "keep_weights": keep})
                        mark = mark if keep or "weights" not in set(tags) - released else None
                        released |= set(tags)
                    elif action == "resume":
                        server.post("/resume_memory_occupation", {"tags": tags})
                        released -= set(tags)
                    elif action == "update":
                        version = chance.randrange(len(MARKS))
                        assert update(server, marked[version])[0] == (409 if "weights" in released else 200)
                        mark = mark if "weights" in released else MARKS[version]
                    else:
                        server.request("POST", "/layout", {"layout": chance.choice(["tp", "ep"])})
                server.post("/continue_generation", {})
                status, reply = answer_of(waiting)
            outcome = (status, server.request("GET", "/health")[0])
            assert outcome == ((503, 200) if released else (503, 503) if mark is None else (200, 200))
            assert status == 503 or reply["output_ids"] == [mark] * 2
            outcomes.add(outcome)
    assert len(outcomes) == 3


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_reply_that_outlives_an_update_names_both_versions(marked, mode):
    with (
        Server(marked[0], "--device", "cpu", *LIMITS) as server,
        server.send("POST", "/generate", request([1], 8000, temperature=0)) as connection,
    ):
        await_tokens(server, 3)
        server.post("/pause_generation", {"mode": mode})
        assert (server.get("/layout")["kv_pages_used"] == 0) == (mode == "retract")
        server.get("/flush_cache")
        assert update(server, marked[1], weight_version="7")[1]["num_paused_requests"] == 1
        assert server.get("/layout")["paused"]
        server.post("/continue_generation", None)
        await_tokens(server, 3)
        server.post("/pause_generation", None)

        reply = strict_json(connection.getresponse().read())
        old, new = reply["meta_info"]["weight_versions"]
        assert (old["version"], new["version"], reply["meta_info"]["weight_version"]) == ("default", "7", "7")
        assert reply["output_ids"] == [MARKS[0]] * old["end"] + [MARKS[1]] * (new["end"] - new["start"])


@pytest.mark.parametrize("device", DEVICES)
def test_memory_is_lent_and_taken_back(trained, device):
    with Server(trained[0], "--device", device, "--ranks", 2, "--kv-cache-tokens", 4096) as server:
        before = scores(server)
        server.post("/release_memory_occupation", {"keep_weights": True})
        assert server.request("POST", "/generate", request([1], 1))[0] == 503
        assert server.request("GET", "/health")[0] == 200
        server.post("/resume_memory_occupation", {})
        assert scores(server) == before

        server.post("/release_memory_occupation", {})
        assert update(server, trained[0])[0] == 409
        server.post("/resume_memory_occupation", {"tags": ["weights"]})
        assert update(server, trained[0])[0] == 200
        server.post("/resume_memory_occupation", {"tags": ["kv_cache"]})
        assert scores(server) == before
        assert server.request("POST", "/release_memory_occupation", {"tags": ["weight"]})[0] == 400


def test_sglangs_flags_for_lending(trained, scripted):
    assert not scripted.get("/server_info")["enable_memory_saver"]
    with Server(trained[0], "--device", "cpu", "--enable-memory-saver", "--enable-weights-cpu-backup") as server:
        assert server.get("/server_info")["enable_memory_saver"]
        before = scores(server)
        server.post("/release_memory_occupation", {})
        server.post("/resume_memory_occupation", {})
        assert scores(server) == before


def test_other_ways_to_update_point_to_the_disk(scripted):
    status, reply = scripted.request("POST", "/pull_weights", {})
    assert status == 501 and "/update_weights_from_disk" in reply["message"]


def held_by(server):
    """Resident MiB, open files and threads. Workers are left out: their pools grow with the load, up to a limit."""
    process = Path("/proc") / str(server.process.pid)
    pages = int((process / "statm").read_text().split()[1])
    threads = sum(name.read_text() != "worker\n" for name in process.glob("task/*/comm"))
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(os.listdir(process / "fd")), threads


@pytest.mark.parametrize("device", DEVICES)
def test_200_rounds_under_load_and_switches(marked, device):
    rounds = 200
    stop = threading.Event()

    def roll_out(client):
        seen = set()
        for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            reply = generate(server, [client] * 20 + [turn % 256], 1 + turn % 60, temperature=0)
            spans = reply["meta_info"]["weight_versions"]
            marks = [
                MARKS[int(span["version"]) % len(MARKS)] for span in spans for _ in range(span["start"], span["end"])
            ]
            assert reply["output_ids"] == marks
            assert reply["meta_info"]["weight_version"] == spans[-1]["version"]
            seen |= {int(span["version"]) for span in spans if span["end"] > span["start"]}
        return seen

    def train(versions):
        stop.clear()
        with switching(server), ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(roll_out, client) for client in range(8)]
            try:
                for version in versions:
                    server.post("/pause_generation", {"mode": ["abort", "retract", "in_place"][version % 3]})
                    server.get("/flush_cache")
                    assert update(server, marked[version % len(MARKS)], weight_version=str(version))[0] == 200
                    assert server.get("/get_weight_version") == {"weight_version": str(version)}
                    enough = server.get("/layout")["generated_tokens"] + 16
                    server.post("/continue_generation", {})
                    while server.get("/layout")["generated_tokens"] < enough and not any(c.done() for c in clients):
                        pass
            finally:
                stop.set()
                server.post("/continue_generation", {})
        assert set().union(*(client.result() for client in clients)) >= set(versions)
        server.wait_until_idle()

    with Server(marked[0], "--device", device, *LIMITS, "--weight-version", 0, "--disable-log-requests") as server:
        train(range(1, rounds // 2 + 1))
        memory, files, threads = held_by(server)
        train(range(rounds // 2 + 1, rounds + 1))
        print(f"{server.get('/layout')['switches']} switches; held {memory, files, threads}, then {held_by(server)}")
        assert server.get("/layout")["switches"] > rounds
        # A hundred rounds read 150 MiB of weights. A connection or two may still be closing.
        assert all(now <= then for now, then in zip(held_by(server), (memory + 16, files + 2, threads), strict=True))
