"""--config, with the YAML that vLLM and SGLang read."""

import pytest
from serving import Server, run, strict_json

CONFIG = """
model: {model}
load_format: dummy
device: cpu
tp-size: 2
max-model-len: 512
kv-cache-tokens: 1024
trust-remote-code: true
enable-lora: false
enable-prefix-caching: False
attention-backend: fa3
served-model-name: [first, second]
api-key:
  - "007"
  - -other
allowed-hosts: [a.test, b.test]
hf-overrides:
  vocab_size: 7
  norm_topk_prob: false
  hidden_act: silu
"""


def test_the_file_gives_flags_and_the_command_line_overrules_it(dummy_model, tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG.format(model=dummy_model[0]))
    with Server("--max-model-len", 256, "--config", tmp_path / "c.yaml") as server:

        def ask(method, path, body=None):
            return strict_json(server.exchange(method, path, body, {"x-api-key": "007"})[1])

        assert server.request("GET", "/v1/models")[0] == 401
        models = ask("GET", "/v1/models")["data"]
        assert [(model["id"], model["max_model_len"]) for model in models] == [("first", 256), ("second", 256)]
        request = {"prompt": [1] * 64, "temperature": 100, "max_tokens": 64, "return_token_ids": True}
        replies = [ask("POST", "/v1/completions", request) for _ in range(2)]
        assert max(replies[0]["choices"][0]["token_ids"]) <= 6
        assert not (replies[1]["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
        assert "ignoring --attention-backend" in server.log


DOUBLING = "".join(f"\n  a{level}: &a{level} [*a{level - 1}, *a{level - 1}]" for level in range(1, 40))
BAD = {
    "typo": ("max-modle-len: 8", "the nearest is --max-model-len"),
    "refused": ("dtype: half", "--dtype half is not supported"),
    "syntax": ("port: 1\nhost: [", "is not YAML"),
    "no_mapping": ("- port", "expected lines such as"),
    "null": ("api-key:", "--api-key needs a value"),
    "no_space": ("port: 1\napi-key:SECRET", "line 2 needs a colon and a space"),
    "star": ("api-key: *SECRET", "line 1 is not YAML"),
    "two_documents": ("port: 1\n---\napi-key: SECRET", "only one YAML document"),
    "stray_comma": ('{"port": 1},', "only one YAML document"),
    "many_keys": ("".join(f"key{number}: 1\n" for number in range(513)), "at most 512 keys"),
    "empty_list": ("api-key: []", "--api-key needs a value"),
    "list": ("port: [1, 2]", "--port takes fewer values"),
    "another_file": ("config: c.yaml", "cannot name another"),
    "endless": ("hf-overrides: &a {a: *a}", "nest 64 deep"),
    "deep": ("hf-overrides: " + "[" * 10_000, "nests too deep"),
    "doubling": ("hf-overrides:\n  a0: &a0 " + "x" * 1000 + DOUBLING, "at most 1 MiB"),
    "large": ("#" * 2**21, "larger than 1 MiB"),
    "absent": (None, "c.yaml"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_named_with_the_cause(dummy_model, tmp_path, case):
    text, words = BAD[case]
    if text is not None:
        (tmp_path / "c.yaml").write_text(text)
    result = run("serve", *dummy_model, "--port", 0, f"--config={tmp_path / 'c.yaml'}")
    assert result.returncode == 2 and words in result.stderr, result.stderr
    assert "SECRET" not in result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--config c.yaml", "MODEL is required"),
        ("--api-key one SECRET", "MODEL is required"),
        ("./absent --admin-api-key one SECRET", "a word is left over"),
        ("./absent --api-key=one SECRET", "a word is left over"),
        ("./absent --api-key one -SECRET", "begins with a dash"),
        ("./absent --api-key SECRET -tp 1", "'./absent' is neither"),
        ("--config c.yaml --served-model-name name ./absent", "'./absent' is neither"),
        ("--api-key SECRET ./absent --api-key SECRET", "'./absent' is neither"),
        ('--allowed-origins ["*"] ./absent', "'./absent' is neither"),
        ("--cuda-graph-bs 1 2 ./absent", "'./absent' is neither"),
    ],
)
def test_the_model_is_found_behind_a_list_and_is_never_a_key(tmp_path, monkeypatch, line, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text("---\napi-key: [one, SECRET/SECRET]\n...\n")
    errors = run("serve", "--device", "cpu", "--port", 0, *line.split(), env={"HF_HUB_OFFLINE": "1"}).stderr
    assert words in errors and "SECRET" not in errors, errors
