"""Draws the reward curves of runs of train.py. Usage: plot.py OUT.png RUN_FOLDER..."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def plot(png: Path, runs: list[Path]) -> None:
    figure = Figure(figsize=(7, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for run in runs:
        record = json.loads((run / "run.json").read_text())
        steps = record["steps"]
        kills = [(step["step"], step["reward"]) for step in steps if step["worker_killed"]]
        points = [(step["step"], step["reward"]) for step in steps]
        label = "With --kill-worker" if kills else "Undisturbed"
        if record.get("multi_turn"):
            label = f"With {record['credit']} credit" if record["credit"] else "Plain GRPO"
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=label)
        if kills:
            axes.scatter(
                *zip(*kills, strict=True), marker="x", s=90, color="black", label="Worker killed", zorder=3
            )
    axes.set(xlabel="Step", ylabel="Mean reward of the step's trials", ylim=(-0.04, 1.04))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(png)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    plot(Path(sys.argv[1]), [Path(run) for run in sys.argv[2:]])
