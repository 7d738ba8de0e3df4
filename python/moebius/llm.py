"""The engine, in this process."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, cast

from moebius import _core, _options, _requests, _tensors
from moebius.outputs import RequestOutput, Status, _request_output
from moebius.sampling import SamplingParams

TICK_SECONDS = 0.05  # between looks for a signal


class TokenArray(Protocol):
    def tolist(self) -> Any: ...


Prompt = str | Sequence[int] | TokenArray | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Layout = Literal["auto", "tp", "ep"]


def _finish(pending: _core.Pending | _core.Update | _core.Batch) -> None:
    while not pending.wait(TICK_SECONDS):
        pass


class LLM:
    """A model on this machine's GPUs or cores. Any thread may call it, and calls that overlap share its steps.

    Bad input raises ValueError or TypeError. What the engine refuses or fails to do raises RuntimeError.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        ranks: int | None = None,
        device: Literal["auto", "cuda", "cpu"] | None = None,
        layout: Layout | None = None,
        switch_policy: Literal["interactive", "rollout", "adaptive"] | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        gpu_memory_utilization: float | None = None,
        enable_prefix_caching: bool = True,
        enable_return_routed_experts: bool = False,
        enable_deterministic_inference: bool = False,
        log_level: Literal["debug", "info", "warning", "error"] | None = None,
        **options: object,
    ) -> None:
        """Loads `model`, a Hugging Face id or a folder. Keywords are the flags of `moebius serve`, or vLLM's."""
        named = {
            "ranks": ranks,
            "device": device,
            "layout": layout,
            "switch_policy": switch_policy,
            "max_model_len": max_model_len,
            "max_num_seqs": max_num_seqs,
            "gpu_memory_utilization": gpu_memory_utilization,
            "enable_prefix_caching": enable_prefix_caching,
            "enable_return_routed_experts": enable_return_routed_experts,
            "enable_deterministic_inference": enable_deterministic_inference,
            "log_level": log_level,
        }
        self._thread = threading.local()
        self._session = _core.Session(os.fspath(model), _options.as_keywords(named | options))
        weakref.finalize(self, self._session.close)  # which also runs at exit
        try:
            _finish(self._session.loading())
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues each prompt, which is text or token ids. The results are in the prompts' order."""
        requests = [_requests.Request(prompt, {}) for prompt in _requests.list_prompts(prompts)]
        return self._run(requests, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several. A reply's text includes its reasoning and its calls, unparsed."""
        if isinstance(messages, str | Mapping):
            raise TypeError("messages must be a list, such as [{'role': 'user', 'content': 'Hello'}]")
        conversations = [messages] if messages and isinstance(messages[0], Mapping) else messages
        fields = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
        }
        requests = [_requests.Request(None, {"messages": each, **fields}) for each in conversations]
        return self._run(requests, sampling_params, use_tqdm)

    def _run(
        self,
        requests: Sequence[_requests.Request],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        show_progress: bool,
    ) -> list[RequestOutput]:
        self._require_ready()
        shape = self._session.routed_experts_shape()
        jobs = list(enumerate(zip(requests, _requests.params_for_each(sampling_params, len(requests)), strict=True)))
        batch = _core.Batch(self._session)
        for index, (request, params) in jobs:
            try:
                _requests.add_to_batch(batch, request, params)
            except ValueError as error:
                raise ValueError(f"prompt {index}: {error}" if len(jobs) > 1 else str(error)) from None
        try:
            batch.start(bool(show_progress))
            _finish(batch)
        except BaseException:
            batch.cancel()
            raise
        return [
            _request_output(batch.take(index), request.prompt, params or SamplingParams(), shape)
            for index, (request, params) in jobs
        ]

    def _require_ready(self) -> None:
        self._refuse_within_update()
        status = self.status()
        if status.sleeping:
            raise RuntimeError("the LLM is asleep: call wake() first")
        if status.hindrance:
            raise RuntimeError(f"the LLM cannot generate: {status.hindrance}")

    def update_weights(
        self,
        weights: Mapping[str, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str],
        *,
        version: str | None = None,
    ) -> None:
        """Writes over the weights, from a folder of safetensors or from any of the model's tensors by name.

        One call is one update: open requests finish on the old weights, and nothing is generated from its first write
        until it returns. Later results carry `version`, by default "update-N" for the N-th update.

        A generator is read one tensor at a time, and may free or reuse each once it is asked for the next. If it fails
        after some have been written, the LLM generates nothing until another update has brought those.
        """
        self._refuse_within_update()
        update = _core.Update(self._session, None if version is None else str(version), _tensors.STAGING_BYTES)
        try:
            if isinstance(weights, str | os.PathLike):
                update.open_folder(cast(str, weights))
            else:
                for _ in _tensors.gather(weights, update):
                    update.seal()
                    self._write(update, commit=False)
                update.seal()
            self._write(update, commit=True)
        finally:
            update.close()
            self._thread.is_updating = False

    def _write(self, update: _core.Update, *, commit: bool) -> None:
        if not update.has_begun():
            self._thread.is_updating = True
            update.begin()
            _finish(update)
        update.write(commit)
        _finish(update)

    def _refuse_within_update(self) -> None:
        if getattr(self._thread, "is_updating", False):
            raise RuntimeError("this call would wait for ever for the update whose generator makes it")

    def sleep(self, level: Literal[1, 2] = 1) -> None:
        """Frees the weights and the KV. Level 1 keeps the weights on the host; 2 leaves them to update_weights."""
        if level not in (1, 2):
            raise ValueError(f"level must be 1, to keep the weights on the host, or 2, to drop them; not {level!r}")
        _finish(self._session.sleep(level == 1))

    def wake(self, tags: Iterable[Literal["weights", "kv_cache"]] | None = None) -> None:
        """Takes the memory back, or only the parts in `tags`, at the same addresses."""
        parts = {"weights", "kv_cache"}
        asked = parts if tags is None else {tags} if isinstance(tags, str) else set(tags)
        if not asked <= parts:
            raise ValueError(f"tags must be among 'weights' and 'kv_cache', not {tags!r}")
        _finish(self._session.wake("weights" in asked, "kv_cache" in asked))

    wake_up = wake

    def set_layout(self, layout: Layout) -> None:
        """Switches and pins the layout, also while another thread generates. "auto" hands it back to the policy."""
        _finish(self._session.set_layout(layout))

    def reset_prefix_cache(self) -> None:
        """Forgets all cached prefixes, as update_weights does by itself."""
        _finish(self._session.flush_prefix_cache())

    def status(self) -> Status:
        return Status(**self._session.status())

    def close(self) -> None:
        """Ends open requests and frees everything. So do the end of a `with`, of the object and of the interpreter."""
        self._session.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
