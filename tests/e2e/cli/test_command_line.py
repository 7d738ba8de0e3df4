"""Flags, start-up failures, signals and the demo."""

import http.server
import re
import signal

import pytest
from serving import DEADLINE_SECONDS, Server, events, run, strict_json

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def failure(*arguments, env=None):
    """The one error message of a command that must fail."""
    result = run(*arguments, env=env)
    assert result.returncode in (1, 2), result.stderr
    (message,) = [line for line in result.stderr.splitlines() if "error:" in line]
    return message


@pytest.mark.parametrize(
    "flags",
    [
        "--ranks 3",
        "--device tpu",
        "--layout dp",
        "--load-format gguf",
        "--port 70000",
        "--gpu-memory-utilization 0",
        "--gpu-memory-utilization nan",
        "--max-model-len long",
        "--max-model-len 1000000",
        "--max-num-seqs 0",
        "--max-num-seqs 0100",
        "--max-num-seqs 1.5",
        "--max-num-batched-tokens -1",
        "--kv-cache-tokens 0",
        "--switch-high 4 --switch-low 5",
        "--switch-window 0",
        "--switch-mode slowly",
        "--switch-policy best",
        "--switch-high 4 --switch-policy adaptive",
        "--switch-cooldown -1",
        "--hf-overrides {",
        "--no-such-flag",
        "--api-key=",
        "--allowed-hosts http://example.test",
        "--max-queued-requests 0",
        "--shutdown-timeout -1",
        "--watchdog-timeout 0",
        "--log-level loud",
        "--revision v1",
        "--tensor-parallel-size 3",
        "-tp 3",
        "--context-length 1M",
        "--mem-fraction-static 2",
        "--dtype float16",
        "--dtype",
        "--kv-cache-dtype fp8_e5m2",
        "--quantization awq",
        "--pipeline-parallel-size 2",
        "--dp-size 3",
        "--seed soon",
        "--rope-scaling {",
        "--tokenizer no/such/folder",
        "--generation-config nowhere",
        '--override-generation-config {"num_beams":2}',
        "--default-chat-template-kwargs []",
        "--allowed-origins example.test",
        "--ssl-certfile nowhere",
        "--ssl-keyfile nowhere",
        "--ep-size 4 --tp 2",
        "--enable-lora",
    ],
)
def test_bad_flag_is_named(dummy_model, flags):
    words = flags.split()
    assert words[0].rstrip("=") in failure("serve", *dummy_model, "--port", 0, *words)


@pytest.mark.parametrize("flag", ["--chat-template", "--reasoning-parser", "--tool-call-parser"])
def test_bad_chat_flag_fails_before_the_model_is_looked_for(flag):
    assert "nonesuch" in failure("serve", "no/such-model", flag, "nonesuch", "--port", 0)


@pytest.mark.parametrize(
    "line",
    [
        "{} --tensor-parallel-size 1 --max-model-len 2K --dtype bfloat16 --trust-remote-code --enable-expert-parallel"
        " --gpu-memory-utilization 0.8 --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
        " --swap-space 16 --disable-log-requests --no-enable-prefix-caching --revision main",
        "--model={} -tp=1 -pp 1 --max_model_len=2048 --trust_remote_code --kv_cache_dtype auto --log-level INFO"
        " --enable-reasoning --reasoning-parser deepseek_r1 --disable-custom-all-reduce --uvicorn-log-level warning"
        " --max-logprobs 5",
        "--model-path {} --tp 1 --ep-size 1 --context-length 2048 --mem-fraction-static 0.8 --max-running-requests 8"
        " --chunked-prefill-size 128 --enable-metrics --disable-cuda-graph --watchdog-timeout 600 --log-level info",
        "--tp-size 1 --max-model-len auto --max-total-tokens 2K {}",
    ],
)
def test_launch_line_of_another_engine(dummy_model, line):
    folder, *flags = dummy_model
    with Server(*flags, "--kv-cache-tokens", 8192, *(word.format(folder) for word in line.split())) as server:
        stats = server.get("/stats")
        assert (stats["model"], stats["max_model_len"], len(stats["kv_share_by_rank"])) == (str(folder), 2048, 1)


def test_all_refusals_come_at_once_and_nothing_starts(dummy_model):
    flags = "--max-modle-len 8 --dtype half --layout dp --tool-call-parser nonesuch --port 70000 --enable-lora"
    result = run("serve", *dummy_model, *flags.split())
    first, *lines = result.stderr.splitlines()
    assert (result.returncode, first) == (2, "error: 6 options cannot be used:")
    words = ["the nearest is --max-model-len", "--dtype half", "--layout", "nonesuch", "--enable-lora", "--port"]
    assert all(word in line for word, line in zip(words, lines, strict=True)), lines


def test_chat_template_flag_replaces_the_models(scripted_model):
    with Server(scripted_model, "--device", "cpu", "--kv-cache-tokens", 1024, "--chat-template", "{{ 1 }}") as server:
        reply = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "2"}], "temperature": 0})
        assert reply["choices"][0]["message"]["content"] == "abcd"


