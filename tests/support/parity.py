"""Compares a server's logprobs with those of transformers, in each layout and while it switches."""

import contextlib
import dataclasses
import itertools
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from serving import Server

MODES = ("tp", "ep", "switching")
MIN_SWITCHES_IN_A_REPLY = 3
MAX_ROUNDS = 200


@dataclasses.dataclass(frozen=True)
class Reply:
    prompt_length: int
    tokens: tuple[int, ...]  # the prompt's, then the generated ones
    logprobs: list[float]  # of tokens[1:]
    layouts: list[str]  # of each generated token

    @property
    def switches(self) -> int:
        whole = [layout for layout in self.layouts if layout != "switching"]
        return sum(before != after for before, after in itertools.pairwise(whole))


def complete_batch(server: Server, prompts: list[list[int]], max_tokens: int, seed: int = 0) -> list[Reply]:
    """In one request."""
    body = {"prompt": prompts, "max_tokens": max_tokens, "temperature": 1, "seed": seed, "ignore_eos": True}
    asks = {"echo": True, "logprobs": 0, "return_token_ids": True, "return_layout": True}
    replies = [
        Reply(len(prompt), (*prompt, *choice["token_ids"]), choice["logprobs"]["token_logprobs"][1:], choice["layouts"])
        for prompt, choice in zip(prompts, server.post("/v1/completions", body | asks)["choices"], strict=True)
    ]
    assert all(len(reply.tokens) == len(reply.logprobs) + 1 == reply.prompt_length + max_tokens for reply in replies)
    return replies


def complete(server: Server, prompt: list[int], max_tokens: int, seed: int) -> Reply:
    return complete_batch(server, [prompt], max_tokens, seed)[0]


def complete_together(server: Server, prompts: list[list[int]], max_tokens: int) -> list[Reply]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda i: complete(server, prompts[i], max_tokens, seed=i), range(len(prompts))))


@contextlib.contextmanager
def switching(server: Server, statuses: Sequence[int] = (200,)) -> Iterator[Future[None]]:
    """Switches as fast as the server answers, which must be with one of `statuses`."""
    stop = threading.Event()

    def switch_until_stopped() -> None:
        for layout in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(["tp", "ep"])):
            status, reply = server.request("POST", "/layout", {"layout": layout})
            assert status in statuses, reply

    with ThreadPoolExecutor(1) as pool:
        switcher = pool.submit(switch_until_stopped)
        try:
            yield switcher
        finally:
            stop.set()
        switcher.result()


def complete_while_switching(server: Server, prompts: list[list[int]], max_tokens: int) -> list[Reply]:
    """Only replies that lived through several switches count."""
    replies: dict[int, Reply] = {}
    with switching(server) as switcher:
        for _ in range(MAX_ROUNDS):
            for i, reply in enumerate(complete_together(server, prompts, max_tokens)):
                if reply.switches >= MIN_SWITCHES_IN_A_REPLY:
                    replies[i] = reply
            if len(replies) == len(prompts) or switcher.done():
                break
    assert len(replies) == len(prompts), "switches did not fall in the middle of decoding"
    return list(replies.values())


def complete_in_mode(server: Server, mode: str, prompts: list[list[int]], max_tokens: int) -> list[Reply]:
    if mode == "switching":
        return complete_while_switching(server, prompts, max_tokens)
    server.post("/layout", {"layout": mode})
    replies = complete_together(server, prompts, max_tokens)
    assert {layout for reply in replies for layout in reply.layouts} == {mode}
    return replies


