"""Who may use the server, who may control it, and whose requests an abort ends."""

import re
from contextlib import ExitStack

import pytest
from serving import Server, run, strict_json, wait_until
from sglang_client import request

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True}
SMALL = ["--kv-cache-tokens", 1024]
USER, ADMIN = "secret-of-users", "secret-of-admins"

# In an order that an open server takes, with its answers.
CONTROL = [
    ("POST", "/layout", {"layout": "ep"}, 200),
    ("GET", "/experts", None, 200),
    ("POST", "/pause_generation", {}, 200),
    ("POST", "/continue_generation", {}, 200),
    ("POST", "/abort_request", {"abort_all": True, "rid": "any"}, 200),
    ("GET", "/flush_cache", None, 200),
    ("POST", "/flush_cache", None, 200),
    ("POST", "/update_weights_from_disk", {}, 400),
    ("POST", "/release_memory_occupation", {"keep_weights": True}, 200),
    ("POST", "/resume_memory_occupation", {}, 200),
    ("POST", "/update_weights_from_tensor", {}, 400),
    ("POST", "/init_weights_update_group", {}, 400),
    ("POST", "/update_weights_from_distributed", {}, 400),
    ("POST", "/destroy_weights_update_group", {}, 200),
    ("POST", "/init_weight_transfer_engine", {}, 200),
    ("POST", "/update_weights", {}, 409),
    ("POST", "/start_weight_update", {}, 200),
    ("POST", "/finish_weight_update", {}, 200),
    ("POST", "/shutdown_weight_transfer_engine", {}, 200),
    ("POST", "/pause", {}, 200),
    ("POST", "/resume", {}, 200),
    ("POST", "/sleep", {}, 200),
    ("POST", "/wake_up", {}, 200),
    ("POST", "/reset_prefix_cache", {}, 200),
    ("POST", "/reset_encoder_cache", {}, 200),
    ("POST", "/reset_mm_cache", {}, 200),
    ("POST", "/load_lora_adapter", {}, 501),
]
FOR_TRAINERS = ["/server_info", "/get_server_info", "/model_info", "/get_weight_version", "/v1/loads"]
FOR_TRAINERS += ["/get_world_size", "/weight_info", "/is_paused", "/is_sleeping"]


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def ask(server, key, method, path, body=None, headers=None):
    response, data = server.exchange(method, path, body, bearer(key) | (headers or {}))
    return response.status, strict_json(data)


def control_refusals(server, key, headers=None):
    answers = [ask(server, key, method, path, body, headers) for method, path, body, _ in CONTROL]
    return {(status, reply["error"]["code"]) for status, reply in answers}


def assert_controls(server, key):
    for method, path, body, status in CONTROL:
        assert ask(server, key, method, path, body)[0] == status, path


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--api-key", "right"], {"MOEBIUS_API_KEY": "wrong"}),
        ([], {"MOEBIUS_API_KEY": "right", "VLLM_API_KEY": "wrong"}),
        ([], {"VLLM_API_KEY": "right"}),
    ],
)
def test_key_guards_all_but_the_probes_the_metrics_and_the_bare_page(dummy_model, flags, env):
    with Server(*dummy_model, *SMALL, *flags, env=env) as server:
        for path in ["/live", "/health", "/metrics", "/"]:
            assert server.exchange("GET", path)[0].status == 200
        guarded = [("GET", path, None) for path in ["/stats", "/layout", "/v1/models", "/nowhere", "/health/../layout"]]
        posts = [COMPLETIONS, "/v1/chat/completions", "/tokenize", "/detokenize", "/generate", "/abort_request"]
        for method, path, body in guarded + [("POST", path, SHORT) for path in posts]:
            for headers in [{}, {"Authorization": "Bearer wrong"}]:
                response, _ = server.exchange(method, path, body, headers)
                assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        right = {"Authorization": "Bearer right"}
        assert server.exchange("POST", COMPLETIONS, SHORT, right)[0].status == 200
    assert not re.search("right|wrong", server.log)


def test_without_a_key_other_origins_and_names_are_refused(dummy_model):
    with Server("--allowed-hosts", "a.test,b.test", *dummy_model, *SMALL) as server:
        for headers, status in [
            ({"Origin": "https://other.test", "Content-Type": "text/plain"}, 403),
            ({"Host": "other.test", "Origin": "http://other.test"}, 403),
            ({"Host": "other.test"}, 403),
            ({"Origin": server.url}, 200),
            ({"Host": "a.test"}, 200),
            ({"Host": "b.test", "Origin": "https://b.test"}, 200),
        ]:
            assert server.exchange("POST", COMPLETIONS, SHORT, headers)[0].status == status, headers
        assert "beyond loopback" not in server.log


