"""Draws the file that `python -m benchmarks.compare --json` wrote as an SVG bar chart."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PRODUCT_COLOUR, PEER_COLOUR = "#1f6feb", "#9aa4af"
# Text stays text and ids are fixed, so that the file is small and diffs cleanly.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "benchmarks", "font.size": 9}


def draw_workload(axes, name, result):
    rows = [row for row in result["rows"] if row.get("speed")]
    names = [row["contender"] + ("*" if row["extrapolated"] else "") for row in rows]
    colours = [PRODUCT_COLOUR if label.startswith("pipeline") else PEER_COLOUR for label in names]
    bars = axes.barh(names, [row["speed"] for row in rows], color=colours)
    axes.bar_label(
        bars, [f"{row['speed']:.2f}× ({row['seconds']:.1f} s)" for row in rows], padding=3
    )
    axes.set_title(f"{name}: {result['records']:,} records", loc="left", fontweight="bold")
    axes.invert_yaxis()
    axes.margins(x=0.4)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results):
    workloads = results["workloads"]
    columns = min(2, len(workloads))
    rows = -(-len(workloads) // columns)
    figure = Figure(figsize=(4.2 * columns, 2.3 * rows + 0.5), layout="constrained")
    for position, (name, result) in enumerate(workloads.items(), start=1):
        draw_workload(figure.add_subplot(rows, columns, position), name, result)
    figure.supxlabel(
        f"Speed against the best tuned peer, on {results['machine']['cores']} cores.\n"
        "Longer is faster. * Extrapolated from part of the input.",
        fontsize="small",
    )
    return figure


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS.json")
    parser.add_argument("chart", type=Path, metavar="CHART.svg")
    arguments = parser.parse_args()
    with matplotlib.rc_context(STYLE):
        figure = draw(json.loads(arguments.results.read_text()))
        figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
