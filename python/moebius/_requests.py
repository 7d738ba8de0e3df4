"""Brings a call's prompts and parameters into plain types. The front end checks them, as it does the server's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moebius import _core
from moebius.sampling import SamplingParams


class Request(NamedTuple):
    prompt: str | list[int] | None
    """None for a chat."""
    chat: Mapping[str, Any]
    """What the chat template gets."""


def plain(value: Any) -> Any:
    """Arrays, their scalars and other sequences become lists and numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str | bytes | list) else value


def for_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if (converted := plain(value)) is not value:
        return converted
    raise TypeError(f"a request cannot hold a {type(value).__name__}")


def list_prompts(prompts: Any) -> list[str | list[int]]:
    prompts = plain(prompts)
    batch: list[Any] = (
        [prompts] if isinstance(prompts, str | bytes | Mapping) else [plain(prompt) for prompt in prompts]
    )
    if batch and isinstance(batch[0], int):
        return [batch]
    return [bare_prompt(prompt) for prompt in batch]


def bare_prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, Mapping):
        if set(prompt) not in ({"prompt"}, {"prompt_token_ids"}):
            raise ValueError(f"a prompt's one key must be 'prompt' or 'prompt_token_ids', and it has {list(prompt)}")
        (prompt,) = map(plain, prompt.values())
    if not isinstance(prompt, str | list):
        raise TypeError(f"a prompt must be text or token ids, not {type(prompt).__name__}")
    if isinstance(prompt, list) and prompt and not isinstance(plain(prompt[0]), int):
        raise TypeError(f"a prompt must be text or token ids, not a list of {type(prompt[0]).__name__}")
    return prompt


def params_for_each(
    params: SamplingParams | Sequence[SamplingParams] | None, count: int
) -> list[SamplingParams | None]:
    if params is None or isinstance(params, SamplingParams):
        return [params] * count
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise TypeError("sampling_params must be a moebius.SamplingParams, or a list of them")
    if len(params) != count:
        raise ValueError(f"there are {count} prompts and {len(params)} SamplingParams: give one, or one for each")
    return list(params)


def plain_params(params: SamplingParams) -> dict[str, Any]:
    values = {name: plain(value) for name, value in vars(params).items()}
    if isinstance(params.logit_bias, Mapping):
        # OpenAI's API has its keys as text.
        values["logit_bias"] = {
            int(token) if isinstance(token, str) and token.isdecimal() else token: bias
            for token, bias in params.logit_bias.items()
        }
    if params.tempered_logprobs:
        if params.logprobs_mode not in (None, "tempered_logprobs"):
            raise ValueError(f"`tempered_logprobs` contradicts the `logprobs_mode` {params.logprobs_mode!r}")
        values["logprobs_mode"] = "tempered_logprobs"
    return values | {"return_routed_experts": bool(params.return_routed_experts)}


def add_to_batch(batch: _core.Batch, request: Request, params: SamplingParams | None) -> None:
    """Without `params`, the model's generation_config.json has its say."""
    values = {} if params is None else plain_params(params)
    documents = {**request.chat, "structured_outputs": values.pop("structured_outputs", None)}
    batch.add(request.prompt, json.dumps(documents, default=for_json, allow_nan=False), values)
