"""HTTP itself: keep-alive, odd and slow clients, and disconnects."""

import contextlib
import json
import re
import socket

import pytest
from serving import DEADLINE_SECONDS, Server, events, wait_until

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": [1], "max_tokens": 60_000, "ignore_eos": True}


def raw_socket(server):
    return socket.create_connection(("127.0.0.1", server.port), DEADLINE_SECONDS)


def read_to_end(connection):
    with connection.makefile("rb") as reader:
        return reader.read()


def raw_post(body, version="1.1", headers=""):
    data = json.dumps(body)
    return f"POST {COMPLETIONS} HTTP/{version}\r\nContent-Length: {len(data)}\r\n{headers}\r\n".encode(), data.encode()


def test_one_connection_carries_every_kind_of_reply(scripted):
    with contextlib.closing(scripted.connect()) as connection:
        connection.connect()
        first_socket = connection.sock
        for method, path, body, status in [
            ("POST", COMPLETIONS, b'{"prompt": "1", "stream": true}', 200),
            ("POST", COMPLETIONS, b"{", 400),
            ("HEAD", "/health", None, 200),
            ("POST", COMPLETIONS, iter([b'{"prompt"', b': "1"}']), 200),  # a chunked body
        ]:
            connection.request(method, path, body)
            response = connection.getresponse()
            response.read()
            assert (response.status, connection.sock) == (status, first_socket)


def test_line_break_before_a_request_is_ignored(scripted):
    with raw_socket(scripted) as connection:
        connection.sendall(b"GET /ping HTTP/1.1\r\n\r\n\r\nGET /version HTTP/1.1\r\nConnection: close\r\n\r\n")
        replies = read_to_end(connection)
    assert replies.count(b"HTTP/1.1 200") == 2
    assert re.search(rb'{"version":"\d+\.\d+\.\d+"}$', replies)


def test_refused_head_has_its_id_and_is_counted(scripted):
    with raw_socket(scripted) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nX-Request-Id: mine\r\nContent-Length: 999999999\r\n\r\n")
        reply = read_to_end(connection)
    assert reply.startswith(b"HTTP/1.1 413")
    assert b"X-Request-Id: mine\r\n" in reply
    assert b'route="other",status="413"' in scripted.exchange("GET", "/metrics")[1]


def test_pipelined_requests_are_answered_in_order(scripted):
    slow = raw_post({"prompt": "x", "temperature": 0, "max_tokens": 50})
    quick = raw_post({"prompt": "1", "temperature": 0}, headers="Connection: close\r\n")
    with raw_socket(scripted) as connection:
        connection.sendall(b"".join(slow + quick))
        assert re.findall(rb'"text":"(\w+)"', read_to_end(connection)) == [b"x" * 50, b"abcd"]


def test_hanging_up_behind_a_pipelined_request_cancels_the_first(scripted):
    scripted.post("/pause_generation", {"mode": "in_place"})  # so that only the hang-up can end it
    try:
        with raw_socket(scripted) as connection:
            connection.sendall(b"".join(raw_post({"prompt": "x"}) * 2))
            scripted.wait_for_layout(waiting=1)
        scripted.wait_until_idle()
    finally:
        scripted.post("/continue_generation", {})


def test_old_client_gets_a_stream_without_chunking(scripted):
    with raw_socket(scripted) as connection:
        connection.sendall(b"".join(raw_post({"prompt": "1", "stream": True}, version="1.0")))
        body = read_to_end(connection).split(b"\r\n\r\n", 1)[1]
    assert body.startswith(b"data: {")
    assert body.endswith(b"data: [DONE]\n\n")


def test_client_that_waits_before_sending_its_body(scripted):
    head, body = raw_post({"prompt": "1", "temperature": 0}, headers="Expect: 100-continue\r\nConnection: close\r\n")
    with raw_socket(scripted) as connection:
        connection.sendall(head)
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert b'"abcd"' in read_to_end(connection)


