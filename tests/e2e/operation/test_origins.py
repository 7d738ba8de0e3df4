"""Pages of the allowed origins may use the API, and nothing else."""

import functools
import http.server
import threading

import pytest
from serving import Server

SHORT = {"prompt": [1, 2, 3], "max_tokens": 2}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
APP = "https://app.example"

# Gives the status and the text, or null if the browser hides the reply.
FETCH = """const [url, options] = arguments;
return fetch(url, options).then(async (reply) => [reply.status, await reply.text()], () => null);"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two origins: the allowed one, and the same empty site by another name."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as pages:
        threading.Thread(target=pages.serve_forever).start()
        yield f"http://127.0.0.1:{pages.server_port}", f"http://localhost:{pages.server_port}"
        pages.shutdown()


@pytest.fixture(scope="module")
def server(dummy_model, site):
    with Server(*dummy_model, "--kv-cache-tokens", 1024, "--allowed-origins", f'["{APP}", "{site[0]}"]') as started:
        yield started


def ask(server, origin, method, path, body=None):
    """The status, and which origin may read the reply."""
    response, _ = server.exchange(method, path, body, {"Origin": origin} | (PREFLIGHT if method == "OPTIONS" else {}))
    return response.status, response.headers["Access-Control-Allow-Origin"]


def test_replies_streams_and_errors_are_shared_with_the_allowed_origin_alone(server, dummy_server):
    assert ask(server, APP, "OPTIONS", "/v1/completions") == (200, APP)
    for body, status in [(SHORT, 200), (SHORT | {"stream": True}, 200), ({}, 400)]:
        assert ask(server, APP, "POST", "/v1/completions", body) == (status, APP)
    for method in ["OPTIONS", "POST"]:
        assert ask(server, APP + ".org", method, "/v1/completions", SHORT) == (403, None)
        assert ask(dummy_server, APP, method, "/v1/completions", SHORT) == (403, None)


@pytest.mark.parametrize("path", ["/layout", "/pause_generation", "/flush_cache", "/abort_request"])
def test_control_stays_closed_although_programs_need_no_key(server, path):
    for method in ["OPTIONS", "POST"]:
        status, reader = ask(server, APP, method, path, {"layout": "ep", "abort_all": True})
        assert status in (403, 405) and reader is None


def test_a_star_without_a_key_is_warned_of(dummy_model):
    with Server(*dummy_model, "--kv-cache-tokens", 1024, "--allowed-origins", "*") as server:
        assert ask(server, APP, "POST", "/v1/completions", SHORT) == (200, "*")
        assert ask(server, APP, "POST", "/pause_generation", {}) == (403, None)
        assert "any web page can use the model" in server.log


def test_in_a_browser(dummy_model, server, site, page):
    def post(target, path, body, key=None):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json", "X-Own": "1"} if key else {}
        return page.run(FETCH, target.url + path, {"method": "POST", "body": body, "headers": headers})

    stream, pin = '{"prompt": [1], "stream": true}', '{"layout": "ep"}'
    flags = ["--kv-cache-tokens", 1024, "--allowed-origins", site[0], "--api-key", "user", "--admin-api-key", "admin"]
    with Server(*dummy_model, *flags) as keyed:
        page.driver.get(site[0])
        status, text = post(keyed, "/v1/completions", stream, "user")
        assert status == 200 and text.strip().endswith("[DONE]")
        assert post(keyed, "/v1/completions", stream, "wrong")[0] == 401
        assert post(keyed, "/layout", pin, "admin") is None
        assert post(server, "/layout", pin) is None
        page.driver.get(site[1])
        assert post(keyed, "/v1/completions", stream, "user") is None
        assert post(server, "/v1/completions", stream) is None
        assert b'"pinned":false' in keyed.exchange("GET", "/layout", None, {"x-api-key": "user"})[1]
    assert not server.get("/layout")["pinned"]
