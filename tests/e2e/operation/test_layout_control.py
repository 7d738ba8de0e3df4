"""Switching as a client sees it: /layout, the policy's flags, and refusals."""

import contextlib
import re

import pytest
from serving import Server, wait_until

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": [1], "max_tokens": 8000, "ignore_eos": True}
SMALL = ["--kv-cache-tokens", 16384]


@contextlib.contextmanager
def holding(server, count, request=ENDLESS):
    """Keeps `count` more requests alive."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(server.send("POST", COMPLETIONS, request))
        yield


def test_pinning_switches_a_live_reply(dummy_model):
    with Server(*dummy_model, *SMALL) as server:
        fresh = {"layout": "tp", "pinned": False, "switches": 0, "last_switch": None, "running": 0, "waiting": 0}
        assert fresh.items() <= server.get("/layout").items()
        with contextlib.closing(server.stream(COMPLETIONS, ENDLESS | {"return_layout": True})) as stream:
            layouts = (chunk["choices"][0]["layouts"] for chunk in stream)
            assert next(layouts) == ["tp"]
            status = server.post("/layout", {"layout": "ep"})
            assert ["switching"] in layouts
            assert ["ep"] in layouts
        assert {"layout": "ep", "pinned": True, "switches": 1, "running": 1}.items() <= status.items()
        assert 0 < status["kv_pages_used"] < status["kv_pages_total"]
        report = status["last_switch"]
        assert (report["from"], report["to"], report["requests"], report["moves"]) == ("tp", "ep", 1, 2)
        assert min(report["weight_bytes"], report["kv_bytes"], report["total_seconds"]) > 0
        assert server.post("/layout", {"layout": "ep"})["switches"] == 1
        assert server.post("/layout", {"layout": "auto"})["pinned"] is False
        assert server.log.count("switched to ep") == 1


@pytest.mark.parametrize("prompt_tokens", [200, 300])
def test_a_request_too_long_for_a_rank_leaves_a_pinned_ep_and_returns(dummy_model, prompt_tokens):
    request = {"prompt": [1] * prompt_tokens, "max_tokens": 500 - prompt_tokens, "ignore_eos": True}
    flags = ["--layout", "ep", "--kv-cache-tokens", 512, "--hf-overrides", '{"num_key_value_heads": 2}']
    with Server(*dummy_model, *flags) as server:
        reply = server.post(COMPLETIONS, request | {"return_layout": True})
        layouts = reply["choices"][0]["layouts"]
        assert reply["usage"]["total_tokens"] == 500
        assert (layouts[0], layouts[-1]) == ("ep" if prompt_tokens < 256 else "tp", "tp")
        server.wait_for_layout(layout="ep", pinned=True, switches=2, preemptions=0)
        assert "(a request is too long for ep)" in server.log


def test_a_shortage_in_an_ep_that_gathers_weights_leads_to_tp(dummy_model):
    flags = ["--kv-cache-tokens", 512, "--max-model-len", 528, "--hf-overrides", '{"num_key_value_heads": 2}']
    with Server(*dummy_model, *flags, "--switch-high", 2, "--switch-cooldown", 0) as server:
        server.post(COMPLETIONS, {"prompt": [[1], [2], [3], [4]], "max_tokens": 160, "ignore_eos": True})
        assert "switched to tp (ep is short of pages)" in server.log
        assert server.get("/layout")["preemptions"] == 0


def test_calibration_fits_an_ep_with_fewer_pages_than_there_are_slots(dummy_model):
    flags = ["--kv-cache-tokens", 128, "--gather-weights", "on", "--hf-overrides", '{"num_key_value_heads": 2}']
    with Server(*dummy_model, *flags, calibrated=True) as server:
        reply = server.post(COMPLETIONS, {"prompt": [[1]] * 16, "max_tokens": 20, "ignore_eos": True})
        assert reply["usage"]["completion_tokens"] == 16 * 20


def test_policy_follows_the_load_with_the_low_threshold_derived(dummy_model):
    flags = ["--switch-high", 5, "--switch-window", 2, "--switch-cooldown", 0, "--kv-cache-tokens", 2**17]
    with Server(*dummy_model, *flags) as server, holding(server, 3):

        def layout_after_some_steps(load):
            steps = server.wait_for_layout(running=load, waiting=0)["steps"]
            wait_until(lambda: server.get("/layout")["steps"] > steps + 5)
            return server.get("/layout")["layout"]

        with holding(server, 1):
            with holding(server, 1):
                assert layout_after_some_steps(5) == "tp"
                with holding(server, 1):
                    assert layout_after_some_steps(6) == "ep"
            assert layout_after_some_steps(4) == "ep"
        assert layout_after_some_steps(3) == "tp"
        assert re.findall(r"switched to (\w+)", server.log) == ["ep", "tp"]


@pytest.mark.parametrize("policy", ["interactive", "rollout", "adaptive"])
def test_a_policy_without_thresholds_calibrates_and_says_what_it_found(dummy_model, policy):
    with Server(*dummy_model, *SMALL, "--switch-policy", policy, calibrated=True) as server:
        assert re.search(r"Calibrated in .* batch 1: [\d.]+/[\d.]+, 4: ", server.log)
        said = "by predicted step times" if policy == "adaptive" else r"ep above \d+ requests|.* stays in [te]p"
        assert re.search(f"Switch policy: ({said})", server.log)
        assert server.post(COMPLETIONS, ENDLESS | {"max_tokens": 50})["usage"]["completion_tokens"] == 50


def test_layout_flag_pins_until_control_is_handed_back(dummy_model):
    flags = ["--layout", "tp", "--switch-high", 1, "--switch-cooldown", 0]
    with Server(*dummy_model, *SMALL, *flags) as server, holding(server, 2):
        assert server.wait_for_layout(running=2)["switches"] == 0
        server.post("/layout", {"layout": "auto"})
        server.wait_for_layout(layout="ep")


@pytest.mark.parametrize(("layout", "other"), [("tp", "ep"), ("ep", "tp")])
def test_no_switching_refuses(dummy_model, layout, other):
    with Server(*dummy_model, *SMALL, "--layout", layout, "--no-switching", "--switch-high", 4) as server:
        assert "the switch policy has no effect with --no-switching" in server.log
        status, reply = server.request("POST", "/layout", {"layout": other})
        assert status == 409
        assert "--no-switching" in reply["error"]["message"]
        assert server.post("/layout", {"layout": layout})["layout"] == layout


def test_switch_is_refused_while_the_kv_would_not_fit(dummy_model):
    # The one KV head is on both ranks under TP, which so holds half of what EP does.
    with Server(*dummy_model, *SMALL, "--layout", "ep", "--no-enable-prefix-caching") as server:
        with holding(server, 48, ENDLESS | {"prompt": [1] * 190}):
            wait_until(lambda: server.get("/layout")["kv_pages_used"] > 16384 / 16 / 2)
            status, reply = server.request("POST", "/layout", {"layout": "tp"})
            assert (status, reply["error"]["code"]) == (409, "switch_refused")
            refused = server.get("/layout")
            assert (refused["layout"], refused["running"] + refused["waiting"]) == ("ep", 48)
            wait_until(lambda: server.get("/layout")["generated_tokens"] > refused["generated_tokens"])
        server.wait_until_idle()
        assert server.post("/layout", {"layout": "tp"})["layout"] == "tp"
