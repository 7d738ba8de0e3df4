"""Requests as trainers word them, and the parts of the replies that they read."""

import base64
import struct
from typing import Any

from serving import Server


def request(prompt: list[int], tokens: int, **sampling: object) -> dict[str, Any]:
    params = {"max_new_tokens": tokens, "ignore_eos": True, "top_k": -1, "stop": None}
    return {"input_ids": prompt, "return_logprob": True, "sampling_params": params | sampling}


def generate(server: Server, prompt: list[int], tokens: int, **sampling: object) -> Any:
    return server.post("/generate", request(prompt, tokens, **sampling))


def logprobs_of(reply: Any) -> list[float]:
    return [logprob for logprob, _, _ in reply["meta_info"]["output_token_logprobs"]]


def routes_of(reply: Any, layers: int, chosen: int) -> list[list[set[int]]]:
    """[row][layer]"""
    rows = struct.iter_unpack(f"<{layers * chosen}i", base64.b64decode(reply["meta_info"]["routed_experts"]))
    return [[set(row[first : first + chosen]) for first in range(0, len(row), chosen)] for row in rows]