def test_a_browser_that_names_no_origin_may_read_but_not_control(dummy_server):
    # That is how it fetches an image over plain HTTP, from any address but localhost's.
    browser = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0"}
    status, reply = ask(dummy_server, None, "GET", "/flush_cache", None, browser)
    assert (status, reply["error"]["code"]) == (403, "origin_not_allowed")
    assert ask(dummy_server, None, "GET", "/stats", None, browser)[0] == 200
    for allowed in [browser | {"Sec-Fetch-Site": "none"}, {"User-Agent": "Mozilla/5.0 (Linux) PowerShell/7.4"}]:
        assert ask(dummy_server, None, "GET", "/flush_cache", None, allowed)[0] == 200


@pytest.mark.parametrize("key", [[], ["--api-key", "k"]])
def test_listening_beyond_loopback_without_a_key_warns(key):
    # It warns as the port opens, and then stops for want of a model.
    log = run("serve", "no/such-model", "--device", "cpu", "--host", "0.0.0.0", "--port", 0, *key).stderr
    assert "listening on" in log
    assert bool(re.search("warning: .*beyond loopback", log)) == (not key)


def test_without_an_admin_key_the_api_key_controls_nothing(dummy_model):
    with Server(*dummy_model, *SMALL, "--api-key", USER) as server:
        assert control_refusals(server, USER) == {(403, "control_disabled")}
        assert server.exchange("HEAD", "/flush_cache", None, bearer(USER))[0].status == 403
        status, reply = ask(server, None, "POST", "/release_memory_occupation")
        assert status == 403
        assert re.search("--admin-api-key.*--allow-unauthenticated-control", reply["error"]["message"])
        assert ask(server, USER, "POST", "/abort_request", {"rid": "mine"})[0] == 200
        assert ask(server, USER, "POST", COMPLETIONS, SHORT)[0] == 200
        assert ask(server, USER, "GET", "/layout")[1]["switches"] == 0


def test_the_admin_key_controls_and_chats_and_is_never_shown(dummy_model):
    with Server(*dummy_model, *SMALL, "--api-key", USER, env={"MOEBIUS_ADMIN_API_KEY": ADMIN}) as server:
        assert control_refusals(server, USER) == {(403, "invalid_admin_key")}
        for key in [None, ADMIN[:-1]]:
            status, reply = ask(server, key, "POST", "/layout", {"layout": "ep"})
            assert (status, reply["error"]["code"]) == (401, "invalid_admin_key")
        assert_controls(server, ADMIN)
        assert ask(server, ADMIN, "POST", COMPLETIONS, SHORT)[0] == 200
        for path in [*FOR_TRAINERS, "/stats", "/metrics", "/"]:
            response, data = server.exchange("GET", path, None, bearer(ADMIN))
            assert response.status == 200 and b"secret-of" not in data
    assert "secret-of" not in server.log


def test_an_admin_key_alone_leaves_chat_open(dummy_model):
    with Server(*dummy_model, *SMALL, "--admin-api-key", ADMIN, env={"MOEBIUS_ADMIN_API_KEY": USER}) as server:
        assert control_refusals(server, None) == control_refusals(server, USER) == {(401, "invalid_admin_key")}
        assert ask(server, "EMPTY", "POST", COMPLETIONS, SHORT)[0] == 200
        assert_controls(server, ADMIN)


def test_the_flag_opens_control_to_programs_but_not_chat_nor_to_pages(dummy_model):
    with Server(*dummy_model, *SMALL, "--api-key", USER, "--allow-unauthenticated-control") as server:
        assert_controls(server, None)
        assert {ask(server, None, "GET", path)[0] for path in FOR_TRAINERS} == {200}
        assert {ask(server, None, "POST", path, SHORT)[0] for path in [COMPLETIONS, "/generate"]} == {401}
        assert control_refusals(server, None, {"Origin": "https://other.test"}) == {(403, "origin_not_allowed")}
        assert control_refusals(server, None, {"Host": "other.test"}) == {(403, "host_not_allowed")}
        assert re.search("warning: with --allow-unauthenticated-control", server.log)


@pytest.mark.parametrize(
    "flags",
    [
        ["--admin-api-key=", "--enforce-eager"],
        ["--admin-api-key", "--enforce-eager"],
        ["--admin-api-key", f"{ADMIN} "],
        ["--admin-api-key", ADMIN, "--allow-unauthenticated-control"],
    ],
)
def test_an_admin_key_that_could_not_work_is_refused_unshown(dummy_model, flags):
    result = run("serve", *dummy_model, "--port", 0, *flags)
    assert result.returncode != 0 and "--admin-api-key" in result.stderr and ADMIN not in result.stderr


