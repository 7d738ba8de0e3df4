"""Moebius serves mixture-of-experts models, switching live between tensor and expert parallelism."""

import os

from moebius._core import describe_build
from moebius._core import version as __version__
from moebius.llm import LLM
from moebius.outputs import CompletionOutput, Logprob, RequestOutput, SamplingMask, Status
from moebius.sampling import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingMask",
    "SamplingParams",
    "Status",
    "__version__",
    "describe_build",
]

# Ranks that share a card need a hardware queue each. CUDA reads this when it starts, which torch may do before we do.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