def test_missing_command_or_model(tmp_path):
    assert "serve" in failure()
    assert "MODEL" in failure("serve")
    assert "config.json" in failure("serve", tmp_path, "--device", "cpu", "--port", 0)


def test_help_lists_the_flags():
    result = run("serve", "--help")
    assert result.returncode == 0
    assert "--switch-cooldown" in result.stdout


def test_cuda_never_falls_back_to_the_cpu(dummy_model):
    assert "--device cpu" in failure("serve", *dummy_model, "--device", "cuda", "--port", 0, env=NO_GPU)


def test_busy_port_fails_before_the_model_is_looked_for(dummy_server):
    assert "already in use" in failure("serve", "no/such-model", "--port", dummy_server.port)


def test_overrides_and_a_length_that_shrinks_to_fit(dummy_model):
    flags = ["--hf-overrides", '{"vocab_size": 500}', "--kv-cache-tokens", 1024, "--ranks", 1, "--enforce-eager"]
    with Server(*dummy_model, *flags) as server:
        (model,) = server.get("/v1/models")["data"]
        assert (model["id"], model["max_model_len"]) == (str(dummy_model[0]), 1024)
        assert re.search(r"warning: .*\b1,?024\b", server.log)
        assert server.post("/v1/completions", {"prompt": [499]})["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize(("how", "drain_seconds"), [(signal.SIGINT, 3600), (signal.SIGTERM, 0.1)])
def test_signal_ends_open_requests_with_an_error(dummy_model, how, drain_seconds):
    request = {"prompt": [1], "max_tokens": 60_000}
    with (
        Server(*dummy_model, "--kv-cache-tokens", 2**17, "--shutdown-timeout", drain_seconds) as server,
        server.send("POST", "/v1/completions", request) as plain,
        server.send("POST", "/v1/completions", request | {"stream": True}) as streamed,
    ):
        server.wait_for_layout(running=2)
        assert server.stop(how) == 0
        response = plain.getresponse()
        assert response.status == 503
        assert list(events(streamed.getresponse()))[-1] == strict_json(response.read())


def test_sigterm_lets_open_requests_finish_and_takes_no_more(dummy_model):
    short = {"prompt": [1], "max_tokens": 50, "ignore_eos": True}
    with Server(*dummy_model, "--kv-cache-tokens", 2**17, "--max-num-seqs", 1, "--shutdown-timeout", 3600) as server:
        with server.send("POST", "/v1/completions", short | {"max_tokens": 60_000}) as in_the_way:
            server.wait_for_layout(running=1)
            with server.send("POST", "/v1/completions", short) as queued:
                server.wait_for_layout(waiting=1)
                server.process.send_signal(signal.SIGTERM)
                server.wait_for_log("draining: .* 2 open requests")
                assert [server.exchange("GET", path)[0].status for path in ["/live", "/health", "/metrics"]] == [
                    200,
                    503,
                    200,
                ]
                refusal, _ = server.exchange("POST", "/v1/completions", short)
                assert (refusal.status, refusal.headers["Connection"]) == (503, "close")
                in_the_way.close()
                assert strict_json(queued.getresponse().read())["usage"]["completion_tokens"] == 50
        assert server.process.wait(DEADLINE_SECONDS) == 0


def test_second_signal_cuts_a_drain_short(dummy_model):
    with (
        Server(*dummy_model, "--kv-cache-tokens", 2**17, "--shutdown-timeout", 3600) as server,
        server.send("POST", "/v1/completions", {"prompt": [1], "max_tokens": 60_000}),
    ):
        server.wait_for_layout(running=1)
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("draining")
        assert server.stop() == 128 + signal.SIGTERM


def test_while_loading_health_is_503_and_a_signal_stops_at_once(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as silent_hub:
        endpoint = f"http://127.0.0.1:{silent_hub.server_port}"
        env = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        server = Server("some/model", "--device", "cpu", env=env)
        server.start()
        try:
            assert server.request("GET", "/live")[0] == 200
            assert server.request("GET", "/health")[0] == 503
            assert server.request("POST", "/v1/completions", {"prompt": [1]})[0] == 503
        finally:
            assert server.stop() == 128 + signal.SIGTERM


def test_demo_falls_back_to_seeded_weights_offline(tmp_path):
    result = run("demo", "--device", "cpu", env={"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    for words in ["Could not download", "dummy", "laptop", "12 replies, 483 tokens", "lived through 2 switches"]:
        assert words in result.stdout
    assert re.findall(r"switch +(\w+ → \w+)", result.stdout) == ["TP → EP", "EP → TP"]
    assert re.search(r"\d\s+\[TP→EP\][\d\s]+\[EP→TP\]\s+\d", result.stdout)
    assert not re.search(r"[\x1b\r]", result.stdout + result.stderr)


def test_demo_chats_with_a_model_that_has_a_template(scripted_model):
    result = run("demo", scripted_model, "--device", "cpu")
    assert result.returncode == 0, result.stderr
    assert "12 replies, 483 tokens" in result.stdout
    assert "xxxxxxxx" in result.stdout


def test_demo_never_replaces_a_model_that_was_named():
    assert "no/such-model" in failure("demo", "no/such-model", "--device", "cpu")
