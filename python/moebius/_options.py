"""LLM's keywords, for the table of options that it shares with `moebius serve`."""

import json
from collections.abc import Mapping


def as_keywords(options: Mapping[str, object]) -> list[tuple[str, bool | str]]:
    """None leaves an option at its default."""
    return [(name, option_value(value)) for name, value in options.items() if value is not None]


def option_value(value: object) -> bool | str:
    if isinstance(value, bool):
        return value
    return json.dumps(value) if isinstance(value, Mapping) else str(value).removeprefix("torch.")
