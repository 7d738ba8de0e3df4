"""Reads a server's counters of speculative decoding."""

import re

from serving import Server


def draft_counters(server: Server) -> dict[str, float]:
    text = server.exchange("GET", "/metrics")[1].decode()
    found = re.findall(r'^vllm:spec_decode_num_(\w+)_total{[^}]*?(?:position="(\d+)")?} (\S+)$', text, re.MULTILINE)
    return {name + position: float(value) for name, position, value in found}
