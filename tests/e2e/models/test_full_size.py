"""Models of real size, with dummy weights, serve a burst and its tail over HTTP. `pytest -s` shows the figures."""

import contextlib
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import Server, events
from small_models import QWEN3_30B, QWEN3_235B, write_config

REQUESTS = 400  # well above serving.SWITCH_HIGH


def make_burst(vocabulary):
    """Prompts near 120 tokens; replies of about 60, with a heavy tail."""
    generator = random.Random(0)
    return [
        {
            "prompt": generator.choices(range(vocabulary), k=generator.randint(80, 160)),
            "max_tokens": min(24 + int(generator.lognormvariate(3.5, 0.9)), 400),
            "seed": index,
            "logprobs": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_layout": True,
        }
        for index in range(REQUESTS)
    ]


def read_whole_reply(connection, request):
    """Returns the layouts that the reply passed through."""
    *chunks, last = events(connection.getresponse())
    assert "error" not in last, last
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [choice["finish_reason"] for choice in choices] == [None] * (request["max_tokens"] - 1) + ["length"]
    assert last["usage"]["prompt_tokens"] == len(request["prompt"])
    assert last["usage"]["completion_tokens"] == request["max_tokens"]
    assert all(-50 < choice["logprobs"]["token_logprobs"][0] <= 0 for choice in choices)  # a NaN comes as -9999
    layouts = (choice["layouts"][0] for choice in choices)
    return [layout for layout, _ in itertools.groupby(layouts) if layout != "switching"]


def print_rates(server, reading):
    """Prints a row twice a second until `reading` is done."""
    start = last_time = time.monotonic()
    last = server.get("/layout")
    while not reading.done():
        with contextlib.suppress(TimeoutError):
            reading.exception(0.5)
        now, status = time.monotonic(), server.get("/layout")
        tokens, steps = ((status[name] - last[name]) / (now - last_time) for name in ["generated_tokens", "steps"])
        print(
            f"{now - start:5.1f} s {status['layout']:9} {status['running']:3} running  {status['waiting']:3} waiting  "
            f"{tokens:6.0f} tokens/s  {steps:4.0f} steps/s"
        )
        last_time, last = now, status


def serve_burst(folder, ranks, *flags):
    burst = make_burst(json.loads((folder / "config.json").read_text())["vocab_size"])
    bodies = [json.dumps(request).encode() for request in burst]
    limits = ["--max-model-len", 1024, "--max-num-seqs", 512]
    launched = time.monotonic()
    with (
        ThreadPoolExecutor(1) as reader,
        contextlib.ExitStack() as stack,
        Server(folder, "--load-format", "dummy", "--ranks", ranks, *limits, *flags) as server,
    ):
        print(f"\nready after {time.monotonic() - launched:.1f} s")
        connections = [stack.enter_context(contextlib.closing(server.connect())) for _ in burst]
        for connection in connections:
            connection.connect()
        start = time.monotonic()
        for connection, body in zip(connections, bodies, strict=True):
            connection.request("POST", "/v1/completions", body)
        reading = reader.submit(list, map(read_whole_reply, connections, burst))
        print_rates(server, reading)
        journeys = reading.result()
        seconds = time.monotonic() - start
        status = server.get("/layout")

    tokens = sum(request["max_tokens"] for request in burst)
    print(f"{server.log}{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.0f} tokens/s; {status}")
    assert (status["running"], status["waiting"], status["kv_pages_used"]) == (0, 0, 0)
    assert (status["generated_tokens"], status["layout"]) == (tokens, "tp")
    if ranks == 1:
        assert status["switches"] == 0
    else:
        assert status["switches"] == 2
        assert any(journey[-2:] == ["ep", "tp"] for journey in journeys)


def test_tiny_model_on_the_cpu(tmp_path):
    serve_burst(write_config(tmp_path), 2, "--device", "cpu", "--switch-cooldown", 0, "--kv-cache-tokens", 2**18)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_qwen3_30b(tmp_path, ranks):
    serve_burst(write_config(tmp_path, **QWEN3_30B), ranks, "--device", "cuda", "--switch-cooldown", 0.2)


@pytest.mark.gpu
def test_qwen3_235b_cut_to_six_layers(tmp_path):
    flags = ["--device", "cuda", "--switch-cooldown", 0.2, "--hf-overrides", '{"num_hidden_layers": 6}']
    serve_burst(write_config(tmp_path, **QWEN3_235B), 8, *flags)
