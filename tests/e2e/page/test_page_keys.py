"""The page asks for a key when it needs one, and keeps only those that work."""

import pytest
from browser import ENTER, ESCAPE
from proxy import Proxy
from serving import Server, wait_until

SMALL = ["--max-model-len", 64, "--kv-cache-tokens", 1024]


@pytest.fixture(scope="module")
def with_api_key(dummy_model):
    with Server(*dummy_model, *SMALL, "--api-key", "only") as server:
        yield server


@pytest.fixture(scope="module")
def with_both_keys(dummy_model):
    with Server(*dummy_model, *SMALL, "--api-key", "user", "--admin-api-key", "admin") as server:
        yield server


def log_in(page, url, key):
    page.open(url, "locked")
    page.fill("#key", key + ENTER)
    page.wait_for("#state", "serving")


def test_a_wrong_key_is_an_alert_and_is_not_kept(page, with_api_key):
    page.open(with_api_key.url, "locked")
    assert (page.focused(), page.alerts()) == ("key", [])
    for wrong, words in [("wrong", "That key is wrong."), ("clé…", "ASCII")]:
        page.fill("#key", wrong + ENTER)
        page.wait_for("#login [role=alert]", words)
        assert (page["#key"].get_property("value"), page.focused(), page.stored()) == ("", "key", [])
        assert page.texts("#model, #board") == [""]

    page.fill("#key", " only " + ENTER)
    page.wait_for("#state", "serving")
    assert (page.stored(), page.alerts()) == (["only"], [])
    page.open(with_api_key.url)
    page.click("#forget")
    wait_until(lambda: page.texts("#login"))
    assert page.stored() == []


def test_says_how_to_open_a_closed_control(page, with_api_key):
    log_in(page, with_api_key.url, "only")
    page.click("#pins [value=ep]")
    page.wait_for("#pin-problem", "--admin-api-key")
    assert page.texts("#admin") == []


def test_asks_for_the_admin_key_and_sends_it_only_to_pin(page, with_both_keys):
    with Proxy(with_both_keys) as proxy:
        log_in(page, proxy.url, "user")
        page.click("#pins [value=ep]")
        page.wait_for("#admin")
        assert (page.focused(), page.alerts()) == ("admin-key", [])
        page.press(ESCAPE)
        assert page.texts("#admin, #layout") == ["TP"]

        page.click("#pins [value=ep]")
        for wrong in ["wrong", "user"]:
            page.fill("#admin-key", wrong + ENTER)
            page.wait_for("#admin [role=alert]", "not the server's admin key")
            assert (page["#admin-key"].get_property("value"), page.stored()) == ("", ["user"])
        page.fill("#admin-key", "admin" + ENTER)
        page.wait_for("#layout", "EP")
        wait_until(lambda: page.stored() == ["admin", "user"])

        page.open(proxy.url)
        page.click("#pins [value=tp]")
        page.wait_for("#layout", "TP")
        page.send("1", "tokens in")
        assert {visit.route for visit in proxy.visits if visit.headers["Authorization"] == "Bearer admin"} == {
            "/layout"
        }


def test_the_admin_key_alone_does_everything(page, with_both_keys):
    log_in(page, with_both_keys.url, "admin")
    for layout in ["ep", "tp"]:
        page.click(f"#pins [value={layout}]")
        page.wait_for("#layout", layout.upper())


def test_an_open_server_asks_only_for_the_admin_key(page, dummy_model):
    with Server(*dummy_model, *SMALL, "--admin-api-key", "admin") as server:
        page.open(server.url)
        page.click("#pins [value=ep]")
        page.fill("#admin-key", "admin" + ENTER)
        page.wait_for("#layout", "EP")


def test_a_key_belongs_to_one_server(page, with_api_key, with_both_keys):
    with Proxy(with_api_key, "/a") as proxy:
        proxy.mounts["/b"] = with_both_keys
        log_in(page, f"{proxy.url}/a", "only")
        page.open(f"{proxy.url}/b", "locked")
        assert {visit.headers["Authorization"] for visit in proxy.visits if visit.upstream is with_both_keys} == {None}

        page.open(f"{proxy.url}/a/")
        proxy.mounts["/a"] = with_both_keys
        page.wait_for("#login [role=alert]", "no longer accepts")
        assert (page.stored(), page.texts("#model, #board")) == ([], [""])
