"""`moebius generate` answers a prompt or a file as the server would."""

import json
import subprocess

import pytest
from serving import BINARY, DEADLINE_SECONDS, environment

FLAGS = ["--device", "cpu", "--switch-high", 8, "--max-model-len", 256, "--kv-cache-tokens", 1024, "--temperature", 0]


@pytest.fixture
def generate(scripted_model):
    def run(*flags, stdin=b""):
        command = [str(word) for word in [BINARY, "generate", scripted_model, *FLAGS, *flags]]
        return subprocess.run(command, input=stdin, env=environment(), capture_output=True, timeout=DEADLINE_SECONDS)

    return run


def results_in(data):
    return [json.loads(line) for line in data.splitlines()]


def choices_of(result):
    return result["response"]["body"]["choices"]


def test_one_prompt_is_a_chat_unless_told_otherwise(generate):
    template = ["--chat-template", "{{ messages[0].content }}3"]
    assert generate("--prompt", "1", *template).stdout == "€\n".encode()
    assert generate("--no-chat", "--stop", "d", *template, stdin=b"\xef\xbb\xbf1\r\n").stdout == b"abc\n"


def test_results_keep_the_order_of_more_lines_than_run_at_once(generate, tmp_path):
    lengths = [40, *(1 + index % 3 for index in range(60))]
    (tmp_path / "in").write_text("".join(json.dumps({"prompt": "x", "max_tokens": n}) + "\n" for n in lengths))
    (tmp_path / "out").write_text("an earlier run's")
    run = generate("--input", tmp_path / "in", "--output", tmp_path / "out", "--max-num-seqs", 4)
    assert (run.returncode, run.stdout) == (0, b"")
    assert b"100% of 61 requests" in run.stderr
    texts = [choices_of(result)[0]["text"] for result in results_in((tmp_path / "out").read_bytes())]
    assert texts == ["x" * n for n in lengths]


def test_every_form_of_line_runs_and_a_bad_one_costs_only_itself(generate):
    chat = {"messages": [{"role": "user", "content": "2"}], "max_tokens": 9, "stream": True}
    lines = [
        json.dumps({"prompt": "x", "max_tokens": None, "n": 2}),
        "",
        '{"prompt": ',
        json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat}),
        json.dumps({"custom_id": "b", "url": "/v1/embeddings", "body": {}}),
        json.dumps({"prompt": "x", "max_tokens": 1000}),
        json.dumps({"prompt": "x", "guided_choice": ["yes"], "max_tokens": 9}),
    ]
    run = generate("--input", "/dev/stdin", "--max-tokens", 3, stdin="\r\n".join(lines).encode("utf-8-sig"))
    assert run.returncode == 1
    assert b"3 of 6 lines failed; the first is line 3: the line is not JSON" in run.stderr
    results = {result["line"]: result for result in results_in(run.stdout)}
    assert list(results) == [1, 3, 4, 5, 6, 7]
    assert [choice["text"] for choice in choices_of(results[1])] == ["xxx", "xxx"]
    assert (results[4]["custom_id"], choices_of(results[4])[0]["message"]["content"]) == ("a", "Hi!")
    assert (results[5]["custom_id"], results[5]["response"], results[5]["error"]["param"]) == ("b", None, "url")
    assert "256" in results[6]["error"]["message"]
    assert choices_of(results[7])[0]["text"] == "yes"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('{"prompt": "1"}\n'.encode("utf-16"), b"UTF-16"),
        (b"\n \n", b"no requests"),
        (b"{}\r{}\r", b"CR alone"),
        (b"[{}]", b"JSON list"),
    ],
)
def test_a_file_that_is_not_jsonl_is_refused_as_a_whole(generate, data, cause):
    run = generate("--input", "/dev/stdin", stdin=data)
    assert (run.returncode, run.stdout) == (1, b"")
    assert cause in run.stderr


def test_the_input_is_never_overwritten(generate, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "1"}')
    (tmp_path / "link").symlink_to(tmp_path / "in")
    run = generate("--input", tmp_path / "in", "--output", tmp_path / "link")
    assert run.returncode == 1
    assert b"same file" in run.stderr
    assert (tmp_path / "in").read_text() == '{"prompt": "1"}'


def test_a_refused_prompt_is_an_error(generate):
    run = generate("--prompt", "x" * 300)
    assert (run.returncode, run.stdout) == (1, b"")
    assert b"256" in run.stderr.splitlines()[-1]
