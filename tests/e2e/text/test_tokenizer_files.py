"""A folder's tokenizer is the one that transformers builds from the same files, or is refused by name."""

import json
import random
import re

import pytest
from serving import Server, run
from small_models import AB, CD, END, write_scripted_model
from tokenizer_folders import FLAGS, byte_level, sentencepiece, serve, write_folder

ROLES = ["bos_token", "eos_token", "unk_token", "pad_token", "image_token", "mark"]
TEMPLATE = "".join(f"{{{{ {role} }}}}|" for role in ROLES) + "{{ messages[0].content }}"
TOKENS = ["<s>", "</s>", "<|endoftext|>", "<|end|>", "<tool>", "<new>", "<other>", "the"]
WORDS = [*TOKENS, "<unk>", "[PAD]", " ", "  ", "\n\n", "a", " b", "it's", "345", "cafe\u0301", "café", " .", "🙂"]
CLASSES = {
    byte_level: [None, "PreTrainedTokenizerFast", "GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer"],
    sentencepiece: ["TokenizersBackend", "LlamaTokenizer", "LlamaTokenizerFast"],
}
FAMILIES = {
    byte_level: ["llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "olmoe", "granitemoe", "mixtral"],
    sentencepiece: ["llama", "mixtral", "llama"],
}


def draw_files(draw, tokenizer):
    def some(choices):
        return {key: value for key, value in choices.items() if draw.random() < 0.4}

    def flags():
        return some({flag: draw.random() < 0.5 for flag in ["lstrip", "rstrip", "single_word", "normalized"]})

    def token(**marks):
        content = draw.choice(TOKENS)
        return draw.choice([content, {"content": content, **flags(), **marks}])

    switches = ["add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "clean_up_tokenization_spaces"]
    settings = some({switch: draw.random() < 0.5 for switch in [*switches, "split_special_tokens"]})
    settings |= some({role: token(__type="AddedToken") for role in ROLES[:-1]}) | some({"unk_token": None})
    settings |= some({"additional_special_tokens": draw.sample(TOKENS, 2)})
    settings |= some({"extra_special_tokens": draw.choice([{}, {"mark": "<other>"}, draw.sample(TOKENS, 2)])})
    added = {saved["id"]: saved | flags() for saved in tokenizer["added_tokens"]}
    following = max(added) + 1
    added[following] = {"id": following, "content": "<new>", "special": draw.random() < 0.5}
    listed = {index: {key: value for key, value in saved.items() if key != "id"} for index, saved in added.items()}
    settings |= some({"added_tokens_decoder": listed})

    padding = {"strategy": {"Fixed": 40}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "<other>"}
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    tokenizer |= some({"padding": padding, "truncation": truncation})
    older = some({role: token() for role in ROLES[:4]} | {"additional_special_tokens": draw.sample(TOKENS, 2)})
    return some({"special_tokens_map": older, "added_tokens": {"<new>": following}}), settings


def check_against_transformers(folder, draw):
    import transformers

    expected = transformers.AutoTokenizer.from_pretrained(folder)
    with serve(folder) as server:
        for _ in range(12):
            text = "".join(draw.choices(WORDS, k=8))
            tokens = expected(text)["input_ids"]
            assert server.post("/tokenize", {"prompt": text})["tokens"] == tokens, text
            assert server.post("/detokenize", {"tokens": tokens})["prompt"] == expected.decode(tokens), text
        messages = [{"role": "user", "content": text}]
        tokens = expected.apply_chat_template(messages, return_dict=False)
        assert server.post("/tokenize", {"messages": messages})["tokens"] == tokens

        for piece, token in expected.get_added_vocab().items():
            request = {"prompt": [5], "max_tokens": 1, "logit_bias": {token: 100}, "ignore_eos": True}
            text = server.post("/v1/completions", request)["choices"][0]["text"]
            # The library shows a special token that its normalizer spells differently. A reply never does.
            hidden = expected.added_tokens_decoder[token].special or not expected.decode([token], True)
            assert text.strip() == ("" if hidden else piece), piece


@pytest.mark.parametrize("seed", range(40))
def test_drawn_files_agree_with_transformers(seed, tmp_path):
    draw = random.Random(seed)
    kind = draw.choice([byte_level, byte_level, sentencepiece])
    tokenizer = kind()
    files, settings = draw_files(draw, tokenizer)
    settings |= {"tokenizer_class": draw.choice(CLASSES[kind]), "chat_template": TEMPLATE}
    write_folder(tmp_path, tokenizer, draw.choice(FAMILIES[kind]), tokenizer_config=settings, **files)
    check_against_transformers(tmp_path, draw)


def test_a_class_that_cannot_spell_the_vocabulary_is_passed_over(tmp_path):
    from tokenizers import Tokenizer

    write_folder(tmp_path, byte_level(), tokenizer_config={"tokenizer_class": "LlamaTokenizerFast"})
    expected = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("the café").ids
    with serve(tmp_path) as server:
        assert server.post("/tokenize", {"prompt": "the café"})["tokens"] == expected


def named(**templates):
    return [{"name": name, "template": template} for name, template in templates.items()]


@pytest.mark.parametrize(
    ("configured", "files"),
    [
        (named(default="a", tool_use="b{{ tools | length }}", rag="c"), {}),
        ({"default": "a", "tool_use": "b{{ tools | length }}"}, {}),
        (named(default="a", tool_use="b"), {"chat_template.jinja": "c{{ tools is none }}\r\n\r\n"}),
        ("a", {"chat_template.jinja": "b", "additional_chat_templates/tool_use.jinja": "c{{ tools | length }}"}),
        ("a", {"chat_template.jinja": "b", "additional_chat_templates/default.jinja": "c{{ tools is none }}"}),
    ],
)
def test_templates_are_chosen_as_in_transformers(configured, files, tmp_path):
    import transformers

    write_folder(tmp_path, byte_level(), tokenizer_config={"chat_template": configured})
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": "Hi"}]
    with serve(tmp_path) as server:
        for tools in [None, [{"type": "function", "function": {"name": "clock"}}]]:
            tokens = server.post("/tokenize", {"messages": messages, "tools": tools})["tokens"]
            assert tokens == expected.apply_chat_template(messages, tools=tools, return_dict=False)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer_config.json", {"eos_token": "</s>"}),
        ("tokenizer_config.json", {"eos_token": {"__type": "AddedToken", "content": "</s>"}}),
        ("special_tokens_map.json", {"eos_token": {"content": "</s>"}}),
    ],
)
def test_the_tokenizers_end_token_ends_replies(file, content, tmp_path):
    write_scripted_model(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / file).write_text(json.dumps(content))
    with Server(tmp_path, "--device", "cpu", "--max-model-len", 64, "--kv-cache-tokens", 1024) as server:

        def reply(**fields):
            request = {"prompt": "1", "temperature": 0, "max_tokens": 5, "return_token_ids": True} | fields
            choice = server.post("/v1/completions", request)["choices"][0]
            return choice["token_ids"], choice["finish_reason"]

        assert reply() == ([AB, CD, END], "stop")
        assert reply(ignore_eos=True) == ([AB, CD, END, *b"xx"], "length")
        assert reply(guided_regex="7") == ([*b"7", END], "stop")
        native = server.post("/generate", {"text": "1", "sampling_params": {"temperature": 0, "max_new_tokens": 5}})
        assert native["text"] == "abcd"
    flags = ["--device", "cpu", "--max-model-len", 64, "--no-chat", "--temperature", 0]
    assert run("generate", tmp_path, "--prompt", "1", "--max-tokens", 5, *flags).stdout.strip() == "abcd"


