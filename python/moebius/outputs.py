"""What an LLM returns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from moebius import _core
from moebius.sampling import SamplingParams


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None
    """1 for the likeliest token, and None for one that is not among those asked for."""


@dataclass(frozen=True, slots=True)
class SamplingMask:
    token_ids: list[list[int]]
    """For each token of the reply, those that top-k, top-p and min-p kept."""


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    """With the token that stopped the reply, if one did."""
    token_logprobs: list[float]
    """Of `token_ids`: as SamplingParams.logprobs_mode says."""
    logprobs: list[dict[int, Logprob]] | None
    """If asked for: each token, the likeliest ones and those named, all as in `token_logprobs`."""
    finish_reason: Literal["stop", "length"]
    num_cached_tokens: int
    weight_version: str
    routed_experts: NDArray[np.int16] | None
    """If asked for: [prompt + reply - 1, layers, experts for each token]."""
    sampling_mask: SamplingMask | None = None
    """If asked for, and if the sampling cuts anything."""

    @property
    def cumulative_logprob(self) -> float:
        return sum(self.token_logprobs)


@dataclass
class RequestOutput:
    prompt: str | None
    """If it was given as text."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """If asked for. The first token has None."""
    outputs: list[CompletionOutput]

    @property
    def num_cached_tokens(self) -> int:
        """The prompt's tokens that none of its samples had to prefill."""
        return min(output.num_cached_tokens for output in self.outputs)


@dataclass(frozen=True)
class Status:
    layout: Literal["tp", "ep", "switching"]
    pinned: bool
    switches: int
    running: int
    waiting: int
    steps: int
    prompt_tokens: int
    cached_prompt_tokens: int
    generated_tokens: int
    preemptions: int
    kv_pages_used: int
    kv_pages_cached: int
    kv_pages_total: int
    weight_version: str
    sleeping: bool
    hindrance: str | None
    """Why the engine cannot generate, if it cannot."""


def _logprobs(tokens: _core.TokenLogprobs, count: int) -> list[dict[int, Logprob]]:
    rows = []
    ids = tokens.ids
    nothing: list[list[tuple[int, float]]] = [[]] * len(ids)
    for token, logprob, top, named in zip(
        ids, tokens.logprobs, tokens.top or nothing, tokens.named or nothing, strict=True
    ):
        row = {other: Logprob(value, rank) for rank, (other, value) in enumerate(top[:count], start=1)}
        for other, value in [(token, logprob), *named]:
            row.setdefault(other, Logprob(value, None))
        rows.append(row)
    return rows


def _routed_experts(sample: _core.Sample, prompt_length: int, shape: tuple[int, int]) -> NDArray[np.int16]:
    """The engine may have run a few tokens past a stop string."""
    rows = np.frombuffer(sample.routed_experts, np.int16).reshape(-1, *shape)
    return rows[: prompt_length + len(sample.tokens.ids) - 1]


def _request_output(
    reply: _core.Reply, prompt: object, params: SamplingParams, shape: tuple[int, int]
) -> RequestOutput:
    has_logprobs = params.logprobs is not None or params.logprob_token_ids is not None
    outputs = [
        CompletionOutput(
            index=index,
            text=sample.text,
            token_ids=sample.tokens.ids,
            token_logprobs=sample.tokens.logprobs,
            logprobs=_logprobs(sample.tokens, params.logprobs or 0) if has_logprobs else None,
            finish_reason="stop" if sample.stopped else "length",
            num_cached_tokens=sample.cached_tokens,
            weight_version=sample.weight_version,
            routed_experts=_routed_experts(sample, len(reply.prompt), shape) if params.return_routed_experts else None,
            sampling_mask=SamplingMask(kept) if (kept := sample.tokens.kept) else None,
        )
        for index, sample in enumerate(reply.samples)
    ]
    count = params.prompt_logprobs
    prompt_logprobs = None if count is None else [None, *_logprobs(reply.prompt_logprobs, count)]
    return RequestOutput(prompt if isinstance(prompt, str) else None, reply.prompt, prompt_logprobs, outputs)
