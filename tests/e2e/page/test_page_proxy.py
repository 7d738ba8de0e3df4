"""The page behind a reverse proxy, sound or not."""

import pytest
from proxy import Proxy, Visit, answer
from serving import Server, wait_until


@pytest.fixture(scope="module")
def shared(dummy_model):
    with Server(*dummy_model, "--max-model-len", 64, "--kv-cache-tokens", 1024) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.post("/layout", {"layout": "tp"})
    return shared


@pytest.mark.parametrize("path", ["/team/llm", "/team/llm/", "/team/llm?from=wiki#top"])
def test_works_under_a_prefix_with_host_rewritten(page, server, path):
    with Proxy(server, "/team/llm", dropped_headers=("Host",)) as proxy:
        page.open(proxy.url + path)
        page.click("#pins [value=ep]")
        page.wait_for("#layout", "EP")
        page.send("1 2", "in EP")
        assert page.alerts() == []


def test_names_the_flag_that_a_proxy_without_tls_needs(page, server, dummy_model):
    # Over plain HTTP, a browser sends Sec-Fetch-Site only to localhost.
    with Proxy(server, dropped_headers=("Host", "Sec-Fetch-Site")) as proxy:
        page.open(proxy.url)
        page.send("1", "--allowed-hosts 127.0.0.1")
        page.click("#pins [value=ep]")
        page.wait_for("#pin-problem", "--allowed-hosts 127.0.0.1")

        with Server(*dummy_model, "--kv-cache-tokens", 1024, "--allowed-hosts", "127.0.0.1") as advised:
            proxy.mounts[""] = advised
            page.wait_for_no_alert()
            page.click("#pins [value=ep]")
            advised.wait_for_layout(layout="ep")


def test_tells_a_proxys_answers_from_the_servers(page, server):
    faults = [
        (answer(502), "with HTTP 502"),
        (answer(503), "with HTTP 503"),  # not "loading"
        (answer(401), "with HTTP 401; if it wants you to sign in"),  # not the server's key
        (answer(200), "with HTTP 200; if it wants you to sign in"),
        (answer(302, Location="/sign-in"), "with a redirect"),
        (answer(200, '{"model": "cut sh', "application/json"), "garbled"),
        (answer(200, "null", "application/json"), "something other than the server"),
        (lambda visit: None, "the connection failed"),
    ]
    with Proxy(server) as proxy:
        page.open(proxy.url)
        for rule, words in faults:
            proxy.rules["/stats"] = rule
            page.wait_for("#notice", words)
            assert page.texts("#state, #login, #pins :enabled") == ["unreachable"]
            assert "Sorry" not in page["body"].text
        proxy.rules.clear()
        page.wait_for("#state", "serving")
        assert (page.alerts(), page.texts("#age")) == ([], [""])


def test_a_hung_proxy_is_noticed_and_outlasted(page, server):
    with Proxy(server) as proxy:
        page.open(proxy.url)
        proxy.rules["/layout"] = Visit.hang
        page.click("#pins [value=ep]")
        page.wait_for("#chooser", "asking for EP")
        assert page.texts("#pins [aria-pressed=true]") == ["TP"]

        proxy.rules["/stats"] = Visit.hang
        page.wait_for("#state", "not answering")
        page.wait_for("#age", "These numbers are")
        assert page.texts("#pins :enabled, #send:enabled") == []
        proxy.rules.clear()
        page.wait_for("#state", "serving")
        assert (page.alerts(), page.texts("#chooser")) == ([], ["pinned"])


def test_a_pin_without_an_answer_leaves_no_lasting_error(page, server):
    with Proxy(server) as proxy:
        page.open(proxy.url)
        proxy.rules["/layout"] = Visit.lose_answer
        page.click("#pins [value=ep]")
        page.wait_for("#layout", "EP")
        proxy.wait_for_polls()
        assert page.alerts() == []

        proxy.rules["/layout"] = answer(502)
        page.click("#pins [value=tp]")
        page.wait_for("#pin-problem", "TP was not confirmed")
        page.let_pass(10)
        page.wait_for_no_alert()

        page.click("#pins [value=tp]")
        page.wait_for("#pin-problem", "TP was not confirmed")
        proxy.rules["/stats"] = answer(502)
        wait_until(lambda: page.alerts() == page.texts("#notice"))