@pytest.fixture(scope="module")
def keyed(dummy_model):
    with Server(*dummy_model, *SMALL, "--api-key", USER, "other", "--admin-api-key", ADMIN) as server:
        yield server


def aborted_among(server, requests, rid, key=USER):
    """Sends requests to a paused server, then the abort, and returns the ids of the choices that it ended."""
    ask(server, ADMIN, "POST", "/pause_generation")
    with ExitStack() as stack:
        connections = [stack.enter_context(server.send("POST", "/generate", *each)) for each in requests]
        choices = sum(body["sampling_params"]["n"] * len(body["input_ids"]) for body, _ in requests)
        wait_until(lambda: ask(server, USER, "GET", "/layout")[1]["waiting"] == choices)
        assert ask(server, key, "POST", "/abort_request", {"rid": rid})[0] == 200
        ask(server, ADMIN, "POST", "/continue_generation")
        metas = [reply["meta_info"] for each in connections for reply in strict_json(each.getresponse().read())]
    return sorted(meta["id"] for meta in metas if meta["finish_reason"]["type"] == "abort")


def named(rid, prompts=1, n=1, key=USER, header=None):
    return request([[1]] * prompts, 2, n=n) | {"rid": rid}, bearer(key) | ({"X-Request-Id": header} if header else {})


@pytest.mark.parametrize(
    ("rid", "ended"),
    [
        ("job", ["job_0_0", "job_0_1", "job_1_0", "job_1_1"]),
        ("job_0", ["job_0_0", "job_0_1"]),
        ("job_0_1", ["job_0_1"]),
        ("job_1", ["job_1"]),  # a request's own name comes before a part of another
        ("job_7", ["job_7_0"]),
        ("job_", []),
        ("jo", []),
    ],
)
def test_an_abort_ends_only_what_it_names(keyed, rid, ended):
    requests = [named("job", prompts=2, n=2), named(["job_1"]), named(["jobs"]), named(None, header="job_7")]
    assert aborted_among(keyed, requests, rid) == ended


def test_only_the_admin_key_aborts_what_was_sent_with_it(keyed):
    requests = [named(["trainer"], key=ADMIN), named(["client"])]
    assert aborted_among(keyed, requests, "trainer") == []
    assert aborted_among(keyed, requests, "trainer", ADMIN) == ["trainer"]
    assert aborted_among(keyed, requests, "client", ADMIN) == ["client"]


def test_an_api_key_aborts_only_what_was_sent_with_it(keyed):
    requests = [named("job", prompts=2, n=2), named(["job_1"], key="other")]
    assert aborted_among(keyed, requests, "job", "other") == []
    assert aborted_among(keyed, requests, "job_1", "other") == ["job_1"]
    assert aborted_among(keyed, requests, "job_1") == ["job_1_0", "job_1_1"]


@pytest.mark.parametrize("body", [{}, {"rid": ""}, {"rid": None, "abort_all": False}])
def test_an_abort_that_names_nothing_is_refused(keyed, body):
    assert ask(keyed, USER, "POST", "/abort_request", body)[0] == 400


def test_each_of_several_keys_works_and_reads_only_its_own_responses(scripted_model):
    keys = ["--api-key", "replaced", "--api-key", "one", "two"]
    with Server(scripted_model, "--device", "cpu", *SMALL, *keys) as server:
        statuses = [ask(server, key, "GET", "/v1/models")[0] for key in ["one", "two", "replaced", "one two", None]]
        assert statuses == [200, 200, 401, 401, 401]
        assert control_refusals(server, "two") == {(403, "control_disabled")}
        name = ask(server, "one", "POST", "/v1/responses", {"input": "1", "max_output_tokens": 16})[1]["id"]
        for method in ["GET", "DELETE"]:
            assert ask(server, "two", method, f"/v1/responses/{name}")[0] == 404
        assert ask(server, "two", "POST", "/v1/responses", {"input": "1", "previous_response_id": name})[0] != 200
        assert ask(server, "one", "GET", f"/v1/responses/{name}")[0] == 200


def test_a_key_finds_only_its_own_prompts_in_the_prefix_cache(scripted_model):
    body = {"prompt": [1, 2, 3] * 11, "max_tokens": 1}
    with Server(scripted_model, "--device", "cpu", *SMALL, "--api-key", "one", "two") as server:
        replies = [ask(server, key, "POST", COMPLETIONS, body)[1] for key in ["one", "two", "one", "two"]]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 32, 32]
