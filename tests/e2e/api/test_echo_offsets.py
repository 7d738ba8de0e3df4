"""`text_offset` says where each token lies in the text that the client got."""

import random
import unicodedata

import pytest
from tokenizer_folders import byte_level, sentencepiece, serve, write_folder

KINDS = {
    "llama": (sentencepiece, "LlamaTokenizer"),
    "mixtral": (sentencepiece, "PreTrainedTokenizerFast"),
    "qwen": (byte_level, "Qwen2Tokenizer"),
}


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    kind, name = KINDS[request.param]
    with serve(
        write_folder(tmp_path_factory.mktemp("echo"), kind(), tokenizer_config={"tokenizer_class": name})
    ) as server:
        server.kind = request.param
        yield server


def complete(server, prompt, **fields):
    """Returns the text, the tokens and their offsets, which must be the same whole and streamed."""
    request = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 1, "temperature": 0} | fields

    def gather(choices):
        columns = [
            [item for choice in choices for item in choice["logprobs"][key]] for key in ["tokens", "text_offset"]
        ]
        return "".join(choice["text"] for choice in choices), *columns

    whole = gather(server.post("/v1/completions", request)["choices"])
    assert gather([chunk["choices"][0] for chunk in server.stream("/v1/completions", request)]) == whole
    return whole


def encode(server, text, **fields):
    return server.post("/tokenize", {"prompt": text} | fields)["tokens"]


@pytest.mark.parametrize("server", ["llama", "mixtral"], indirect=True)
def test_the_space_that_a_tokenizer_adds_moves_no_offset(server):
    assert complete(server, "a b c")[2] == [0, 0, 1, 3, 5]
    assert complete(server, "a b c", add_special_tokens=False)[2] == [0, 1, 3, 5]
    assert complete(server, "1 a")[2] == [0, 0, 0, 1, 3]
    assert complete(server, encode(server, "a b c", add_special_tokens=False))[2] == [0, 1, 3, 5]
    text, _, offsets = complete(server, encode(server, "a b c"))
    assert (text[:9], offsets) == ("<s> a b c", [0, 3, 5, 7, 9])


@pytest.mark.parametrize("server", ["qwen"], indirect=True)
def test_offsets_are_those_of_the_text_before_it_was_normalized(server):
    assert complete(server, "u\u0308z u\u0308")[2] == [0, 0, 1, 2, 3, 4, 5, 6]
    assert complete(server, encode(server, "u\u0308z", add_special_tokens=False))[2] == [0, 1, 1, 2]


def test_drawn_texts(server):
    draw = random.Random(1)
    words = ["a", " b", " ", "  ", "the", "\n", "u\u0308", "ü", "🙂", "1", "</s>", "<s>"]
    for _ in range(40):
        prompt = "".join(draw.choices(words, k=6))
        _, tokens, offsets = complete(server, prompt)
        assert offsets == sorted(offsets)
        assert (offsets[0], offsets[-1]) == (0, len(prompt))
        for token, start, end in zip(tokens[1:], offsets[1:], offsets[2:], strict=False):
            covered = prompt[start:end]
            if "\ufffd" not in token:
                assert unicodedata.normalize("NFC", covered) in [token, token.removeprefix(" ")], (
                    prompt,
                    tokens,
                    offsets,
                )


def test_drawn_tokens(server):
    """Many are bytes that make no character, in the prompt and in the reply."""
    draw = random.Random(2)
    for seed in range(40):
        prompt = draw.choices(range(275), k=8)
        text, tokens, offsets = complete(
            server, prompt, max_tokens=8, temperature=100, seed=seed, skip_special_tokens=False, ignore_eos=True
        )
        assert offsets == sorted(offsets)
        assert offsets[8] == len(server.post("/detokenize", {"tokens": prompt})["prompt"])
        for token, start in zip(tokens[1:], offsets[1:], strict=True):
            if "\ufffd" not in token:
                # SentencePiece spoils a good byte beside a bad one.
                assert text.startswith((token, "\ufffd") if len(token) == 1 else token, start), (text, tokens, offsets)
