"""One call of update_weights is one transaction, however its tensors come."""

import os
import random
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from checkpoints import make_model
from serving import wait_until
from test_training import PROMPT, scores

from moebius import SamplingParams, _tensors

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@pytest.fixture(scope="module")
def model():
    return make_model("qwen3_moe", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def expected(start, folder):
    with start(folder, layout="tp") as llm:
        return scores(llm)


@pytest.fixture
def llm(start, folder):
    """Its weights are not the model's yet."""
    with start(folder, layout="tp", load_format="dummy") as llm:
        yield llm


@pytest.fixture
def unstaged(monkeypatch):
    """Each tensor is written as it comes, as those of a large model are."""
    monkeypatch.setattr(_tensors, "STAGING_BYTES", 0)


def through_one_buffer(tensors):
    buffer = torch.empty(max(tensor.numel() for _, tensor in tensors))
    for name, tensor in tensors:
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)
        buffer.fill_(torch.nan)


def nudged(tensor, index):
    other = tensor.detach().clone()
    other.view(-1)[index] += 1
    return other


@pytest.mark.parametrize("seed", range(6))
def test_a_generator_may_reuse_one_buffer_in_any_order(llm, model, expected, monkeypatch, seed):
    monkeypatch.setattr(_tensors, "STAGING_BYTES", [0, 512, 70_000, 600_000, 2**21, 2**28][seed])
    tensors = list(model.state_dict().items())
    random.Random(seed).shuffle(tensors)
    llm.set_layout(["tp", "ep"][seed % 2])
    llm.update_weights(through_one_buffer(tensors))
    llm.set_layout("tp")
    assert (scores(llm), llm.status().weight_version) == (expected, "update-1")


@pytest.mark.parametrize("staging_bytes", [0, 2**28])
def test_a_tensor_is_let_go_before_the_next_is_asked_for(llm, model, expected, monkeypatch, staging_bytes):
    monkeypatch.setattr(_tensors, "STAGING_BYTES", staging_bytes)

    def gathered():
        for name, tensor in model.state_dict().items():
            array = tensor.float().numpy().copy()
            sent = weakref.ref(array)
            yield name, array
            del array
            assert sent() is None

    llm.update_weights(gathered())
    assert scores(llm) == expected


@pytest.mark.usefixtures("unstaged")
def test_nothing_is_generated_until_the_commit(llm, model, expected):
    calls = []

    def tensors(pool):
        first, *rest = model.state_dict().items()
        yield first
        calls.append(pool.submit(scores, llm))
        wait_until(lambda: llm.status().waiting == 1)
        llm.set_layout("ep")
        with pytest.raises(RuntimeError, match="update of the weights is under way"):
            llm.sleep()
        for call in [lambda: llm.generate(PROMPT), lambda: llm.update_weights([first])]:
            with pytest.raises(RuntimeError, match="would wait for ever"):
                call()
        yield from rest
        llm.set_layout("tp")
        assert (llm.status().steps, llm.status().weight_version) == (0, "default")

    with ThreadPoolExecutor(1) as pool:
        llm.update_weights(tensors(pool), version="new")
        assert calls[0].result() == expected
    assert llm.status().weight_version == "new"


def crash():
    raise OSError("the gather failed")


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    wait_until(lambda: False)


ENDINGS = {
    "raises": (crash, OSError, "the gather failed"),
    "interrupted": (interrupt, KeyboardInterrupt, None),
    "unknown": (lambda: ("lm_head.bias", torch.zeros(1000)), ValueError, "lm_head.bias"),
    "nan": (lambda: (NORM, torch.full([128], torch.nan)), ValueError, NORM),
    "twice": (lambda: (EMBEDDING, torch.zeros(1000, 128)), ValueError, "is also in"),
    "untied": (lambda: (HEAD, torch.zeros(1000, 128)), ValueError, HEAD),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_generator_that_fails_before_the_first_write_changes_nothing(llm, model, ending):
    end, error, words = ENDINGS[ending]
    before = scores(llm)

    def tensors():
        yield EMBEDDING, model.lm_head.weight
        yield end()

    with pytest.raises(error, match=words):
        llm.update_weights(tensors())
    assert (scores(llm), llm.status().weight_version) == (before, "default")


@pytest.mark.usefixtures("unstaged")
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_generator_that_fails_later_leaves_no_weights_and_nobody_waiting(llm, model, expected, ending):
    end, error, words = ENDINGS[ending]
    calls = []

    def tensors(pool):
        yield EMBEDDING, model.lm_head.weight
        calls.append(pool.submit(scores, llm))
        wait_until(lambda: llm.status().waiting == 1)
        yield end()

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(error, match=words):
            llm.update_weights(tensors(pool))
        assert "update the weights" in llm.status().hindrance
        for call in [calls[0].result, lambda: scores(llm)]:
            with pytest.raises(RuntimeError, match=r"cannot generate.*abandoned halfway"):
                call()
    assert (llm.status().weight_version, llm.status().steps) == ("default", 0)
    llm.update_weights(model.named_parameters())
    assert scores(llm) == expected


@pytest.mark.usefixtures("unstaged")
def test_a_modules_own_parameters_are_all_checked_first(llm):
    before = scores(llm)
    critic = make_model("qwen3_moe", tie_word_embeddings=True)
    critic.score = torch.nn.Linear(128, 1)
    with pytest.raises(ValueError, match="score"):
        llm.update_weights(critic.named_parameters())
    assert scores(llm) == before


def test_a_tied_model_may_come_in_one_call_for_each_tensor(llm, model, expected):
    for name, tensor in model.state_dict().items():
        llm.update_weights({name: tensor})
    assert name == HEAD and scores(llm) == expected


@pytest.mark.parametrize("index", [0, 77_777, -1])
def test_a_tied_head_that_differs_anywhere_is_refused(llm, model, expected, index):
    llm.update_weights(model.named_parameters())
    embedding = model.lm_head.weight
    head = nudged(embedding, index)
    zeros = torch.zeros(128)
    for bad in [{HEAD: head}, {NORM: zeros, HEAD: head}, {EMBEDDING: embedding, HEAD: head}]:
        with pytest.raises(ValueError, match=HEAD):
            llm.update_weights(bad)
    assert (scores(llm), llm.status().weight_version) == (expected, "update-1")


@pytest.mark.usefixtures("unstaged")
def test_a_tied_head_is_compared_with_an_embedding_that_follows_it(llm, model):
    before = scores(llm)
    with pytest.raises(ValueError, match=HEAD):
        llm.update_weights(
            through_one_buffer([(HEAD, nudged(model.lm_head.weight, 5)), (EMBEDDING, model.lm_head.weight)])
        )
    assert scores(llm) == before


def test_logits_that_overflow_raise_and_leave_the_llm_usable(llm, model, expected):
    llm.update_weights(model.named_parameters())
    llm.update_weights({NORM: np.full(128, 3e38, np.float32)})
    with pytest.raises(RuntimeError, match=r"logits.*not finite"):
        llm.generate(PROMPT, SamplingParams(max_tokens=2), use_tqdm=False)
    llm.update_weights({NORM: model.model.norm.weight})
    assert scores(llm) == expected
