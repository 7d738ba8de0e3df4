"""What those who run the server rely on: metrics, the log, request ids and the queue's limit."""

import re
import resource
import socket
from contextlib import ExitStack

import pytest
from serving import DEADLINE_SECONDS, Server, strict_json

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 60_000}
SMALL = ["--kv-cache-tokens", 1024]
AWKWARD_NAME = 'a"} 1\nvllm:forged{b="\\n ü'


def scrape(server, model_name):
    """Every sample, by its name followed by the values of its labels other than model_name."""
    parser = pytest.importorskip("prometheus_client.parser")
    response, text = server.exchange("GET", "/metrics")
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    samples = {}
    for family in parser.text_string_to_metric_families(text.decode()):
        for sample in family.samples:
            assert sample.labels.pop("model_name") == model_name
            samples[" ".join([sample.name, *sample.labels.values()])] = sample.value
    return samples


def test_metrics_count_what_happened(dummy_model):
    flags = ["--served-model-name", AWKWARD_NAME, "--max-num-seqs", 1, "--kv-cache-tokens", 2**17]
    with Server(*dummy_model, *flags) as server:
        server.post(COMPLETIONS, SHORT | {"n": 2})
        report = server.post("/layout", {"layout": "ep"})["last_switch"]
        server.wait_for_log('"POST /layout"')
        server.request("GET", '/no"route')
        server.wait_for_log("route")
        expected = {
            "vllm:num_requests_running": 0,
            "vllm:kv_cache_usage_perc": 0,
            "vllm:prompt_tokens_total": 6,
            "vllm:generation_tokens_total": 10,
            "vllm:prefix_cache_queries_total": 6,
            "vllm:prefix_cache_hits_total": 0,
            "vllm:num_preemptions_total": 0,
            "vllm:request_success_total length": 2,
            "vllm:request_success_total stop": 0,
            "vllm:request_queue_time_seconds_count": 2,
            "vllm:time_to_first_token_seconds_count": 2,
            "vllm:inter_token_latency_seconds_bucket +Inf": 8,
            "vllm:e2e_request_latency_seconds_count": 2,
            "vllm:request_prompt_tokens_sum": 6,
            "vllm:request_generation_tokens_sum": 10,
            "moebius:layout tp": 0,
            "moebius:layout ep": 1,
            "moebius:switches_total tp ep": 1,
            "moebius:switch_duration_seconds_sum": pytest.approx(report["total_seconds"]),
            "moebius:switch_bytes_total weights": report["weight_bytes"],
            "moebius:http_requests_total /v1/completions 200": 1,
            "moebius:http_requests_total other 404": 1,
        }
        samples = scrape(server, AWKWARD_NAME)
        assert {name: samples.get(name) for name in expected} == expected

        with server.send("POST", COMPLETIONS, ENDLESS | {"n": 3}):
            server.wait_for_layout(running=1, waiting=2)
            samples = scrape(server, AWKWARD_NAME)
        assert (samples["vllm:num_requests_running"], samples["vllm:num_requests_waiting"]) == (1, 2)
        by_rank = sorted(samples[f"moebius:rank_kv_cache_usage_ratio {rank}"] for rank in range(2))
        assert by_rank == [0, pytest.approx(2 * samples["vllm:kv_cache_usage_perc"])]
        assert by_rank[1] > 0


@pytest.mark.parametrize("given", ["trace-1/A_b.c:9", "", "two words", 'a"b', "\x9b2J", "a" * 129])
def test_request_id_is_echoed_if_it_is_plain_and_otherwise_made_up(scripted, given):
    response, body = scripted.exchange("POST", COMPLETIONS, SHORT, {"X-Request-Id": given})
    used = response.headers["X-Request-Id"]
    assert used == given if given.startswith("trace") else re.fullmatch("[0-9a-f]{32}", used)
    assert used in strict_json(body)["id"]
    scripted.wait_for_log(f"request {re.escape(used)} ")


def test_log_has_a_line_a_request_and_throughput_but_no_prompt(scripted_model):
    flags = ["--device", "cpu", "--kv-cache-tokens", 2**17, "--log-stats-interval", 0.25]
    with Server(scripted_model, *flags) as server:
        server.post(COMPLETIONS, {"prompt": "secret 1", "temperature": 0})
        server.wait_for_log(r'"POST /v1/completions": 200 in .* 9 prompt and 3 generated tokens, .*, finish stop\n')
        assert server.request("POST", COMPLETIONS, b'{"prompt": "secret')[0] == 400
        with socket.create_connection(("127.0.0.1", server.port), DEADLINE_SECONDS) as connection:
            connection.sendall("GET /\u202e\x85?secret HTTP/1.0\r\n\r\n".encode())
            server.wait_for_log(r'"GET /\\u202e\\x85": 404')
        with server.send("POST", COMPLETIONS, ENDLESS):
            server.wait_for_log(r"throughput: .* [1-9][\d.]* generated tokens/s; 1 running, 0 waiting; KV .*; tp\n")
        server.wait_for_log("disconnected in .* finish abort\n")
    assert server.log.count(" request ") == 4
    assert not re.search("secret|abcd", server.log)


def test_full_queue_is_a_429_and_no_sickness(dummy_model):
    flags = ["--max-num-seqs", 1, "--max-queued-requests", 2, "--kv-cache-tokens", 2**17]
    with Server(*dummy_model, *flags) as server:
        for _ in range(3):  # were their places kept, they would fill the queue
            assert server.request("POST", COMPLETIONS, SHORT | {"max_tokens": 10**6})[0] == 400
        with server.send("POST", COMPLETIONS, ENDLESS | {"n": 2}):
            server.wait_for_layout(running=1, waiting=1)
            with server.send("POST", COMPLETIONS, ENDLESS):
                server.wait_for_layout(waiting=2)
                response, body = server.exchange("POST", COMPLETIONS, SHORT)
                assert (response.status, response.headers["Retry-After"]) == (429, "1")
                assert "--max-queued-requests" in strict_json(body)["error"]["message"]
                assert server.get("/health")
        server.wait_until_idle()
        assert len(server.post(COMPLETIONS, SHORT | {"n": 8})["choices"]) == 8


def test_open_file_limit_is_raised(dummy_model):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        try:
            server = stack.enter_context(Server(*dummy_model, *SMALL))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)
