"""Sends a server on the CPU good requests, bad ones and hang-ups while it switches, and fails if anything is amiss.

    python benchmarks/load/soak.py build/moebius

Every reply follows from its own request, so one that is lost, cut or mixed up with another shows.
"""

import argparse
import collections
import contextlib
import http.client
import json
import random
import re
import socket
import struct
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from server_process import DEADLINE_SECONDS, HOST, ServerError, ServerProcess, encode_post

PATH = "/v1/completions"
VOCABULARY = 256
MODEL = {"model_type": "qwen3_moe", "vocab_size": VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 256}
MODEL |= {"hidden_size": 64, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "rope_theta": 1e6}
MODEL |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
FLAGS = ["--load-format", "dummy", "--device", "cpu", "--layout", "tp", "--switch-high", "256"]
# Fewer request slots than clients, so that some requests are always in the queue.
FLAGS += ["--max-num-seqs", "16", "--kv-cache-tokens", "8192", "--disable-log-requests"]
CLIENTS = 24
KINDS = {"whole": 35, "streamed": 35, "bad": 10, "hang-up": 20}
HANG_UPS = ["connected", "in the head", "in the body", "sent", "accepted", "decoding", "unstreamed"]
BAD_FIELDS: list[dict[str, Any]] = [{"prompt": [VOCABULARY]}, {"prompt": "text"}, {"n": 0}, {"max_tokens": 10**6}]
BAD_BODIES = [b"", b'{"prompt": [1', b"\xff\xfe", b"[" * 100]


def require(holds: bool, complaint: str) -> None:
    if not holds:
        raise ServerError(complaint)


def make_request(generator: random.Random) -> tuple[dict[str, Any], list[int]]:
    """Returns a body and its reply: the biased tokens, highest first, since the penalty retires each once used."""
    length = generator.randint(1, 4)
    tokens = generator.sample(range(VOCABULARY), length + generator.choice([1, 2, 3, 4, 15]))
    reply, prompt = tokens[:length], tokens[length:]
    bias = {str(token): 100 - 20 * place for place, token in enumerate(reply)}
    body = {"prompt": prompt, "logit_bias": bias, "max_tokens": length, "repetition_penalty": 1000, "temperature": 0}
    return body | {"ignore_eos": True, "return_token_ids": True}, reply


def check_reply(connection: http.client.HTTPConnection, name: str, generator: random.Random, stream: bool) -> None:
    body, expected = make_request(generator)
    connection.request("POST", PATH, json.dumps(body | {"stream": stream}).encode(), {"X-Request-Id": name})
    response = connection.getresponse()
    data = response.read()
    complaint = f"request {name}, {body}, got {response.status}: {data!r}"
    require(response.status == 200 and (not stream or data.endswith(b"data: [DONE]\n\n")), complaint)
    chunks = [json.loads(text) for text in (re.findall(rb"data: (\{.*)", data) if stream else [data])]
    require({chunk.get("id") for chunk in chunks} == {f"cmpl-{name}"}, complaint)
    choices = [chunk["choices"][0] for chunk in chunks]
    require([token for choice in choices for token in choice["token_ids"]] == expected, complaint)
    require(choices[0]["prompt_token_ids"] == body["prompt"] and choices[-1]["finish_reason"] == "length", complaint)


def check_refusal(connection: http.client.HTTPConnection, generator: random.Random) -> None:
    spoilt = json.dumps(make_request(generator)[0] | generator.choice(BAD_FIELDS)).encode()
    body = generator.choice([spoilt, generator.choice(BAD_BODIES)])
    connection.request("POST", PATH, body)
    response = connection.getresponse()
    data = response.read()
    require(response.status == 400 and b'"message"' in data, f"{body!r} got {response.status}: {data!r}")


