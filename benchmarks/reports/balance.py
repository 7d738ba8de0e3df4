"""Measures how evenly a server has placed a real model's experts, on text that it had not seen by then.

    python benchmarks/reports/balance.py ibm-granite/granite-3.1-1b-a400m-instruct book.txt

The text is Python's language reference, which comes with Python, and any files given. It is cut into passages, which
are shuffled. The server gets two thirds of them, and its placement by then is judged by the routing of the rest.
"""

import argparse
import random
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "load"))
from server_process import ServerProcess

PASSAGE_CHARACTERS = 2400


def passages_of(texts: list[str]) -> list[str]:
    """Paragraphs that repeat are left out, so that no passage has been seen before."""
    text = "\n\n".join(dict.fromkeys(paragraph for text in texts for paragraph in text.split("\n\n")))
    return [text[first : first + PASSAGE_CHARACTERS] for first in range(0, len(text), PASSAGE_CHARACTERS)]


def table_after(server: ServerProcess, passages: list[str]) -> Any:
    for passage in passages:
        server.post("/generate", {"text": passage, "sampling_params": {"max_new_tokens": 1}})
    table, last = server.get("/experts"), None
    while table != last:  # an idle server finishes its swaps
        time.sleep(2)
        table, last = server.get("/experts"), table
    return table


def imbalance(tokens: list[int], owners: list[int], ranks: int) -> float:
    loads = [0] * ranks
    for count, owner in zip(tokens, owners, strict=True):
        loads[owner] += count
    return max(loads) * ranks / sum(loads)


def least_imbalance(tokens: list[int], ranks: int) -> float:
    """No placement is better: the hottest expert shares its rank, at best with the coldest."""
    ordered = sorted(tokens + [0] * (-len(tokens) % ranks))
    return max(1.0, (ordered[-1] + sum(ordered[: len(ordered) // ranks - 1])) * ranks / sum(ordered))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a folder")
    parser.add_argument("texts", type=Path, nargs="*", help="UTF-8 files")
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[2] / "build" / "moebius")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--passages", type=int, default=96)
    arguments = parser.parse_args()

    passages = passages_of([*topics.values(), *(path.read_text(encoding="utf-8") for path in arguments.texts)])
    if not 3 <= arguments.passages <= len(passages):
        parser.error(f"--passages must be from 3 to {len(passages)}, which is all that the text has")
    passages = random.Random(0).sample(passages, arguments.passages)
    split, ranks = len(passages) * 2 // 3, arguments.ranks
    flags = ["--ranks", ranks, "--layout", "ep", "--no-switching", "--max-model-len", 4096]
    with ServerProcess(arguments.binary, [arguments.model, *flags, "--no-enable-prefix-caching"]) as server:
        first = server.get("/experts")
        placed = table_after(server, passages[:split])
        last = table_after(server, passages[split:])

    print("layer  at first  balanced  no less than")
    rows = []
    for start, fitted, end in zip(first["layers"], placed["layers"], last["layers"], strict=True):
        unseen = [total - seen for total, seen in zip(end["tokens"], fitted["tokens"], strict=True)]
        rows.append(
            [*(imbalance(unseen, layer["ranks"], ranks) for layer in (start, fitted)), least_imbalance(unseen, ranks)]
        )
        print("{:5}  {:8.3f}  {:8.3f}  {:12.3f}".format(end["layer"], *rows[-1]))
    print(" mean  {:8.3f}  {:8.3f}  {:12.3f}".format(*map(statistics.fmean, zip(*rows, strict=True))))
    print(f"{placed['swaps']} swaps by then, and {last['swaps'] - placed['swaps']} afterwards")


if __name__ == "__main__":
    main()
