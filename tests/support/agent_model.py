"""A scripted model that reasons and calls tools, and what reads the streams of the APIs that agents use."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from serving import Server, strict_json
from small_models import END, OTHER_END, write_successors, write_tokenizer

MODEL = "team/agent"
CONTEXT = 4096
PAGE_TOKENS = 16

# The prompt ends with the last message's text, whose last byte picks the script. So a question that ends with 6 leads
# to the weather, a result that ends with 2 to the clock, and one that ends with 3 to the answer.
SCRIPTS = {
    "1": [
        *["<think>", "Need the ", "sky.", "</think>", "Looking.", "<tool_call>"],
        *['\n{"name": "weather", "arguments": {"ci', 'ty": "Zürich"}}\n', "</tool_call>"],
    ],
    "2": ["<think>Now", " the time.</think>", '<tool_call>\n{"name": "clock", "arguments": {', "}}\n</tool_call>"],
    "3": ["<think>Done", "!</think>", "Sunny ", "at ", "noon."],
    "4": ['<tool_call>\n{"name": "shell", "arguments": {"input": "ls', ' \\"a\\""}}\n</tool_call>'],
    "5": [
        '<tool_call>\n{"name": "time.clock", "arguments": {',
        '}}\n</tool_call>And<tool_call>\n{"name": "weather", "arguments": {"city"',
        ': "Oslo"}}\n</tool_call>So',
        " much.",
    ],
    # As 1, but a grammar would let it pass too: where only one text may come next, it allows only the usual tokens.
    "6": [
        *["<think>First", " the sky.</think>", "Wait."],
        *['<tool_call>\n{"name": "weather", "arguments": {"city": "Zü', 'rich"}}\n</tool_call>'],
    ],
}
PIECES = [piece for script in SCRIPTS.values() for piece in script]
ANSWER = "Sunny at noon."

# With `show`, its error is all that it was given.
TEMPLATE = (
    "{# Replies have <think> and <tool_call>. #}"
    "{% if show %}{{ raise_exception('SHOWN' ~ [messages, tools or [], verbosity or ''] | tojson) }}{% endif %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}|{{ message.role }}:{{ message.reasoning_content }}"
    "{% for call in message.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% if message.role == 'tool' and message.tool_call_id != messages[loop.index0 - 1].tool_calls[0].id %}"
    "{{ raise_exception('a result answers no call') }}{% endif %}"
    "{{ message.content }}{% endfor %}"
)


def token_of(piece: str) -> int:
    return OTHER_END + 1 + PIECES.index(piece)


@contextlib.contextmanager
def serving_agent(folder: Path, *flags: object) -> Iterator[Server]:
    write_tokenizer(folder, TEMPLATE, PIECES)
    write_successors(folder, [[ord(cue), *map(token_of, script), END] for cue, script in SCRIPTS.items()])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END, "do_sample": False}))
    sizes = ["--max-model-len", CONTEXT, "--kv-cache-tokens", 8 * CONTEXT]
    with Server(folder, "--served-model-name", MODEL, "--device", "cpu", *sizes, *flags) as server:
        yield server


def shown_to_template(server: Server, path: str, body: dict[str, Any]) -> Any:
    """The messages, the tools and the verbosity."""
    _, reply = server.request("POST", path, body | {"chat_template_kwargs": {"show": True}})
    text = reply["error"]["message"]
    assert "SHOWN" in text, text
    return strict_json(text[text.index("SHOWN") + len("SHOWN") : text.rindex("]") + 1].encode())


def named_events(server: Server, path: str, body: dict[str, Any]) -> list[Any]:
    """A stream in which each event's name is its `type`, and which has no [DONE]."""
    response, data = server.exchange("POST", path, body | {"stream": True})
    assert response.status == 200, data
    *blocks, rest = data.split(b"\n\n")
    assert rest == b""
    events = []
    for block in blocks:
        name, payload = block.split(b"\n")
        events.append(strict_json(payload.removeprefix(b"data: ")))
        assert name.decode() == f"event: {events[-1]['type']}"
    return events
