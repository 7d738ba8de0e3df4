"""vLLM's routes for pausing, sleeping and describing the server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import Server, wait_until
from sglang_client import generate
from small_models import MARKS, write_marked_model

PROMPT = list(range(5, 105))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_marked_model(tmp_path_factory.mktemp("marked"), MARKS[0])


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--device", "cpu", "--layout", "tp", "--max-model-len", 8192, "--kv-cache-tokens", 16384) as up:
        yield up


def cached_tokens(server):
    return generate(server, PROMPT, 1, temperature=0)["meta_info"]["cached_tokens"]


def start_reply(server, pool, tokens):
    before = server.get("/layout")["generated_tokens"]
    reply = pool.submit(generate, server, PROMPT, tokens, temperature=0)
    wait_until(lambda: server.get("/layout")["generated_tokens"] > before, "the first token")
    return reply


def go_on_and_abort(server):
    before = server.get("/layout")["generated_tokens"]
    wait_until(lambda: server.get("/layout")["generated_tokens"] > before + 2, "more tokens")
    server.post("/abort_request", {"abort_all": True})


def test_the_server_describes_itself_as_trl_expects(server):
    assert "vllm_config" not in server.get("/server_info")
    config = server.get("/server_info?config_format=json")["vllm_config"]
    assert config["weight_transfer_config"] == {"backend": "nccl"} and config["lora_config"] is None
    assert config["parallel_config"]["data_parallel_size"] == 1
    expected = {"quantization": None, "dtype": "torch.bfloat16", "max_model_len": 8192}
    assert expected.items() <= config["model_config"].items()
    assert server.get("/get_world_size") == {"world_size": 2}


@pytest.mark.parametrize(
    ("query", "finish", "left", "keeps_kv"),
    [
        ("", "abort", 0, False),
        ("?mode=wait", "length", 0, False),
        ("?mode=keep", "abort", 1, False),
        ("?mode=keep&clear_cache=false", "abort", 1, True),
    ],
)
def test_a_pause_ends_awaits_or_keeps_requests(server, query, finish, left, keeps_kv):
    with ThreadPoolExecutor(1) as pool:
        reply = start_reply(server, pool, 500 if finish == "length" else 8000)
        server.post(f"/pause{query}", None)
        status = server.get("/layout")
        assert (status["running"] + status["waiting"], status["kv_pages_used"] > 0) == (left, keeps_kv)
        assert server.get("/is_paused") == {"is_paused": True}
        server.post("/resume", None)
        if left:
            go_on_and_abort(server)
        assert reply.result()["meta_info"]["finish_reason"]["type"] == finish
    assert server.get("/is_paused") == {"is_paused": False}


def test_the_prefix_cache_is_reset_with_or_without_running_requests(server):
    cached_tokens(server)
    assert cached_tokens(server) > 0
    assert server.post("/reset_prefix_cache", None)["success"] and server.post("/reset_encoder_cache", None)["success"]
    assert cached_tokens(server) == 0
    with ThreadPoolExecutor(1) as pool:
        reply = start_reply(server, pool, 8000)
        server.post("/reset_prefix_cache?reset_running_requests=True", None)
        go_on_and_abort(server)
        assert set(reply.result()["output_ids"]) == {MARKS[0]}


def ask_and_let_it_wait(server, pool, path, body=None):
    """Returns once it holds new requests back."""
    answer = pool.submit(server.request, "POST", path, body)

    def holds_back():
        probe = pool.submit(generate, server, [1], 1)
        before = server.get("/layout")["generated_tokens"]
        wait_until(lambda: server.get("/layout")["generated_tokens"] > before + 20, "more tokens")
        return not probe.done() and server.get("/layout")["waiting"] > 0

    wait_until(holds_back, path)
    return answer


def test_a_reset_lets_no_update_in_among_a_requests_tokens(server, folder):
    version = server.get("/weight_info")
    with ThreadPoolExecutor(4) as pool:
        start_reply(server, pool, 8000)
        update = ask_and_let_it_wait(server, pool, "/update_weights_from_disk", {"model_path": str(folder)})
        server.post("/reset_prefix_cache?reset_running_requests=true", None)
        assert server.get("/weight_info") == version
        go_on_and_abort(server)
        assert update.result()[0] == 200


def test_a_resume_withdraws_a_pause_that_still_waits(server):
    with ThreadPoolExecutor(4) as pool:
        start_reply(server, pool, 8000)
        pause = ask_and_let_it_wait(server, pool, "/pause?mode=wait")
        server.post("/resume", None)
        assert pause.result()[0] == 409
        go_on_and_abort(server)
    assert server.get("/is_paused") == {"is_paused": False}


def test_a_refused_sleep_leaves_no_pause(server):
    server.post("/start_weight_update", {})
    assert server.request("POST", "/sleep")[0] == 409
    server.post("/finish_weight_update", {})
    assert server.get("/is_paused") == {"is_paused": False}


@pytest.mark.parametrize("level", [0, 1, 2])
def test_requests_wait_out_a_sleep(server, folder, level):
    server.post(f"/sleep?level={level}", None)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(generate, server, PROMPT, 3, temperature=0)
        server.wait_for_layout(waiting=1)
        assert server.get("/is_sleeping") == {"is_sleeping": True}
        if level == 2:
            server.post("/wake_up?tags=weights", None)
            assert server.get("/is_sleeping") == {"is_sleeping": True}
            server.post("/update_weights_from_disk", {"model_path": str(folder)})
        server.post("/wake_up?tags=kv_cache" if level == 2 else "/wake_up", None)
        assert reply.result()["output_ids"] == [MARKS[0]] * 3
    assert server.get("/is_sleeping") == {"is_sleeping": False}


@pytest.mark.parametrize(
    "path", ["/sleep?level=3", "/pause?mode=later", "/pause?clear_cache=maybe", "/wake_up?tags=all"]
)
def test_a_bad_parameter_is_named_and_changes_nothing(server, path):
    status, reply = server.request("POST", path)
    assert status == 400 and reply["error"]["param"] in path
    assert server.get("/is_paused") == {"is_paused": False}
