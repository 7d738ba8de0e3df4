"""Compares the tokens a second that many streams receive over HTTP with the engine's own rate for the same batch.

    python benchmarks/load/streams.py build/moebius Qwen/Qwen3-30B-A3B --streams 2048 --load-format dummy --ranks 2

Other flags go to both `moebius serve` and `moebius bench step`: those of the model, the hardware and the capacity.
"""

import argparse
import bisect
import json
import random
import resource
import statistics
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from clients import DEFAULT_CLIENTS, Call, Hold, run_calls
from server_process import HOST, PLAIN_SAMPLING, ServerError, ServerProcess, encode_post

WARM_UP_STEPS = 4  # as in `moebius bench step`


def make_requests(server: ServerProcess, options: argparse.Namespace) -> list[Call]:
    room = server.get("/v1/models")["data"][0]["max_model_len"] - options.context
    if room <= WARM_UP_STEPS + options.steps:
        raise ServerError(f"--context and --steps do not fit the model's length of {room + options.context} tokens")
    fields = {"stream": True, "ignore_eos": True, "max_tokens": room, "temperature": options.temperature}
    generator = random.Random(0)
    prompts = (generator.choices(range(options.vocabulary), k=options.context) for _ in range(options.streams))
    bodies = (json.dumps({"prompt": prompt} | fields | PLAIN_SAMPLING).encode() for prompt in prompts)
    return [Call(encode_post("/v1/completions", body, "Connection: close")) for body in bodies]


def rate_in_window(arrivals: Sequence[Sequence[float]], steps: int) -> tuple[float, float]:
    """Returns tokens a second, and a stream's mean length, over `steps` tokens of the stream that began last.

    Each stream is timed from one of its own tokens to another, since a window's edge would cut through a step's burst.
    """
    pacer = max(arrivals, key=lambda times: times[0])
    edges = pacer[WARM_UP_STEPS], pacer[WARM_UP_STEPS + steps]
    spans = [[bisect.bisect_right(times, edge) - 1 for edge in edges] for times in arrivals]
    rates = [(j - i) / (times[j] - times[i]) for times, (i, j) in zip(arrivals, spans, strict=True) if j > i]
    return sum(rates), statistics.fmean((i + j + 1) / 2 for i, j in spans)


def time_server(server: ServerProcess, options: argparse.Namespace) -> dict[str, float]:
    requests = make_requests(server, options)
    idle_bytes = server.resident_bytes()
    status: dict[str, Any] = {}

    def look_at_server() -> None:
        status.update(server.get("/layout"), resident_bytes=server.resident_bytes())

    hold = Hold(WARM_UP_STEPS + options.steps + 1, look_at_server)
    replies, _ = run_calls((HOST, server.port), requests, options.clients, hold)
    if status["running"] != options.streams or status["preemptions"]:
        raise ServerError(
            f"the streams did not all decode together: is the KV cache large enough? /layout has {status}"
        )
    rate, generated = rate_in_window([reply.event_times() for reply in replies], options.steps)
    return {
        "mean_context_tokens": options.context + generated,
        "idle_resident_bytes": idle_bytes,
        "loaded_resident_bytes": status["resident_bytes"],
        "http_tokens_per_second": rate,
    }


def time_engine(arguments: list[str], options: argparse.Namespace) -> dict[str, Any]:
    case = ["--decode", f"{options.streams}x{options.context}", "--steps", str(options.steps)]
    command = [options.binary, "bench", "step", *arguments, *case, "--temperature", str(options.temperature), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise ServerError(f"`moebius bench step` exited with {result.returncode}:\n{result.stderr[-1000:]}")
    report = json.loads(result.stdout)
    return {"hardware": report["hardware"], "engine_tokens_per_second": options.streams / report["cases"][0]["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=2048)
    parser.add_argument("--context", type=int, default=128, help="the tokens of each prompt")
    parser.add_argument("--steps", type=int, default=200, help="that are timed")
    parser.add_argument("--layout", choices=["ep", "tp"], default="ep")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--vocabulary", type=int, default=256, help="prompts have random ids below this")
    parser.add_argument("--clients", type=int, default=DEFAULT_CLIENTS, help="processes")
    options, shared = parser.parse_known_args()
    if min(options.streams, options.context, options.steps, options.vocabulary, options.clients) < 1:
        parser.error("--streams, --context, --steps, --vocabulary and --clients must be at least 1")

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    arguments = [options.model, *shared, "--layout", options.layout, "--max-num-seqs", str(options.streams)]
    report = {name: getattr(options, name) for name in ["streams", "context", "steps", "layout", "clients"]}
    try:
        report |= time_engine(arguments, options)
        with ServerProcess(options.binary, [*arguments, "--no-switching", "--host", HOST]) as server:
            report |= time_server(server, options)
    except (ServerError, OSError) as error:
        sys.exit(f"error: {error}")
    report["ratio"] = report["http_tokens_per_second"] / report["engine_tokens_per_second"]
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