def test_an_end_token_that_the_model_lacks_is_harmless(tmp_path):
    write_folder(tmp_path, byte_level(), tokenizer_config={"eos_token": "<new>"})
    with Server(tmp_path, *FLAGS, "--hf-overrides", '{"vocab_size": 256}') as server:
        assert server.post("/v1/completions", {"prompt": [1], "max_tokens": 3})["usage"]["completion_tokens"] == 3


def test_every_file_may_have_a_byte_order_mark(tmp_path):
    older = {"special_tokens_map": {"pad_token": "<new>"}, "added_tokens": {"<other>": 400}}
    write_folder(tmp_path, byte_level(), tokenizer_config={}, generation_config={}, **older)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)

    def prompt():
        with serve(tmp_path) as server:
            return server.post("/tokenize", {"messages": [{"role": "user", "content": "<other>"}]})["tokens"]

    expected = prompt()
    for file in tmp_path.iterdir():
        file.write_text(file.read_text(), encoding="utf-8-sig")
    assert prompt() == expected


def refusal(folder):
    result = run("serve", folder, *FLAGS, "--port", 0)
    assert result.returncode == 1
    return result.stderr


OPTIONAL_JSON = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
]


@pytest.mark.parametrize(
    "name",
    [*OPTIONAL_JSON, "chat_template.jinja", "additional_chat_templates", "additional_chat_templates/tool_use.jinja"],
)
def test_a_link_to_nothing_is_an_error(name, tmp_path):
    file = write_folder(tmp_path, byte_level()) / name
    file.parent.mkdir(exist_ok=True)
    file.unlink(missing_ok=True)
    file.symlink_to("lost")
    assert f"{name} is a link to lost" in refusal(tmp_path)


@pytest.mark.parametrize("name", OPTIONAL_JSON)
def test_deep_nesting_is_an_error(name, tmp_path):
    write_folder(tmp_path, byte_level()).joinpath(name).write_text('{"a": ' + "[" * 200_000 + "]" * 200_000 + "}")
    assert re.search(f"{name} (is nested|nests) more than", refusal(tmp_path))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tokenizer_class", "BertTokenizer"),
        ("fast_tokenizer_files", ["tokenizer.4.0.json"]),
        ("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", True),
        ("eos_token", 2),
        ("added_tokens_decoder", {"first": {"content": "<new>"}}),
        ("split_special_tokens", "no"),
    ],
)
def test_a_setting_is_refused_by_name(key, value, tmp_path):
    write_folder(tmp_path, byte_level(), tokenizer_config={"clean_up_tokenization_spaces": True, key: value})
    assert f"tokenizer_config.json: {key} " in refusal(tmp_path)
