"""The real NCCL with several ranks in a process."""

import contextlib
import ctypes
import os
import statistics

import pytest
from launching import ONE_CARD
from nodes import Nodes
from serving import Server, run
from sglang_client import logprobs_of, request
from small_models import write_config


def nccl_version():
    """NCCL's code for it, or 0 without the library."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL(os.environ.get("MOEBIUS_NCCL_LIBRARY", "libnccl.so.2")).ncclGetVersion(ctypes.byref(version))
    return version.value


@pytest.mark.gpu
@pytest.mark.parametrize("through_host", ["0", "1"])
def test_nccl_exchanges_between_the_threads_of_one_process(through_host):
    """On one GPU this needs NCCL 2.30, which can put two ranks on a card."""
    if nccl_version() < (1 if "GPUs visible" in run("--version").stdout else 23000):
        pytest.skip("needs NCCL, and on one GPU its version 2.30")
    env = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_P2P_DISABLE": through_host}
    result = run("check", "--device", "cuda", "--ranks", 2, "--transport", "collective", "--seconds", 0, env=env)
    assert (result.returncode, "exchanging through NCCL" in result.stdout) == (0, True), result.stdout


@pytest.mark.gpu
def test_two_nodes_of_two_ranks_agree_with_one_rank(tmp_path):
    """With four GPUs, a node's ranks read each other's memory. On fewer they go through NCCL, as on PCIe."""
    if nccl_version() < 23000:
        pytest.skip("needs NCCL 2.30, which can put two ranks on a card")
    flags = [write_config(tmp_path, num_attention_heads=4), "--load-format", "dummy", "--device", "cuda"]
    flags += ["--max-model-len", 64, "--max-num-seqs", 8, "--kv-cache-tokens", 4096, "--layout", "tp"]
    prompt = list(range(5, 25))
    replies = {}
    with Nodes(2, *flags, "--ranks", 4, env=ONE_CARD | {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}) as server:
        assert "4 ranks in 2 processes on 2 nodes" in server.log
        for turn, layout in enumerate(["tp", "ep", "tp"]):  # later turns find the prompt's KV, which has moved
            server.post("/layout", {"layout": layout})
            replies[turn, layout] = server.post("/generate", request(prompt, 6, n=5, sampling_seed=turn))
    with Server(*flags, "--ranks", 1, "--enforce-eager") as server:
        for turn, samples in replies.items():
            gaps = []
            for sample in samples:
                scored = server.post("/generate", request(prompt + sample["output_ids"], 1) | {"logprob_start_len": 0})
                truths = scored["meta_info"]["input_token_logprobs"][len(prompt) :]
                gaps += [abs(ours - truth[0]) for ours, truth in zip(logprobs_of(sample), truths, strict=True)]
            assert statistics.mean(gaps) < 0.03, turn
