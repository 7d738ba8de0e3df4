"""End-to-end tests drive the binary that MOEBIUS_BINARY names, or build/moebius."""

import functools
import re

import pytest
from agent_model import serving_agent
from browser import Page, firefox
from serving import Server, run
from small_models import write_config, write_scripted_model


@functools.cache
def gpu_count():
    """How many GPUs the binary can use: none if it was built without CUDA."""
    found = re.search(r"(\d+) GPUs? visible", run("--version").stdout)
    return int(found[1]) if found else 0


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU and a binary built with CUDA; skipped elsewhere")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_count() == 0:
        pytest.skip("needs a GPU and a binary built with CUDA")


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted(scripted_model):
    """A server that many tests share, whose greedy replies follow small_models.SCRIPTS."""
    flags = ["--served-model-name", "scripted", "--max-model-len", 8192, "--kv-cache-tokens", 16384]
    with Server(scripted_model, "--device", "cpu", *flags) as server:
        yield server


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A server that many tests share, whose replies follow agent_model.SCRIPTS."""
    with serving_agent(tmp_path_factory.mktemp("agent"), "--ranks", 1) as server:
        yield server


@pytest.fixture(scope="session")
def dummy_model(tmp_path_factory):
    """Arguments for a tiny model with dummy weights and no tokenizer."""
    return [write_config(tmp_path_factory.mktemp("seeded")), "--load-format", "dummy", "--device", "cpu"]


@pytest.fixture(scope="session")
def dummy_server(dummy_model):
    with Server(*dummy_model, "--max-model-len", 256, "--kv-cache-tokens", 16384) as server:
        yield server


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with firefox(tmp_path_factory.mktemp("browser")) as started:
        yield started


@pytest.fixture
def page(driver, request):
    """A fresh tab, with nothing stored."""
    with Page(driver, request.node.name) as tab:
        yield tab
