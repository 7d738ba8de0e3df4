"""Draws the reports of `moebius bench sweep|rollout|trace|switch --json`, each as an SVG file of the same name.

python benchmarks/reports/figures.py sweep.json switch.json --out docs/figures
"""

import argparse
import json
import re
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

Row = dict[str, Any]

# The rows of a report that a line or a bar is drawn for keep one colour in every figure.
COLOURS = {
    "tp": "#0072b2",
    "ep": "#e69f00",
    "switching": "#009e73",
    "interactive": "#cc79a7",
    "rollout": "#56b4e9",
    "adaptive": "#d55e00",
    "direct": "#009e73",
    "rolling": "#009e73",
    "double-buffered": "#555555",
    "staged": "#aaaaaa",
    "paused": "#aaaaaa",
}
PHASE_COLOURS = {"host": "#d55e00", "weights": "#0072b2", "KV": "#e69f00"}
PANEL_INCHES = (4.2, 3.2)


def grouped(rows: list[Row], key: str) -> dict[Any, list[Row]]:
    return {value: [row for row in rows if row[key] == value] for value in dict.fromkeys(row[key] for row in rows)}


def column(rows: list[Row], key: str, scale: float = 1.0) -> list[float]:
    """A case that was skipped leaves a gap."""
    return [float("nan") if row.get(key) is None else row[key] * scale for row in rows]


def panels(figure: Figure, count: int) -> list[Any]:
    figure.set_size_inches(PANEL_INCHES[0] * max(count, 2), PANEL_INCHES[1])
    return list(figure.subplots(1, count, squeeze=False)[0])


def draw_line(axes: Any, name: str, x: list[float], y: list[float], marker: str = "") -> None:
    # A switching engine lies on a static one, which must still show.
    style = "-" if name in ("tp", "ep", "direct") else "--"
    axes.plot(x, y, style, marker=marker, color=COLOURS[name], label=name)


def draw_sweep(figure: Figure, report: Row) -> None:
    by_graphs = grouped(report["cases"], "graphs")
    for axes, (graphs, cases) in zip(panels(figure, len(by_graphs)), by_graphs.items(), strict=True):
        for system, rows in grouped(cases, "system").items():
            draw_line(axes, system, column(rows, "requests"), column(rows, "seconds", 1e3), ".")
        axes.set(title=f"Decoding, graphs {graphs}", xlabel="Requests", ylabel="Step, ms")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:,.0f}")


def draw_rollout(figure: Figure, report: Row) -> None:
    by_tail = grouped(report["cases"], "p99_reply_tokens")
    *timelines, totals = panels(figure, len(by_tail) + 1)
    for place, (axes, (tail, cases)) in enumerate(zip(timelines, by_tail.items(), strict=True)):
        for index, case in enumerate(cases):
            draw_line(axes, case["system"], column(case["timeline"], "seconds"), column(case["timeline"], "load"))
            width = 0.8 / len(cases)
            totals.bar(place - 0.4 + (index + 0.5) * width, case["seconds"], width, color=COLOURS[case["system"]])
        axes.set(title=f"p99 of {tail:,} tokens x {report['scale']:g}", xlabel="Seconds", ylabel="Requests open")
    totals.set_xticks(range(len(by_tail)), [f"{tail:,}" for tail in by_tail])
    totals.set(title="The whole rollout", xlabel="p99 of reply length", ylabel="Seconds")


def draw_trace(figure: Figure, report: Row) -> None:
    measures = [
        ("highest_load", 1.0, "Requests open"),
        ("mean_first_token_seconds", 1e3, "Time to first token, ms"),
        ("mean_gap_seconds", 1e3, "Time a token, ms"),
        ("longest_gap_seconds", 1e3, "Longest gap, ms"),
    ]
    for axes, (key, scale, title) in zip(panels(figure, len(measures)), measures, strict=True):
        for case in report["cases"]:
            middles = [(index + 0.5) * report["bin_seconds"] for index in range(len(case["bins"]))]
            draw_line(axes, case["system"], middles, column(case["bins"], key, scale))
        axes.set(title=title, xlabel="Seconds")
        if key == "longest_gap_seconds":  # a preemption's is hundreds of steps
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:,g}")
            axes.yaxis.set_minor_formatter(NullFormatter())


