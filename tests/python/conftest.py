"""These tests import the package that PYTHONPATH names, or the installed one. Models come from tests/support."""

import re
import signal

import pytest
from small_models import write_config, write_scripted_model

import moebius

SMALL = {"ranks": 2, "max_model_len": 256, "max_num_seqs": 32, "kv_cache_tokens": 4096, "switch_high": 256}


def pytest_configure(config):
    # A shell starts its background jobs with Ctrl-C ignored, and the tests of Ctrl-C would then never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "gpu: needs a GPU and a package built with CUDA; skipped elsewhere")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not re.search(r"[1-9]\d* GPUs? visible", moebius.describe_build()):
        pytest.skip("needs a GPU and a package built with CUDA")


@pytest.fixture(scope="session", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def start():
    """Makes a small LLM."""
    return lambda model, **options: moebius.LLM(model, **{"device": "cpu", **SMALL, **options})


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted(start, scripted_model):
    """Its greedy replies follow small_models.SCRIPTS."""
    with start(scripted_model) as llm:
        yield llm


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("tiny"))
