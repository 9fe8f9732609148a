#!/usr/bin/python3
"""Draws the manual's plot from the JSON of priority.py. It needs matplotlib.

Usage: plot_latencies.py priority.json docs/latencies.png
"""
import importlib
import json
import sys
from pathlib import Path

from tenants import percentile

PANELS = {"requests/low-training": "Beside ResNet-50 training",
          "requests/three-low-jobs": "Beside three trainers"}
CURVES = {"alone": ("Alone", "0.45"), "bare": ("Bare driver", "tab:orange"),
          "priority": ("With priorities", "tab:blue")}


def main(source: str, target: str) -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")  # by name, so that type checking does not need it
    report = json.loads(Path(source).read_text())
    rows = {row["case"]: row for row in report["rows"]}
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(9, 3.3), sharex=True, sharey=True,
                                     layout="constrained")
    for axes, (case, title) in zip(panels, PANELS.items()):
        for key, (label, colour) in CURVES.items():
            times = sorted(1e3 * seconds for seconds in rows[case]["latencies"][key])
            axes.step([times[0], *times], [100 * count / len(times) for count in range(len(times) + 1)],
                      where="post", color=colour, label=f"{label}: p99 {percentile(times, 99):.2f} ms")
        axes.set(title=title, xlabel="Latency (ms)")
        axes.legend(loc="lower right", fontsize="small")
        axes.grid(alpha=0.3)
    panels[0].set(ylabel="Requests answered (%)", xlim=(0, None))
    figure.suptitle(f"A 1 ms request every 20 ms, on an {report['gpu']}")
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
