"""The page at /, in Firefox: what it says of the server is true, and goes when it no longer is."""

import contextlib
import http.server
import json
import signal
import threading

import pytest
from proxy import Proxy, Visit, answer
from serving import FAULTY, Server, wait_until
from small_models import write_config

ROOMY = ["--kv-cache-tokens", 2**17]
SMALL = ["--kv-cache-tokens", 1024]
CONTROLS = ["Auto", "TP", "EP", "Send"]


def endless(count, max_tokens=60_000):
    """Prompts that share no pages."""
    return {"prompt": [[token] * 200 for token in range(count)], "max_tokens": max_tokens, "ignore_eos": True}


def enabled_controls(page):
    return page.texts("#pins button:enabled, #send:enabled")


def is_dimmed(page):
    return float(page["#running"].value_of_css_property("opacity")) < 1


def test_shows_load_thresholds_switches_and_ranks(page, dummy_model):
    with Server(*dummy_model, *ROOMY, "--switch-high", 4, "--switch-low", 2, "--switch-cooldown", 0) as server:
        page.open(server.url)
        assert page.texts("#layout, #chooser") == ["TP", "chosen by the policy"]
        assert page.texts(".threshold text") == ["to EP above 4", "to TP below 2"]
        with server.send("POST", "/v1/completions", endless(6)):
            page.wait_for("#running", "6")
            page.wait_for("#load-chart .band.ep")
            page.wait_for("#load-chart .switch", "EP")
            page.wait_for("#switches strong", "TP → EP")
            wait_until(lambda: page.texts("#generated-rate") != ["0"])
            wait_until(lambda: [share != "0.0%" for share in page.texts(".share")] == [True, True])

            page.click("#pins [value=tp]")
            page.wait_for("#load-chart .caption", "pinned to TP")
            page.wait_for("#switches .reason", "requested")
            assert page.texts(".threshold") == []
            assert page.texts("#chooser, #pins [aria-pressed=true]") == ["pinned", "TP"]

            page.click("#pins [value=auto]")
            page.wait_for(".threshold", "to EP above 4")
            assert page.texts(".caption") == []


@pytest.mark.parametrize(
    ("flags", "chooser", "controls"),
    [
        (["--switch-policy", "adaptive"], "chosen by the policy", CONTROLS),
        (["--ranks", 1], "one rank, so no policy", CONTROLS),
        (["--layout", "ep", "--no-switching"], "fixed by --no-switching", ["Send"]),
    ],
)
def test_says_who_chooses_the_layout_when_no_threshold_does(page, dummy_model, flags, chooser, controls):
    with Server(*dummy_model, *SMALL, *flags, calibrated=True) as server:
        page.open(server.url)
        assert page.texts("#chooser, .threshold") == [chooser]
        assert enabled_controls(page) == controls


def test_follows_a_trainer_and_drops_errors_with_their_causes(page, dummy_model):
    with Server(*dummy_model, *SMALL) as server, Proxy(server) as proxy:
        page.open(proxy.url)
        server.post("/pause_generation", {})
        page.wait_for("#notice", "paused")
        page.send("1", "Waiting for the first token")
        page.wait_for("#waiting", "1")
        server.post("/continue_generation", {})
        page.wait_for(".note", "tokens in")
        page.wait_for_no_alert()

        server.post("/begin_weight_update", {})
        page.wait_for("#state", "updating")
        server.post("/end_weight_update", {})
        page.wait_for_no_alert()

        server.post("/release_memory_occupation", {"keep_weights": True})
        page.wait_for("#state", "asleep")
        assert page.driver.title.startswith("asleep")
        page.send("2", "released")
        page.click("#pins [value=ep]")
        page.wait_for("#pin-problem", "EP was refused: the engine's memory has been released")
        page.let_pass(60)
        proxy.wait_for_polls()
        assert len(page.alerts()) == 3
        server.post("/resume_memory_occupation", {})
        page.wait_for("#state", "serving")
        assert page.alerts() == []
        assert (page.texts(".asked"), page["#prompt"].get_property("value")) == (["1"], "2")

        server.post("/release_memory_occupation", {})
        server.post("/resume_memory_occupation", {})
        page.wait_for("#state", "needs weights")
        page.wait_for("#notice", "update the weights")


def test_a_pin_refused_for_lack_of_pages_goes_with_the_load(page, dummy_model):
    flags = ["--layout", "ep", "--kv-cache-tokens", 16384, "--no-enable-prefix-caching"]
    with Server(*dummy_model, *flags) as server, Proxy(server) as proxy:
        page.open(proxy.url)
        with server.send("POST", "/v1/completions", endless(48, max_tokens=7000)):
            wait_until(lambda: server.get("/layout")["kv_pages_used"] > 16384 / 16 / 2)
            server.post("/pause_generation", {"mode": "in_place"})
            page.click("#pins [value=tp]")
            page.wait_for("#pin-problem", "TP was refused: tp cannot hold")
            page.let_pass(60)
            proxy.wait_for_polls()
            assert "tp cannot hold" in page["#pin-problem"].text
            proxy.rules["/stats"] = answer(502)
            wait_until(lambda: page.alerts() == page.texts("#notice"))
            proxy.rules.clear()
            page.wait_for("#pin-problem", "tp cannot hold")
        server.post("/continue_generation", {})
        page.wait_for_no_alert()