def draw_phases(axes: Any, report: Row) -> None:
    fullest = max(column(report["phases"], "occupancy"))
    rows = list(
        {(row["transfer"], row["to"]): row for row in sorted(report["phases"], key=itemgetter("occupancy"))}.values()
    )
    labels = [f"{row['transfer']} to {row['to'].upper()}" for row in rows]
    ends = [0.0] * len(rows)
    for phase, colour in PHASE_COLOURS.items():
        lengths = column(rows, f"{phase.lower()}_seconds", 1e3)
        bars = axes.barh(labels, lengths, left=ends, color=colour, label=phase)
        ends = [end + length for end, length in zip(ends, lengths, strict=True)]
    axes.bar_label(bars, [f"{end:.0f}" for end in ends], padding=2)
    others = [1e3 * report["capture_seconds"], 1e3 * report["restart_seconds"]]
    axes.bar_label(axes.barh(["graph recapture", "restart"], others, color=COLOURS["staged"]), fmt="{:.0f}", padding=2)
    axes.legend(frameon=False)
    axes.set(title=f"By phase, cache {fullest:.0%} full", xlabel="ms")


def draw_switch(figure: Figure, report: Row) -> None:
    *directions, by_phase, gaps = panels(figure, 4)
    draw_phases(by_phase, report)
    for axes, (to, phases) in zip(directions, grouped(report["phases"], "to").items(), strict=True):
        for transfer, rows in grouped(phases, "transfer").items():
            totals = [1e3 * (row["host_seconds"] + row["weights_seconds"] + row["kv_seconds"]) for row in rows]
            draw_line(axes, transfer, column(rows, "occupancy", 100), totals, ".")
        axes.set(title=f"A paused switch to {to.upper()}", xlabel="KV cache in use, %", ylabel="ms")
    rows = report["gaps"]
    labels = [f"{row['mode']}\nto {row['to'].upper()}" for row in rows]
    bars = gaps.bar(labels, column(rows, "gap_over_step"), color=[COLOURS[row["mode"]] for row in rows])
    gaps.bar_label(bars, fmt="{:.2f}")
    gaps.set(title="Longest gap between tokens", ylabel="Ordinary steps", ymargin=0.1)


DRAWERS: dict[str, Callable[[Figure, Row], None]] = {
    "sweep": draw_sweep,
    "rollout": draw_rollout,
    "trace": draw_trace,
    "switch": draw_switch,
}


def draw(report: Row) -> Figure:
    figure = Figure(layout="constrained")
    DRAWERS[report["benchmark"]](figure, report)
    for axes in figure.axes:
        if axes.lines and axes.get_yscale() == "linear":
            axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False)
    caption = f"{Path(report['model']).name}, {report['layers']} layers; {report['hardware']}"
    if (counts := re.match(r"(\d+) ranks on (\d+) x ", report["hardware"])) and int(counts[1]) > int(counts[2]):
        caption += "\nRanks on one card share its memory, and have no NVLink"
    figure.supxlabel(caption, fontsize="small", parse_math=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder to write to")
    arguments = parser.parse_args()
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "moebius"})  # the same report, the same file
    arguments.out.mkdir(parents=True, exist_ok=True)
    for path in arguments.reports:
        try:
            figure = draw(json.loads(path.read_bytes()))
        except (OSError, ValueError, KeyError) as error:
            parser.error(f"{path} is not a report of `moebius bench {'|'.join(DRAWERS)} --json`: {error!r}")
        figure.savefig(arguments.out / f"{path.stem}.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
