"""Values reach a prompt as they would from Python: drawn ones are rendered here and by transformers."""

import json
import random
import struct

import pytest
from tokenizer_folders import byte_level, serve, write_folder

OF_ANY_VALUE = [
    "x",
    "x | string",
    "x ~ '|' ~ x",
    "[x, (x,), (x, 1), {'k': x}] + [x]",
    "[x, x] | join(', ')",
    "[{'k': x}] | join(attribute='k')",
    "[x] | map('string') | first",
    "x | trim",
    "x | upper",
    "x | lower",
    "x | safe",
    "x | replace('e', 1e-7)",
    "x | default('none', true)",
    "'<%s>' | format(x)",
    "'<{}|{v}>'.format(x, v=x)",
    "x | tojson",
    "x | tojson | safe",
    "x | tojson(true)",
    "x | tojson(indent=2, sort_keys=true)",
    "x | tojson(indent=0)",
    "x | tojson(indent='\\t', ensure_ascii=true)",
    "x | tojson(separators=(',', ':'))",
    "x | tojson(indent=4) | indent(2)",
    "{none: x, true: 1, 1e-7: 2, 3: 4} | tojson",
    "[x is string, x is number, x is integer, x is float, x is boolean, x is none]",
    "[x is mapping, x is sequence, x is iterable, not x]",
    "messages[0].tool_calls[0].function.arguments.x",
    "tools[0].function.parameters | tojson",
]
OF_TEXTS = [
    "[x.strip(), x.lstrip(), x.rstrip(), x.strip('a\\n'), x | trim('a')]",
    "[x.split(), x.split(none, 1), x.split('a'), x.split(' ', maxsplit=1)]",
    "[x.splitlines(), x.splitlines(true)]",
    "[x.title(), x.capitalize(), x | capitalize, x | length, x[1:], x[::-1]]",
    "[x | indent, x | indent(2, true), x | indent('>', blank=true)]",
]
OF_OBJECTS = [
    "x.items() | list",
    "x | items | list",
    "[x.keys() | list, x.values() | list, x.get('a'), x.get('z', 1)]",
    "x | dictsort(case_sensitive=true)",
]
OF_FLOATS = ["[x > 0, x / 3, -x, x | abs]", "'%.2f %s' | format(x, 1e-7)", "'{:.1f} {}'.format(x, 1e16)"]
EXPRESSIONS = [*OF_ANY_VALUE, *OF_TEXTS, *OF_OBJECTS, *OF_FLOATS]
TEMPLATE = "".join(f"{{% if case == {index} %}}{{{{ {text} }}}}{{% endif %}}" for index, text in enumerate(EXPRESSIONS))

CHARACTERS = "aeE _-'\"\\<&\n\r\t\x00\x1c\x7f\x85\xa0\xadéß\u0301\u200b\u2028\u3000\ue000東🙂\U000e0001"


def draw_text(draw):
    return "".join(draw.choices(CHARACTERS, k=draw.randrange(8)))


def draw_float(draw):
    any_bits = struct.unpack("<d", struct.pack("<Q", draw.getrandbits(62)))[0]
    halfway = draw.randrange(2**50, 2**51) + 0.25
    scaled = draw.randrange(-99, 99) * 10.0 ** draw.randrange(-9, 24)
    return draw.choice([any_bits, halfway, scaled, scaled, 1e-7, 1e-4, 1e16, -0.0])


def draw_object(draw, depth=2):
    keys = draw.sample(["b", "a", "B", "items", "keys", "values", "get", draw_text(draw)], draw.randrange(4))
    return {key: draw_value(draw, depth - 1) for key in keys}


def draw_value(draw, depth=2):
    integer = draw.choice([1, -1]) * (2 ** draw.choice([0, 53, 63, 64, 100, 127, 200]) + draw.randrange(-1, 2))
    values = [draw_text(draw), draw_float(draw), integer, draw.choice([None, True, False])]
    if depth > 0:
        values += [[draw_value(draw, depth - 1) for _ in range(draw.randrange(3))], draw_object(draw, depth)]
    return draw.choice(values)


@pytest.fixture(scope="module")
def renderers(tmp_path_factory):
    import transformers

    folder = write_folder(tmp_path_factory.mktemp("values"), byte_level(), tokenizer_config={"chat_template": TEMPLATE})
    with serve(folder) as server:
        yield server, transformers.AutoTokenizer.from_pretrained(folder)


def conversation(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}]


@pytest.mark.parametrize(
    ("expression", "draw_one"),
    [
        *((expression, draw_value) for expression in OF_ANY_VALUE),
        *((expression, draw_text) for expression in OF_TEXTS),
        *((expression, draw_object) for expression in OF_OBJECTS),
        *((expression, draw_float) for expression in OF_FLOATS),
    ],
)
def test_an_expression_prints_as_in_python(renderers, expression, draw_one):
    server, tokenizer = renderers
    draw = random.Random(expression)
    for _ in range(60):
        value = draw_one(draw)
        variables = {"x": value, "case": EXPRESSIONS.index(expression)}
        tools = [{"type": "function", "function": {"name": "f", "parameters": {"default": value}}}]
        expected = tokenizer.apply_chat_template(conversation({"x": value}), tools, tokenize=False, **variables)
        request = {
            "messages": conversation(json.dumps({"x": value})),
            "tools": tools,
            "chat_template_kwargs": variables,
        }
        assert tokenizer.decode(server.post("/tokenize", request)["tokens"]) == expected, value
