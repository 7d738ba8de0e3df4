"""The page's box for prompts: conversations, streams that go wrong, and use by keyboard and by touch."""

import json

import pytest
import small_models
from browser import CONTROL, ENTER, TAB
from proxy import Proxy, Visit, answer
from serving import Server

CHAT = "/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)></script><b>&amp;"


@pytest.fixture(scope="module")
def assistant(tmp_path_factory):
    model = small_models.write_assistant(tmp_path_factory.mktemp("assistant"))
    with Server(model, "--device", "cpu", "--max-model-len", 128, "--kv-cache-tokens", 1024) as server:
        yield server


@pytest.fixture
def proxy(page, assistant):
    """The page is open through it, and asks for greedy replies."""
    with Proxy(assistant) as opened:
        page.open(opened.url)
        page.fill("#temperature", "0")
        yield opened


def test_holds_a_conversation_with_reasoning_set_apart(page, proxy):
    page.send("Rain?", "in TP")
    page.send("Sure?", "in TP")
    assert page.texts(".asked, .reasoning .thought, .answer") == [
        *["Rain?", "Let me see.", "Sunny"],
        *["Sure?", "Let me see.", "Sunny"],
    ]
    assert proxy.posted(CHAT)[-1]["messages"] == [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "Sunny", "reasoning_content": "Let me see."},
        {"role": "user", "content": "Sure?"},
    ]

    long = "And tomorrow" * 3 + "?"
    page.send(long, "Clear starts a new chat")
    assert page["#prompt"].get_property("value") == long
    page.click("#clear")
    page.click("#send")
    page.wait_for(".note", "in TP")
    assert proxy.posted(CHAT)[-1]["messages"] == [{"role": "user", "content": long}]


def test_says_how_a_stream_ended_and_keeps_what_came(page, proxy):
    def event(**members):
        return f"data: {json.dumps(members)}\r\n\r\n"

    def word(text, layout="tp", finish=None):
        return event(choices=[{"delta": {"content": text}, "layouts": [layout], "finish_reason": finish}])

    start = ": keep-alive\r\n\r\n" + word("Half")
    end = event(choices=[], usage={"completion_tokens": 2}) + "data: [DONE]\r\n\r\n"
    for stream, words in [
        (start + event(error={"message": "a rank fell over"}) + end, "a rank fell over"),
        (start, "the connection closed before the reply ended"),
        (start + "data: <html>\n\n", "garbled"),
        (start + word("", finish="abort") + end, "The server aborted it"),
        (start + word("", "ep", "length") + end, "in TP then EP. It reached the limit"),
    ]:
        proxy.rules[CHAT] = answer(200, stream, "text/event-stream")
        page.send("Go", words)
        assert page.texts(".answer")[-1] == "Half"

    for rule, words in [(answer(502), "with HTTP 502"), (answer(200), "with HTTP 200")]:
        proxy.rules[CHAT] = rule
        page.send("Again", words)
        assert (page.texts(".asked"), page["#prompt"].get_property("value")) == (["Go"] * 5 + ["Again"], "Again")


@pytest.mark.parametrize(
    ("field", "keys"),
    [("#prompt", CONTROL + ENTER), ("#send", ENTER), ("#send", " "), ("#temperature", ENTER)],
    ids=["ctrl-enter", "enter", "space", "enter-in-a-setting"],
)
def test_after_sending_by_keyboard_tab_reaches_stop(page, proxy, field, keys):
    proxy.rules[CHAT] = Visit.hang
    page.fill("#prompt", "Rain?")
    page[field].send_keys(keys)
    page.wait_for(".note", "Waiting")
    page.press(TAB)
    assert page.focused() == "stop"
    page.press(ENTER)
    page.wait_for(".note", "Stopped.")
    assert (page.focused(), page.alerts()) == ("send", [])


@pytest.mark.parametrize("gap_ms", [30, 400])
def test_a_double_tap_gives_one_whole_reply(page, proxy, assistant, gap_ms):
    page.resize(375, 667)
    page.fill("#prompt", "Rain?")
    page.run("document.querySelector('#send').scrollIntoView({block: 'center'}); scrollTo(0, Math.round(scrollY))")
    box = page.run("return document.querySelector('#send').getBoundingClientRect().toJSON()")
    move = {"type": "pointerMove", "x": int(box["x"] + box["width"] / 2), "y": int(box["y"] + box["height"] / 2)}
    tap = [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
    taps = [*tap, {"type": "pause", "duration": gap_ms}, *tap]
    finger = {"type": "pointer", "id": "finger", "parameters": {"pointerType": "touch"}, "actions": taps}
    if gap_ms < 100:  # the second tap finds the reply under way, rather than ended
        assistant.post("/pause_generation", {})
    page.driver.execute("actions", {"actions": [finger]})
    assistant.post("/continue_generation", {})
    page.wait_for(".note", "tokens in")
    assert (page.texts(".answer"), len(proxy.posted(CHAT))) == (["Sunny"], 1)
    assert page.run("return document.querySelector('#send').getBoundingClientRect().toJSON()") == box


def test_takes_token_ids_and_stop_frees_the_request(page, dummy_model):
    with Server(*dummy_model, "--layout", "ep", "--kv-cache-tokens", 2**17) as server:
        page.open(server.url)
        page.send("1 two", "“two” is not a token id")
        page.fill("#max-tokens", "5")
        page.send("[1 2, 3]", "5 tokens in")
        assert [token.isdigit() for token in page["#turns .ep"].text.split()] == [True] * 5

        page.fill("#max-tokens", "60000")
        page.send("1", "Generating")
        page.click("#stop")
        page.wait_for(".note", "Stopped.")
        assert server.wait_until_idle()["generated_tokens"] < 60000


def test_keeps_text_as_text(page, tmp_path, monkeypatch):
    monkeypatch.setattr(small_models, "SCRIPTS", [[*b"7<u>&", small_models.END]])
    model = small_models.write_scripted_model(tmp_path)
    # The template quotes a long message in an error, which is how a user's words come back.
    template = "{% set said = messages[0].content %}{% if said[1:] %}{{ raise_exception(said) }}{% endif %}{{ said }}"
    flags = ["--served-model-name", MARKUP, "--chat-template", template]
    with Server(model, "--device", "cpu", "--kv-cache-tokens", 1024, *flags) as server:
        page.open(server.url)
        page.fill("#temperature", "0")
        page.send(MARKUP, MARKUP)
        assert page.texts("#model, .asked") == [MARKUP, MARKUP]
        assert page.texts("img, b, u") == []
        page.send("7", "tokens in")
        assert page.texts(".answer") == ["<u>&"]
        assert page.texts("img, b, u") == []