class Reference:
    """One of transformers' models, forced to read given tokens."""

    def __init__(self, model: Path | str, dtype: Any, device: str = "cpu") -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, experts_implementation="eager"
        ).to(device)
        self._known: dict[tuple[int, ...], list[float]] = {}

    def logprobs(self, replies: Sequence[Reply]) -> list[list[float]]:
        if new := list(dict.fromkeys(reply.tokens for reply in replies if reply.tokens not in self._known)):
            # Padding on the right needs no mask, since attention is causal.
            batch = torch.nn.utils.rnn.pad_sequence([torch.tensor(tokens) for tokens in new], batch_first=True)
            batch = batch.to(self.model.device)
            with torch.inference_mode():
                for tokens, row, logits in zip(new, batch, self.model(batch, use_cache=False).logits, strict=True):
                    chosen = logits[:-1].float().log_softmax(-1).gather(-1, row[1:, None])
                    self._known[tokens] = chosen[: len(tokens) - 1, 0].tolist()
        return [self._known[reply.tokens] for reply in replies]


def mean_errors(replies: Sequence[Reply], logprobs: list[list[float]], truths: list[list[float]]) -> dict[str, float]:
    """Apart for prompts and generated tokens, which take different kernels."""
    prompt: list[float] = []
    decoded: list[float] = []
    for reply, values, truth in zip(replies, logprobs, truths, strict=True):
        errors = [abs(value - true) for value, true in zip(values, truth, strict=True)]
        prompt += errors[: reply.prompt_length - 1]
        decoded += errors[reply.prompt_length - 1 :]
    return {"prompt": statistics.fmean(prompt), "decoded": statistics.fmean(decoded)}


class Judge:
    """The standard: a mean error against FP32 transformers of at most twice that of BF16 transformers."""

    def __init__(self, model: Path | str, device: str = "cpu", margin: float = 2) -> None:
        self.model = model
        self.margin = margin
        self.fp32 = Reference(model, torch.float32, device)
        self.bf16 = Reference(model, torch.bfloat16, device)

    def failures(self, label: str, replies: Sequence[Reply], logprobs: list[list[float]] | None = None) -> list[str]:
        """Prints the figures, and returns those that miss. Judges the replies' own logprobs unless given others."""
        truths = self.fp32.logprobs(replies)
        ours = mean_errors(replies, logprobs or [reply.logprobs for reply in replies], truths)
        theirs = mean_errors(replies, self.bf16.logprobs(replies), truths)
        lines = {part: f"{label} {part}: error {ours[part]:.4f}, BF16 transformers {theirs[part]:.4f}" for part in ours}
        print(
            *lines.values(), f"{sum(reply.switches for reply in replies) / len(replies):.0f} switches a reply", sep="; "
        )
        return [line for part, line in lines.items() if not ours[part] <= self.margin * theirs[part]]

    def check_server(
        self,
        device: str,
        ranks: int,
        prompts: list[list[int]],
        max_tokens: int,
        switch_mode: str = "rolling",
        start: Callable[..., Server] = Server,
        gathers: bool = False,
        exact: bool = False,
    ) -> None:
        """One server runs all modes. Its steps are short, so that prompts are prefilled in chunks among decodes."""
        flags = ["--device", device, "--ranks", ranks, "--layout", "tp", "--max-num-batched-tokens", 48]
        flags += ["--gather-weights", "on"] if gathers else []
        flags += ["--enable-deterministic-inference"] if exact else []
        limits = ["--max-model-len", 512, "--max-num-seqs", 32, "--kv-cache-tokens", 8192 if device == "cpu" else 65536]
        with start(self.model, *flags, *limits, "--switch-mode", switch_mode) as server:
            assert ("EP gathers" in server.log) == gathers
            replies = {mode: complete_in_mode(server, mode, prompts, max_tokens) for mode in MODES}
            server.wait_until_idle()
        assert {"switching" in reply.layouts for reply in replies["switching"]} == {switch_mode == "rolling"}
        if exact:
            bits = [sorted((reply.tokens, reply.logprobs) for reply in replies[mode]) for mode in MODES]
            assert bits[0] == bits[1] == bits[2]
        failures = [line for mode in MODES for line in self.failures(f"P={ranks} {mode}", replies[mode])]
        assert not failures, "\n".join(failures)
