"""How tokens are chosen, when they stop, and what is reported of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(kw_only=True)
class SamplingParams:
    """The names and defaults are vLLM's, and the ranges the HTTP API's. Values are checked when they are used."""

    n: int = 1
    max_tokens: int | None = 16
    """None goes on until the context is full. 0 only scores the prompt."""
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: Mapping[str, Any] | None = None
    """Such as {"json": schema}, {"regex": pattern}, {"choice": [...]} or {"grammar": source}."""

    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each sampled one."""
    prompt_logprobs: int | None = None
    logprob_token_ids: Sequence[int] | None = None
    """More tokens whose logprobs to report, wherever the likeliest could be."""
    logprobs_mode: Literal["raw_logprobs", "tempered_logprobs", "processed_logprobs"] | None = None
    """Tempered is after biases, penalties and temperature, and processed is after top-k, top-p and min-p too.

    None takes the LLM's, which is raw by default. A prompt's logprobs are always raw.
    """
    tempered_logprobs: bool = False
    """Short for logprobs_mode="tempered_logprobs"."""
    return_sampling_mask: bool | None = None
    """Report the tokens that each sample was drawn from. None takes the LLM's setting."""
    return_routed_experts: bool = False
    """Needs LLM(..., enable_return_routed_experts=True)."""
    cache_salt: str | None = None
    """Requests share the KV of a prefix only if they have the same."""