def test_a_killed_servers_numbers_are_dimmed_and_dated(page, dummy_model):
    with Server(*dummy_model, *ROOMY) as server:
        page.open(server.url)
        page.fill("#max-tokens", "60000")
        page.send("1", "Generating")
        page.wait_for("#running", "1")
        assert not is_dimmed(page)
        server.stop(signal.SIGKILL)
    page.wait_for("#state", "unreachable")
    page.wait_for(".note.problem", "Cut short")
    assert page.texts(".answer") != [""]
    assert (is_dimmed(page), enabled_controls(page), page.texts("#uptime")) == (True, [], [""])
    assert "now" not in page.texts(".chart text")
    page.let_pass(7200)
    page.wait_for("#age", "These numbers are 2 h old.")


def test_a_restart_that_the_tab_slept_through_starts_a_fresh_history(page, dummy_model):
    # The one that comes second has the later clock and the lower counts.
    with Server(*dummy_model, *SMALL) as second, Server(*dummy_model, *SMALL) as first, Proxy(first) as proxy:
        assert first.get("/stats")["start_id"] == first.get("/stats")["start_id"] != second.get("/stats")["start_id"]
        first.post("/v1/completions", {"prompt": [1], "max_tokens": 200})
        first.post("/layout", {"layout": "ep"})
        page.open(proxy.url)
        page.wait_for("#load-chart .band.ep")
        proxy.mounts[""] = second
        page.wait_for("#layout", "TP")
        assert page.texts("#switches li, .switch, .band.ep:not(li)") == []
        assert page.texts("#generated-rate, #prompt-rate") == ["0", "0"]
        points = "[...document.querySelector('#generated-chart .line').points]"
        assert len(set(page.run(f"return {points}.map((point) => point.y)"))) == 1
        assert [visit.target for visit in proxy.visits if visit.upstream is second][1] == "/stats?since=0"


def test_the_cause_of_a_failure_outlasts_the_server(page, tmp_path):
    if not FAULTY.exists():
        pytest.skip("needs the build folder's tests/faulty_moebius")
    server = Server()
    server.command = [str(FAULTY), "serve", str(write_config(tmp_path, max_position_embeddings=4096)), "300"]
    with server, Proxy(server) as proxy:
        page.open(proxy.url)
        assert server.get("/stats")["failure"] is None
        server.process.send_signal(signal.SIGHUP)
        assert server.request("POST", "/v1/completions", {"prompt": [1]})[0] == 500
        # The server says so for only a second, which a busy browser could miss.
        failed = server.get("/stats") | {"samples": []}
        proxy.rules["/stats"] = answer(200, json.dumps(failed), "application/json")
        page.wait_for("#state", "failed")
        assert "fell off the bus" in page["#notice"].text
        assert enabled_controls(page) == []

        server.process.wait()
        proxy.rules["/stats"] = Visit.forward
        page.wait_for("#state", "unreachable")
        assert "fell off the bus" in page["#notice"].text


def test_follows_a_server_that_drains_goes_and_loads_again(page, dummy_model, dummy_server, tmp_path):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(*dummy_model, *SMALL, "--shutdown-timeout", 300))
        proxy = stack.enter_context(Proxy(server))
        page.open(proxy.url)
        server.post("/pause_generation", {})
        with server.send("POST", "/v1/completions", {"prompt": [1]}):
            server.wait_for_layout(waiting=1)
            server.process.terminate()
            page.wait_for("#state", "draining")
            assert (is_dimmed(page), enabled_controls(page)) == (False, [])
        page.wait_for("#notice", "it was shutting down")
        assert server.process.wait() == 0

        silent_hub = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler))
        endpoint = f"http://127.0.0.1:{silent_hub.server_port}"
        env = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        loading = Server("some/model", "--device", "cpu", env=env | {"HF_HUB_ETAG_TIMEOUT": "300"})
        loading.start()
        stack.callback(loading.stop)
        proxy.mounts[""] = loading
        page.wait_for("#state", "loading")
        assert (is_dimmed(page), enabled_controls(page)) == (True, [])

        proxy.mounts[""] = dummy_server
        page.wait_for("#state", "serving")
        assert (is_dimmed(page), enabled_controls(page), page.alerts()) == (False, CONTROLS, [])


def test_page_of_another_origin_cannot_drive_the_server(page, dummy_server):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.driver.get(f"http://127.0.0.1:{other.server_port}")
        other.shutdown()
    before = dummy_server.get("/layout")["switches"]
    script = "return fetch(arguments[0], {method: 'POST', mode: 'no-cors', body: arguments[1]}).then(() => 0, () => 0)"
    page.run(script, f"{dummy_server.url}/layout", '{"layout": "ep"}')
    dummy_server.wait_for_log('"POST /layout": 403')
    assert dummy_server.get("/layout")["switches"] == before
