"""Real weights on real text agree with transformers.

This downloads 3 GB and takes minutes and 12 GB of memory, so it runs only with MOEBIUS_REAL_WEIGHTS=1.
"""

import os
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download
from parity import Judge

pytestmark = pytest.mark.skipif(os.environ.get("MOEBIUS_REAL_WEIGHTS") != "1", reason="set MOEBIUS_REAL_WEIGHTS=1")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a Llama, whose 9 heads divide unevenly
TEXTS = [
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a "
    "wife. However little known the feelings or views of such a man may be on his first entering a neighbourhood,",
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in",
    'def merge(left, right):\n    """Merges two sorted lists."""\n    merged = []\n    while left and right:\n'
    "        smaller = left if left[0] <= right[0] else right\n",
    "Als Gregor Samsa eines Morgens aus unruhigen Träumen erwachte, fand er sich in seinem Bett zu einem ungeheueren "
    "Ungeziefer verwandelt.",
    "Question: A train covers 180 km in two and a half hours. What is its average speed, and how far would it go in "
    "four hours?\nAnswer:",
    "The tides are caused by",
]
REPLY_TOKENS = 32


@pytest.fixture(scope="module")
def judge(request):
    return Judge(Path(snapshot_download(request.param, allow_patterns=["*.json", "*.safetensors"])))


def prompts_of(judge):
    return transformers.AutoTokenizer.from_pretrained(judge.model)(TEXTS)["input_ids"]


@pytest.mark.parametrize(
    ("judge", "ranks"),
    [(GRANITE, 1), (GRANITE, 2), (GRANITE, 4), (SMOLLM, 1), (SMOLLM, 2), (SMOLLM, 4)],
    indirect=["judge"],
    scope="module",
)
def test_real_weights_agree_with_transformers(judge, ranks):
    judge.check_server("cpu", ranks, prompts_of(judge), REPLY_TOKENS)
