"""Small tokenizers of the two kinds that the families use, in folders that Moebius and transformers both load."""

import json
from pathlib import Path
from typing import Any

from serving import Server
from small_models import write_config

CORPUS = ["a b c it's 12 345  the cat's café, don't.\n\n  <x> naïve\tTHE END!  12"] * 4
FLAGS = ["--load-format", "dummy", "--device", "cpu", "--ranks", 1, "--max-model-len", 512, "--kv-cache-tokens", 2048]
SPECIAL = ["<unk>", "<s>", "</s>"]


def finish(tokenizer: Any) -> dict[str, Any]:
    from tokenizers import AddedToken, processors

    tokenizer.add_special_tokens([*SPECIAL, "<|endoftext|>", AddedToken("<|end|>", rstrip=True, normalized=False)])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=True)])
    begin = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), begin])
    saved: dict[str, Any] = json.loads(tokenizer.to_str())
    return saved


def byte_level() -> dict[str, Any]:
    """Its merges cross the borders of words, so that each way of cutting a text into words gives other tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, max_token_length=4, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return finish(tokenizer)


def sentencepiece() -> dict[str, Any]:
    """In the form of Llama 2's."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    merges = [("▁", "a"), ("▁", "b"), ("▁", "c"), ("▁", "▁"), ("t", "h"), ("th", "e"), ("▁", "the")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcehté12", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return finish(tokenizer)


def write_folder(folder: Path, tokenizer: dict[str, Any], family: str = "llama", **files: object) -> Path:
    """Each of `files` is the content of the JSON file of that name."""
    folder.mkdir(exist_ok=True)
    write_config(folder, model_type=family, intermediate_size=64, shared_expert_intermediate_size=64, vocab_size=384)
    for name, content in ({"tokenizer": tokenizer} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def serve(folder: Path) -> Server:
    return Server(folder, *FLAGS)
