"""Sets reports of outside.py side by side, as Markdown. The others are compared with the first.

python benchmarks/load/side_by_side.py moebius.json vllm.json sglang.json
"""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BUSY_CLIENT = 0.7  # beyond this, a client may have held the server back
NOISY = 0.1  # the range of a row's repeats, over their median


def as_text(value: object) -> str:
    """A server's words stay words in Markdown and on a terminal."""
    return re.sub(r"([\\`*_|<>\[\]&])", r"\\\1", "".join(c if c.isprintable() else " " for c in str(value)))


class Report:
    def __init__(self, path: Path) -> None:
        data: dict[str, Any] = json.loads(path.read_text())
        self.name = as_text(data["name"])
        self.title = f"{self.name} {as_text(data['version'])}" if data["version"] else self.name
        self.settings, self.failures, self.busiest_client = data["settings"], data["failures"], data["busiest_client"]
        repeats = {as_text(row): values for row, values in data["seconds"].items()}
        self.seconds = {row: statistics.median(values) for row, values in repeats.items()}
        self.noisy = {row for row, values in repeats.items() if max(values) - min(values) > NOISY * self.seconds[row]}
        for row in [row for row, seconds in self.seconds.items() if seconds <= 0]:
            self.failures[row] = "its time was lost in the noise"
            del self.seconds[row]

    def ratios_to(self, first: "Report") -> dict[str, float]:
        return {row: self.seconds[row] / own for row, own in first.seconds.items() if row in self.seconds}


def table(reports: list[Report]) -> Iterator[str]:
    first, *others = reports
    head = ["ms", *(report.title for report in reports), *(f"{other.name} over {first.name}" for other in others)]
    yield f"| {' | '.join(head)} |"
    yield "|---" * len(head) + "|"
    ratios = [other.ratios_to(first) for other in others]
    for row in dict.fromkeys(row for report in reports for row in report.seconds):
        best = min(report.seconds[row] for report in reports if row in report.seconds)
        cells = [row]
        for report in reports:
            if (seconds := report.seconds.get(row)) is None:
                cells.append("")
                continue
            figure = f"{seconds * 1e3:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"
            cells.append((f"**{figure}**" if others and seconds == best else figure) + " ~" * (row in report.noisy))
        cells += [f"{each[row]:.2f}" if row in each else "" for each in ratios]
        yield f"| {' | '.join(cells)} |"


def notes(reports: list[Report]) -> Iterator[str]:
    first, *others = reports
    for other in others:
        if ratios := other.ratios_to(first):
            mean, least = statistics.geometric_mean(ratios.values()), min(ratios.values())
            yield (
                f"{other.name} takes {mean:.2f} times as long as {first.name} in the geometric mean of {len(ratios)} "
                f"rows, and {least:.2f} times in its best."
            )
            lost = [f"{row} ({ratio:.2f})" for row, ratio in ratios.items() if ratio < 1]
            yield f"{first.name} loses to {other.name} in {'these rows: ' + '; '.join(lost) if lost else 'no row'}."
        if other.settings != first.settings:
            theirs, ours = as_text(other.settings), as_text(first.settings)
            yield f"{other.name} was timed with {theirs}, but {first.name} with {ours}."
    for report in reports:
        for case, cause in report.failures.items():
            yield f"{report.name} failed {as_text(case)}: {as_text(cause)}"
        if report.busiest_client > BUSY_CLIENT:
            yield f"A client of {report.name} was {report.busiest_client:.0%} busy. Time it again with more --clients."
    if any(report.noisy for report in reports):
        yield f"A ~ marks a median whose repeats differ by more than {NOISY:.0%}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", type=Path, nargs="+")
    reports = []
    for path in parser.parse_args().reports:
        try:
            reports.append(Report(path))
        except (OSError, ValueError, LookupError, TypeError) as error:
            sys.exit(f"error: {path} is no report of outside.py: {error!r}")
    print(*table(reports), "", *(f"- {note}" for note in notes(reports)), sep="\n")


if __name__ == "__main__":
    main()