def hang_up(port: int, generator: random.Random) -> None:
    phase = generator.choice(HANG_UPS)
    body = make_request(generator)[0] | {"max_tokens": 200, "stream": phase != "unstreamed"}
    request = encode_post(PATH, json.dumps(body).encode())
    sent = {"connected": 0, "in the head": 30, "in the body": len(request) - 5}.get(phase, len(request))
    awaited = {"accepted": b" 200 OK", "decoding": b"data: "}.get(phase, b"")
    with socket.create_connection((HOST, port), DEADLINE_SECONDS) as peer:
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", generator.getrandbits(1), 0))  # a reset
        peer.sendall(request[:sent])
        if phase == "unstreamed":
            time.sleep(generator.uniform(0, 0.02))  # it gives no sign of how far it has got
        received = b""
        while awaited not in received:
            received += (data := peer.recv(4096))
            require(bool(data), f"the server hung up first, after {received!r}")


class Soak:
    def __init__(self, server: ServerProcess, options: argparse.Namespace) -> None:
        self.server, self.options = server, options
        self.switching = threading.Lock()
        self.failed = False
        self.switches_under_load = 0
        self.resident_bytes: list[int] = []

    def switch(self) -> None:
        with self.switching:
            layout = "ep" if self.server.get("/layout")["layout"] == "tp" else "tp"
            self.switches_under_load += self.server.post("/layout", {"layout": layout})["last_switch"]["requests"] > 0

    def run_client(self, first: int) -> list[str]:
        requests, kinds = self.options.requests, []
        connection = self.server.connect()
        with contextlib.closing(connection):
            for index in range(first, requests, CLIENTS):
                if self.failed:
                    break
                if index * self.options.switches % requests < self.options.switches:
                    self.switch()
                if (index + 1) * 10 % requests < 10:
                    self.resident_bytes.append(self.server.resident_bytes())
                generator = random.Random(name := f"{self.options.seed}-{index}")
                kinds += generator.choices(list(KINDS), list(KINDS.values()))
                if kinds[-1] == "hang-up":
                    hang_up(self.server.port, generator)
                elif kinds[-1] == "bad":
                    check_refusal(connection, generator)
                else:
                    check_reply(connection, name, generator, kinds[-1] == "streamed")
        return kinds

    def run(self) -> dict[str, Any]:
        idle_files = self.server.open_files()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self.run_client, first) for first in range(CLIENTS)]
            for client in clients:
                client.add_done_callback(lambda done: setattr(self, "failed", self.failed or bool(done.exception())))
            kinds = collections.Counter(kind for client in clients for kind in client.result())

        deadline = time.monotonic() + DEADLINE_SECONDS
        while True:
            files, status = self.server.open_files(), self.server.get("/layout")
            if files <= idle_files and not (status["running"] or status["waiting"] or status["kv_pages_used"]):
                break
            require(time.monotonic() < deadline, f"{files - idle_files} files are left open, and /layout has {status}")
            time.sleep(0.05)
        require(status["switches"] == self.options.switches, f"there were {status['switches']} switches")
        growth = (self.resident_bytes[-1] - self.resident_bytes[1]) / 2**20  # the first fifth warms the allocator up
        require(growth <= self.options.max_growth_mib, f"memory grew by {growth:.1f} MiB: {self.resident_bytes}")
        return {
            "requests": kinds,
            "switches": status["switches"],
            "switches_under_load": self.switches_under_load,
            "resident_mib_by_tenth": [round(size / 2**20, 1) for size in self.resident_bytes],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--switches", type=int, default=1000)
    parser.add_argument("--max-growth-mib", type=float, default=2.0, help="of resident memory, after the first fifth")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.requests < 10 or not 0 <= options.switches <= options.requests:
        parser.error("--requests must be at least 10, and --switches from 0 to that many")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(MODEL))
        try:
            with ServerProcess(options.binary, [folder, *FLAGS, "--host", HOST]) as server:
                report = Soak(server, options).run()
        except (ServerError, OSError, http.client.HTTPException) as error:
            sys.exit(f"error: {error}")
    print(json.dumps(report))


if __name__ == "__main__":
    main()
