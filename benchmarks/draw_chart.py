"""Draws the README's chart from the tables of single fits in docs/benchmarks.md."""

import re
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
CHART_PATH = DOCS_DIRECTORY / "images" / "speed_ups.png"


def read_speed_ups(heading):
    """The speed-ups in the table under `heading`, with a row for each of its rows."""
    text = (DOCS_DIRECTORY / "benchmarks.md").read_text(encoding="utf-8")
    section = text.split(f"### {heading}")[1].split("\n#")[0]
    rows = re.findall(r"^\| `.*", section, re.MULTILINE)
    return np.array([re.findall(r"([\d.]+)x \|", row) for row in rows], float)


def draw_chart(path):
    ridge, lasso = read_speed_ups("Real tables").T
    (tuned,) = read_speed_ups("Bundled and simulated").T
    series = {
        f"{len(ridge)} real tables, ridge": ridge,
        f"{len(lasso)} real tables, lasso": lasso,
        f"{len(tuned)} workloads like\nthose used in tuning": tuned,
    }
    figure = Figure((7.6, 3.1), layout="constrained")
    ax = figure.subplots()
    for position, speed_ups in enumerate(series.values()):
        offsets = np.resize([0, -0.09, 0.09], len(speed_ups))  # separates nearly equal values
        points = ax.scatter(np.sort(speed_ups), position + offsets, 28, "C0", alpha=0.7, lw=0)
        mean, worst = geometric_mean(speed_ups), speed_ups.min()
        mean_line = ax.vlines(mean, position - 0.22, position + 0.22, "k")
        ax.text(mean, position - 0.27, f"{mean:.1f}x", ha="center", weight="bold")
        ax.text(worst / 1.05, position, f"worst\n{worst:g}x", ha="right", va="center", color="C3")
    ax.axvline(1, color="0.3", linestyle="--", linewidth=1)
    ax.set(xscale="log", xlim=(0.5, 12), ylim=(len(series) - 0.5, -0.65))
    ax.set_xlabel("Speed-up over the fastest other solver, at equal accuracy")
    ax.set_xticks(ticks := [0.5, 1, 2, 3, 5, 10], [f"{tick}x" for tick in ticks])
    ax.set_yticks(range(len(series)), list(series))
    ax.minorticks_off()
    ax.spines[["top", "right"]].set_visible(False)
    labels = "one workload", "geometric mean"
    figure.legend((points, mean_line), labels, loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    draw_chart(CHART_PATH)
