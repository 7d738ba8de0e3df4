"""Kimi's tokenizer gives the tokens that the tiktoken library does."""

import base64
import json
import random

import pytest
from serving import run
from small_models import write_config
from tokenizer_folders import FLAGS, serve

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = [r"[\p{Han}]+", WORD % f"{UPPER}*{LOWER}+", WORD % f"{UPPER}+{LOWER}*"]
PATTERN = "|".join([*WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])

PARTS = [*"aaaabbbABǅ  \n\r\t12'.!漢字々〇か\u0301\u00a0\u00ad\x00\x7f\x85é🙂", "'s", "'LL", "aaa", "ab"]
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<|tool_calls_section_begin|>", 22: "<think>", 255: "[PAD]"}
TEMPLATE = "{# <|tool_calls_section_begin|> #}{{ bos_token }}{{ tools | tojson }}<|im_end|>"


def draw_ranks(draw):
    """Its tokens cross the borders of words and characters, and some are reached by several merges or by none."""
    data = "".join(draw.choices(PARTS, k=2000)).encode()
    starts = [draw.randrange(len(data)) for _ in range(1500)]
    pieces = {data[start : start + draw.choice([2, 2, 3, 3, 4, 5, 6])] for start in starts}
    longer = sorted((piece for piece in sorted(pieces) if len(piece) > 1), key=lambda piece: len(piece) * draw.random())
    return {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *longer])}


def write_kimi(folder, ranks, **changes):
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {len(ranks) + at: {"content": name, "special": at not in (11, 22)} for at, name in NAMED.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "chat_template": TEMPLATE}
    settings |= {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}, "pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | changes))
    return write_config(folder, vocab_size=len(ranks) + 256)


@pytest.mark.parametrize("seed", range(3))
def test_tokens_are_tiktokens(seed, tmp_path):
    import tiktoken

    draw = random.Random(seed)
    ranks = draw_ranks(draw)
    special = {NAMED.get(at, f"<|reserved_token_{len(ranks) + at}|>"): len(ranks) + at for at in range(256)}
    expected = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    with serve(write_kimi(tmp_path, ranks)) as server:
        for _ in range(60):
            text = "".join(draw.choices([*PARTS, *draw.sample(list(special), 1), *NAMED.values()], k=120))
            tokens = expected.encode(text, allowed_special="all")
            assert server.post("/tokenize", {"prompt": text})["tokens"] == tokens, text
            assert server.post("/detokenize", {"tokens": tokens})["prompt"] == text


def test_chats_have_sorted_tools_and_end_with_the_turn(tmp_path):
    ranks = draw_ranks(random.Random(0))
    tools = [{"type": "function", "function": {"parameters": {"b": [{"z": 1, "é": 2, "a": 3}]}, "name": "f"}}]
    chat = {"messages": [{"role": "user", "content": ""}]}
    with serve(write_kimi(tmp_path, ranks)) as server:
        prompt = server.post("/detokenize", server.post("/tokenize", chat | {"tools": tools}))["prompt"]
        assert prompt == f"[BOS]{json.dumps(tools, sort_keys=True, ensure_ascii=False)}<|im_end|>"
        for at, text in (1, ""), (2, ""), (3, ""), (22, "<think>"):
            request = chat | {"max_tokens": 1, "logit_bias": {len(ranks) + at: 100}}
            (choice,) = server.post("/v1/chat/completions", request)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop" if at < 3 else "length")


@pytest.mark.parametrize(
    ("more", "changes", "complaint"),
    [
        ("?? 256\n", {}, "in base64, and rank 256"),
        ("YWI= 300\n", {}, "in base64, and rank 256"),
        (f"{'YWFh' * 400} 256\n", {}, "1 to 1024 bytes"),
        ("YQ== 256\n", {}, "no token twice"),
        ("", {"tokenizer_class": None}, "does not say how to split"),
    ],
    ids=["code", "rank", "long", "twice", "class"],
)
def test_a_bad_vocabulary_is_refused(more, changes, complaint, tmp_path):
    write_kimi(tmp_path, {bytes([byte]): byte for byte in range(256)}, **changes)
    with (tmp_path / "tiktoken.model").open("a") as file:
        file.write(more)
    result = run("serve", tmp_path, *FLAGS, "--port", 0)
    assert (result.returncode, "tiktoken.model" in result.stderr, complaint in result.stderr) == (1, True, True)
