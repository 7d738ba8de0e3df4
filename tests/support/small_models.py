"""Models for testing the server. They take milliseconds to write, and need no torch."""

import itertools
import json
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

TINY_CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "vocab_size": 320,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "max_position_embeddings": 65536,
    "rope_theta": 1e6,
}

QWEN3 = {
    "vocab_size": 151936,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 40960,
}
QWEN3_30B = QWEN3 | {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "moe_intermediate_size": 768,
}
QWEN3_235B = QWEN3 | {
    "num_hidden_layers": 94,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "moe_intermediate_size": 1536,
}

# Ids below 256 are those bytes. The tokenizer ends at OTHER_END, and the rest of the vocabulary is padding.
AB, CD, HI, BEGIN, END, OTHER_END = range(256, 262)
PADDING = 319

# In the scripted model each token of a script follows the one before it, and any other token is followed by "x".
SCRIPTS = [
    [*b"1", AB, CD, END],
    [*b"2", HI, *b"!", OTHER_END],
    [*b"3", *"€".encode(), END],
    [*b"4", 0xFF, HI],
    [*b"5", PADDING, HI],
    [*b'6"\\\n\x01', END],
]

MARKS = b"ABCDE"

# It ends with the last message's text, which so picks the script.
TEMPLATE = (
    "{{ bos_token }}{{ preamble }}{% for message in messages %}"
    "{% if message.role == 'nobody' %}{{ raise_exception('no such role') }}{% endif %}"
    "{{ message.role }}:{{ message.content }}{% endfor %}"
)

# The assistant is a scripted model too. Its scripts are text, cut into tokens that come after OTHER_END; these are
# found by no merge, so they never occur in a prompt, unless they are markers.
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\n\n"]
SPECIAL_MARKER = "<|tool_call|>"
ASSISTANT_SCRIPTS = {
    "?": ["<think>", "\nLet me ", "see.\n", "</think>", "\n\n", "Sun", "ny"],
    "!": [
        "Checking.\n",
        "<tool_call>",
        '\n{"name": "wea',
        'ther", "arguments": {"ci',
        'ty": "Zürich"}}\n',
        "</tool_call>",
        '\n<tool_call>\n{"name": "clock"}\n</tool',
        "_call>",
    ],
    "%": [SPECIAL_MARKER, '[{"arguments": {"city": "Oslo"}, ', '"name": "weather"}]'],
}
ASSISTANT_TEMPLATE = (
    "{# Replies have <think> and <tool_call>. #}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}|{{ message.role }}:{{ message.reasoning_content }}"
    "{% for call in message.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}"
    "{{ message.content }}{% if not add_generation_prompt %};{% endif %}{% endfor %}"
    "{% if enable_thinking is defined %}{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}"
)


def write_config(folder: Path, **changes: object) -> Path:
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | changes))
    return folder


def write_tokenizer(
    folder: Path,
    template: str = TEMPLATE,
    pieces: Sequence[str] = (),
    special_markers: Sequence[str] = (SPECIAL_MARKER,),
) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    # Byte-level tokenizers spell a printable byte as itself, and the others as the characters from U+0100 on.
    printable = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = itertools.count(256)
    letters = [chr(byte) if chr(byte) in printable else chr(next(stand_ins)) for byte in range(256)]
    special = ["<s>", "</s>", "<|end|>"]
    added = {*MARKERS, *special_markers}
    spelled = [piece if piece in added else "".join(letters[byte] for byte in piece.encode()) for piece in pieces]
    vocabulary = {token: index for index, token in enumerate([*letters, "ab", "cd", "Hi", *special, *spelled])}

    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("c", "d"), ("H", "i")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special + [piece for piece in pieces if piece in special_markers])
    tokenizer.add_tokens([piece for piece in pieces if piece in MARKERS and piece not in special_markers])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BEGIN)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": template}))


def write_zeros_and_ones(path: Path, shapes: dict[str, list[int]], ones: dict[str, list[int]]) -> None:
    """Writes a safetensors file. `ones` has the flat indices of a tensor's ones."""
    header: dict[str, Any] = {}
    data = bytearray()
    for name, shape in shapes.items():
        start = len(data)
        data += bytes(4 * math.prod(shape))
        for index in ones.get(name, []):
            struct.pack_into("<f", data, start + 4 * index, 1.0)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_scripted_model(folder: Path) -> Path:
    write_tokenizer(folder)
    return write_successors(folder, SCRIPTS)


def write_marked_model(folder: Path, mark: int) -> Path:
    """Whatever the prompt, it repeats one token."""
    return write_successors(folder, [[token, mark] for token in range(PADDING + 1)])


def write_assistant(folder: Path) -> Path:
    pieces = [piece for script in ASSISTANT_SCRIPTS.values() for piece in script]
    write_tokenizer(folder, ASSISTANT_TEMPLATE, pieces)
    scripts = [
        [ord(cue), *(OTHER_END + 1 + pieces.index(piece) for piece in script), END]
        for cue, script in ASSISTANT_SCRIPTS.items()
    ]
    return write_successors(folder, scripts)


def write_successors(folder: Path, scripts: list[list[int]]) -> Path:
    """Its embedding is one-hot and its one layer adds nothing, so the LM head is a table of successors."""
    size = PADDING + 1
    write_config(folder, hidden_size=size, num_hidden_layers=1)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, OTHER_END]}))

    layer = {
        "input_layernorm.weight": [size],
        "post_attention_layernorm.weight": [size],
        "self_attn.q_proj.weight": [128, size],
        "self_attn.k_proj.weight": [64, size],
        "self_attn.v_proj.weight": [64, size],
        "self_attn.o_proj.weight": [size, 128],
        "self_attn.q_norm.weight": [64],
        "self_attn.k_norm.weight": [64],
        "mlp.gate.weight": [4, size],
        "mlp.experts.gate_up_proj": [4, 128, size],
        "mlp.experts.down_proj": [4, size, 64],
    }
    shapes = {"model.embed_tokens.weight": [size, size], "model.norm.weight": [size], "lm_head.weight": [size, size]}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    successor = dict(pair for script in scripts for pair in itertools.pairwise(script))
    ones = {
        "model.embed_tokens.weight": [token * size + token for token in range(size)],
        "model.norm.weight": list(range(size)),
        "lm_head.weight": [successor.get(token, ord("x")) * size + token for token in range(size)],
    }
    write_zeros_and_ones(folder / "model.safetensors", shapes, ones)
    return folder