def test_body_of_a_refused_request_is_never_taken_for_the_next(scripted):
    inner = b"GET /live HTTP/1.1\r\n\r\n"
    refused = b"POST /nowhere HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(inner)
    with raw_socket(scripted) as connection:
        connection.sendall(refused + inner + b"PUT /layout HTTP/1.0\r\n\r\n")
        assert re.findall(rb"HTTP/1.1 (\d+)|Allow: (.*)\r", read_to_end(connection)) == [
            (b"404", b""),
            (b"405", b""),
            (b"", b"GET, POST"),
        ]


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"hello there\r\n\r\n", 400),
        (b"POST /layout HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n{", 413),
        (b"POST /layout HTTP/1.1\r\nContent-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
    ],
)
def test_unreadable_request(scripted, sent, status):
    with raw_socket(scripted) as connection:
        connection.sendall(sent)
        head, body = read_to_end(connection).split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d" % status)
    assert json.loads(body)["error"]["message"]


def test_slow_reader_stalls_nobody_and_loses_nothing(scripted):
    tokens = 5000  # about 6 MB, more than the sockets hold
    request = {"messages": [{"role": "user", "content": "x"}], "max_tokens": tokens, "temperature": 0, "stream": True}
    with scripted.send("POST", "/v1/chat/completions", request | {"logprobs": True, "top_logprobs": 20}) as slow:
        response = slow.getresponse()
        scripted.wait_until_idle()
        assert scripted.post(COMPLETIONS, {"prompt": "1", "temperature": 0})["choices"][0]["text"] == "abcd"
        assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in events(response)) == "x" * tokens


def test_slow_reader_of_whole_states_gets_fewer_of_them(scripted):
    tokens = 8000  # an event for each would make a gigabyte
    request = {"text": "x", "sampling_params": {"max_new_tokens": tokens, "temperature": 0}, "return_logprob": True}
    with scripted.send("POST", "/generate", request | {"stream": True}) as slow:
        response = slow.getresponse()
        scripted.wait_until_idle()
        *earlier, last = events(response)
        assert last["text"] == "x" * tokens and len(earlier) < tokens // 4


def test_stop_string_stops_the_engine_too(scripted):
    before = scripted.wait_until_idle()["generated_tokens"]
    scripted.post(COMPLETIONS, {"prompt": "x", "temperature": 0, "max_tokens": 8000, "stop": "xx"})
    assert scripted.wait_until_idle()["generated_tokens"] - before < 8000


@pytest.fixture(scope="module")
def narrow(dummy_model):
    """Two seats and small steps, so that requests linger in the queue and in prefill."""
    with Server(
        *dummy_model, "--max-num-seqs", 2, "--max-num-batched-tokens", 16, "--kv-cache-tokens", 2**17
    ) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
class TestDisconnect:
    def test_in_decode(self, narrow, stream):
        before = narrow.wait_until_idle()["generated_tokens"]
        with narrow.send("POST", COMPLETIONS, ENDLESS | {"stream": stream}):
            wait_until(lambda: narrow.get("/layout")["generated_tokens"] > before)
        assert narrow.wait_until_idle()["generated_tokens"] - before < ENDLESS["max_tokens"]

    def test_in_prefill(self, narrow, stream):
        before = narrow.wait_until_idle()["generated_tokens"]
        with narrow.send("POST", COMPLETIONS, {"prompt": [1] * 60_000, "stream": stream}):
            narrow.wait_for_layout(running=1)
        assert narrow.wait_until_idle()["generated_tokens"] == before

    def test_in_the_queue(self, narrow, stream):
        with narrow.send("POST", COMPLETIONS, ENDLESS), narrow.send("POST", COMPLETIONS, ENDLESS):
            narrow.wait_for_layout(running=2)
            with narrow.send("POST", COMPLETIONS, ENDLESS | {"stream": stream}):
                narrow.wait_for_layout(waiting=1)
            narrow.wait_for_layout(running=2, waiting=0)
        narrow.wait_until_idle()

    def test_amid_switches(self, narrow, stream):
        before = narrow.wait_until_idle()["generated_tokens"]
        for layout in ["ep", "tp"]:
            with narrow.send("POST", COMPLETIONS, ENDLESS | {"stream": stream}) as request:
                narrow.wait_for_layout(running=1)
                with narrow.send("POST", "/layout", {"layout": layout}):
                    request.close()
            narrow.wait_for_layout(layout=layout, running=0, waiting=0, kv_pages_used=0)
        assert narrow.get("/layout")["generated_tokens"] - before < ENDLESS["max_tokens"]
