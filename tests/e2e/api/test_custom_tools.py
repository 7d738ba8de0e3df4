"""A custom tool's grammar is enforced in each kind of format for calls, or else refused."""

import random
import re

import pytest
from serving import Server
from small_models import write_successors, write_tokenizer

RESPONSES = "/v1/responses"
PARSERS = ["hermes", "deepseek_v31", "qwen3_coder", "glm47", "deepseek_v32"]
FLAGS = ["--device", "cpu", "--ranks", 1, "--max-model-len", 4096, "--kv-cache-tokens", 8192]

EDITS = r"""
// Lines, as in a patch.
start: "<<" LF edit~1..2 ">>" LF?
?edit.2: "+" /^["\/\\a]{1,2}$/ LF -> added
       | ("-" | "x"i) ["0".."2"] END
%import common.LF
%import common.LF -> END
"""
EDITS_REGEX = r'<<\n(\+["/\\a]{1,2}\n|[-xX][0-2]?\n){1,2}>>\n?'


@pytest.fixture(scope="module", params=PARSERS)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("custom")
    write_tokenizer(
        folder, "{% if show %}{{ raise_exception(tools[0].function.parameters.properties.input.pattern) }}{% endif %}a"
    )
    with Server(write_successors(folder, []), "--tool-call-parser", request.param, *FLAGS) as started:
        yield started


with_one_format = pytest.mark.parametrize("server", PARSERS[:1], indirect=True)


def asking(syntax, definition, **fields):
    tool = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    return {"input": "a", "tools": [tool], "tool_choice": {"type": "custom", "name": "edit"}} | fields


def regex_for(server, grammar):
    _, reply = server.request("POST", RESPONSES, asking("lark", grammar, chat_template_kwargs={"show": True}))
    return re.search(r"\^\(\?:.*\)\$", reply["error"]["message"], re.DOTALL)[0]


@pytest.mark.parametrize(
    ("syntax", "definition", "expected"),
    [("lark", EDITS, EDITS_REGEX), ("regex", r"^(cd /|\d )$", r"cd /|[0-9] "), ("regex", "[<>/a]{0,3}", "[<>/a]{0,3}")],
    ids=["lark", "anchored", "like tags"],
)
def test_input_follows_the_grammar(server, syntax, definition, expected):
    inputs = set()
    for seed in range(5):
        body = asking(syntax, definition, temperature=100, seed=seed, max_output_tokens=600)
        (call,) = server.post(RESPONSES, body)["output"]
        assert (call["type"], call["status"]) == ("custom_tool_call", "completed")
        assert re.fullmatch(expected, call["input"])
        inputs.add(call["input"])
    assert len(inputs) > 1


def random_rule(dice, rules, depth):
    """Its Lark, and its texts of up to 3 letters. It adds the rules that it names."""
    if depth == 0:
        return dice.choice([('"a"', {"a"}), ('".a"', {".a"}), ("/a|b/", {"a", "b"}), ('"a".."b"', {"a", "b"})])
    (first, firsts), (second, seconds) = (random_rule(dice, rules, dice.randrange(depth)) for _ in range(2))

    def joined(*parts):
        texts = {""}
        for part in parts:
            texts = {text + more for text in texts for more in part if len(text + more) <= 3}
        return texts

    maybe = firsts | {""}
    lark, texts = dice.choice(
        [
            (f"{first} {second}", joined(firsts, seconds)),
            (f"{first}\n | {second}", firsts | seconds),
            (f"[{first} | {second}]", maybe | seconds),
            (f"{first}* {second}?", joined(maybe, maybe, maybe, seconds | {""})),
            (f"({first} {second})+", joined(*[joined(firsts, seconds) | extra for extra in (set(), {""}, {""})])),
            (f"{first} ~ 2", joined(firsts, firsts)),
        ]
    )
    rules.append(f"rule{len(rules)}: {lark}")
    return f"rule{len(rules) - 1}", texts


@with_one_format
def test_any_grammar_becomes_an_expression_for_the_same_texts(server):
    dice = random.Random(5)
    short = {a + b + c for a in ["", *"ab."] for b in ["", *"ab."] for c in ["", *"ab."]}
    for _ in range(60):
        rules = []
        name, texts = random_rule(dice, rules, 3)
        grammar = "\n".join([f"start: {name}", *rules])
        regex = regex_for(server, grammar)
        assert {text for text in short if re.fullmatch(regex, text)} == texts, grammar


@with_one_format
def test_ignored_text_parts_terminals_and_never_splits_one(server):
    regex = regex_for(server, 'start: SIGNED_NUMBER ("*" WORD)+\n%import common (SIGNED_NUMBER, WORD)\n%ignore " "')
    texts = ["-1.5e3 * ab*c ", ".5*a", "1 2*a", "1*a b", "1"]
    assert [text for text in texts if re.fullmatch(regex, text)] == texts[:2]


@with_one_format
@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: "(" start? ")"', "`start` leads back to itself"),
        ("", "`start` is not defined"),
        ('start: "a"\nstart: "b"', "defined twice"),
        ("start: %json {}", "`%` is misplaced or unsupported"),
        ('start[lazy]: "a"', "`[` is misplaced"),
        ('start: ("a"', "ends too early"),
        ('start: "a', "is not JSON"),
        ("start: " + "(" * 30000, "64 deep"),
        ("start: r0\n" + "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(40)) + 'r40: "a"', "8192 bytes"),
        (" " * 65537, "may have 65536"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_enforced_is_refused(server, grammar, cause):
    status, reply = server.request("POST", RESPONSES, asking("lark", grammar))
    assert (status, reply["error"]["param"]) == (400, "tools[0].format.definition")
    assert cause in reply["error"]["message"]


@with_one_format
def test_a_damaged_grammar_is_enforced_or_refused(server):
    dice = random.Random(6)
    statuses = set()
    for _ in range(100):
        at = dice.randrange(len(EDITS))
        grammar = (
            EDITS[:at] + dice.choice(['"', "/", "\\", "(", "\n", "é", "~", ""]) + EDITS[at + dice.choice([1, 999]) :]
        )
        statuses.add(server.request("POST", RESPONSES, asking("lark", grammar, max_output_tokens=1))[0])
    assert statuses == {200, 400}
