"""Finite weights can overflow on some input. Its request gets a clear error, and all the others are served."""

import contextlib

import pytest
from safetensors.numpy import load_file, save_file
from serving import Server
from small_models import CD, write_scripted_model

COMPLETIONS = "/v1/completions"
GREEDY = {"temperature": 0}
# The script "1" goes on with "ab" and "cd", and the logits that follow "cd" overflow.
REQUESTS = {
    "in a decode": (COMPLETIONS, GREEDY | {"prompt": "1"}),
    "in a prefill": (COMPLETIONS, {"prompt": "cd", "top_p": 0.9, "logprobs": 2}),
    "in a prompt's scores": (COMPLETIONS, {"prompt": "cd!", "echo": True, "logprobs": 0, "max_tokens": 0}),
    "in one of a batch": (COMPLETIONS, GREEDY | {"prompt": ["2", "cd"]}),
    "under a grammar": (COMPLETIONS, {"prompt": "cd", "guided_regex": "[a-z]+"}),
    "in a chat": ("/v1/chat/completions", GREEDY | {"messages": [{"role": "user", "content": "1"}]}),
    "in /generate": ("/generate", {"text": "1", "sampling_params": GREEDY}),
}


@pytest.fixture(scope="module", params=["tp", "ep"])
def server(request, tmp_path_factory):
    folder = write_scripted_model(tmp_path_factory.mktemp("overflow"))
    tensors = {name: tensor.copy() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"][ord("z"), CD] = 3e38
    save_file(tensors, folder / "model.safetensors")
    flags = ["--ranks", 2, "--layout", request.param, "--max-model-len", 32768, "--kv-cache-tokens", 2**17]
    with Server(folder, "--device", "cpu", *flags) as server:
        yield server


@pytest.mark.parametrize("case", REQUESTS)
def test_request_whose_logits_overflow_fails_alone(server, case):
    path, body = REQUESTS[case]
    with contextlib.closing(server.stream(COMPLETIONS, GREEDY | {"prompt": "x", "max_tokens": 32000})) as bystander:
        next(bystander)
        status, whole = server.request("POST", path, body)
        *_, last = server.stream(path, body)
        assert status == 500
        assert "logits were not finite" in whole["error"]["message"]
        assert last == whole
        assert server.post(COMPLETIONS, GREEDY | {"prompt": "2"})["choices"][0]["text"] == "Hi!"
        assert server.request("GET", "/health")[0] == 200
        server.wait_for_layout(running=1)
    server.wait_until_idle()
