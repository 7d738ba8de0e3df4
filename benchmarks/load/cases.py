"""What outside.py times. Each case sends its requests, checks that the replies have every token, and gives seconds."""

import itertools
import json
import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from clients import Call, Reply, run_calls
from server_process import PLAIN_SAMPLING, ServerError, encode_post

SHORT_REPLY = 24
PROMPTS_IN_A_REQUEST = 128  # so that a batch times the engine, and not how fast the server reads requests
# A reply of a few hundred tokens never completes it, and even random weights meet each kind of value.
PERSON = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["reader", "writer", "owner"]},
    "active": {"type": "boolean"},
}
ITEM = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
SCHEMA = {"name": "people", "schema": {"type": "array", "items": ITEM, "minItems": 64}}


@dataclass
class Target:
    """A server, and what every request to it has."""

    address: tuple[str, int]
    path: str
    host: str
    headers: list[str]
    fields: dict[str, Any]
    vocabulary: int
    clients: int
    busiest_client: float = 0.0

    def prompt(self, tokens: int) -> list[int]:
        """New each time, even in another run, so that no prefix cache has it."""
        return random.choices(range(self.vocabulary), k=tokens)

    def call(self, prompt: object, max_tokens: int, delay: float = 0.0, **fields: object) -> Call:
        body = PLAIN_SAMPLING | {"temperature": 1, "ignore_eos": True} | self.fields | fields
        data = json.dumps(body | {"prompt": prompt, "max_tokens": max_tokens}).encode()
        headers = ["Content-Type: application/json", "Connection: close", *self.headers]
        return Call(encode_post(self.path, data, *headers, host=self.host), delay)

    def run(self, calls: Sequence[Call]) -> list[Reply]:
        replies, busy = run_calls(self.address, calls, self.clients)
        # A short run is mostly the sending of its requests.
        if max(reply.read_times[-1] if reply.read_times else 0 for reply in replies) > 1:
            self.busiest_client = max(self.busiest_client, busy)
        return replies


def require_tokens(usages: Sequence[Any], expected: int) -> None:
    if not all(usages):
        raise ServerError("a reply has no `usage`, so its tokens cannot be counted")
    if (made := sum(usage["completion_tokens"] for usage in usages)) != expected:
        raise ServerError(f"the server made {made} tokens of the {expected} asked for: does it take `ignore_eos`?")


def time_batch(target: Target, requests: int, prompt: int, reply: int, with_schema: bool = False) -> float:
    prompts = [target.prompt(prompt) for _ in range(requests)]
    if with_schema:
        form = {"type": "json_schema", "json_schema": SCHEMA}
        calls = [target.call(each, reply, response_format=form, ignore_eos=False) for each in prompts]
    else:
        firsts = range(0, requests, PROMPTS_IN_A_REQUEST)
        calls = [target.call(prompts[first : first + PROMPTS_IN_A_REQUEST], reply) for first in firsts]
    replies = target.run(calls)
    require_tokens([json.loads(each.body()).get("usage") for each in replies], requests * reply)
    return max(each.read_times[-1] for each in replies)


@dataclass(frozen=True)
class Decode:
    """A step's time, from the difference between long replies and short ones."""

    requests: int
    prompt: int
    steps: int
    with_schema: bool = False

    def __str__(self) -> str:
        return f"Decode{' with a schema' * self.with_schema}, {self.requests:,} x {self.prompt:,}"

    def time(self, target: Target, briefly: bool) -> dict[str, float]:
        short = time_batch(target, self.requests, self.prompt, SHORT_REPLY, self.with_schema)
        if briefly:
            return {}
        long = time_batch(target, self.requests, self.prompt, SHORT_REPLY + self.steps, self.with_schema)
        return {str(self): (long - short) / self.steps}


@dataclass(frozen=True)
class Prefill:
    requests: int
    prompt: int

    def __str__(self) -> str:
        return f"Prefill, {self.requests:,} x {self.prompt:,}"

    def time(self, target: Target, briefly: bool) -> dict[str, float]:
        """A quick one is tried up to five times."""
        enough = time.monotonic() + (0 if briefly else 0.5)
        tries = [time_batch(target, self.requests, self.prompt, 1)]
        while len(tries) < 5 and time.monotonic() < enough:
            tries.append(time_batch(target, self.requests, self.prompt, 1))
        return {str(self): statistics.median(tries)}


def token_times(reply: Reply, tokens: int) -> list[float]:
    """When each chunk with a choice came. A server may put several tokens in one."""
    chunks = [json.loads(line[6:]) for line in reply.body().split(b"\n") if line.startswith(b"data: {")]
    if errors := [chunk["error"] for chunk in chunks if "error" in chunk]:
        raise ServerError(f"a stream failed: {errors[0]!r:.400}")
    require_tokens([chunks[-1].get("usage") if chunks else None], tokens)
    return [at for at, chunk in zip(reply.event_times(), chunks, strict=True) if chunk.get("choices")]


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1] if values else 0.0


@dataclass(frozen=True)
class Streams:
    """Streamed requests of mixed lengths. They come at random at a mean rate, or without one, all at once."""

    requests: int
    prompt: int  # these two are medians
    reply: int
    rate: float | None = None

    def __str__(self) -> str:
        pace = f"at {self.rate:g} a second" if self.rate else "at once"
        return f"{self.requests:,} streams of {self.prompt:,} + {self.reply:,} {pace}"

    def schedule(self) -> list[tuple[float, int, int]]:
        """When each request comes, and the lengths of its prompt and its reply. It is the same in every run."""
        chance = random.Random(0)

        def length(median: int, spread: float, longest: int) -> int:
            factor = math.exp(spread * statistics.NormalDist().inv_cdf(chance.random()))
            return max(2, round(median * min(factor, longest)))

        gaps = [-math.log(1 - chance.random()) / self.rate if self.rate else 0.0 for _ in range(self.requests - 1)]
        return [
            (at, length(self.prompt, 1, 16), length(self.reply, 0.6, 4)) for at in [0.0, *itertools.accumulate(gaps)]
        ]

    def time(self, target: Target, briefly: bool) -> dict[str, float]:
        schedule = self.schedule()
        if briefly:
            schedule = [(at / 4, prompt, min(reply, SHORT_REPLY)) for at, prompt, reply in schedule]
        fields = {"stream": True, "stream_options": {"include_usage": True}}
        replies = target.run(
            [target.call(target.prompt(prompt), reply, at, **fields) for at, prompt, reply in schedule]
        )
        lengths = [reply for _, _, reply in schedule]
        streams = list(map(token_times, replies, lengths))
        # From when a request was due, so that a server gains nothing by being slow to accept it.
        waits = [times[0] - reply.due for times, reply in zip(streams, replies, strict=True)]
        gaps = [after - before for times in streams for before, after in itertools.pairwise(times)]
        rows = {
            "first token, mean": statistics.fmean(waits),
            "first token, 99%": percentile(waits, 0.99),
            "a later token, mean": sum(gaps) / (sum(lengths) - len(lengths)),
            "gap between chunks, 99%": percentile(gaps, 0.99),
        }
        if self.rate is None:
            rows["until the last token"] = max(times[-1] for times in streams)
        return {f"{self}: {name}": seconds for name, seconds in rows.items()}
