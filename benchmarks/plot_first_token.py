"""Draws the README's plot from the figures of `benchmarks.serving tiers`. It needs `pip install matplotlib`.

python -m benchmarks.plot_first_token docs/serving.json docs/first-token.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullFormatter, StrMethodFormatter

LINES = {
    "recompute": ("Recomputed", "#555555"),
    "disk": ("From kvd's disk", "#d55e00"),
    "ram": ("From kvd's RAM", "#0072b2"),
    "gpu": ("From the GPU's cache", "#009e73"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    figures = json.loads(arguments.figures.read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "first-token"})
    _, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for tier, (label, colour) in LINES.items():
        rows = [row for row in figures["first_token"] if row["tier"] == tier]
        lengths, times_ms = [row["prompt_tokens"] for row in rows], [row["first_token_ms"] for row in rows]
        axes.loglog(lengths, times_ms, "o-", color=colour)
        note = f"  {label}: {times_ms[-1]:,.0f} ms"
        axes.annotate(note, (lengths[-1], times_ms[-1]), color=colour, va="center")
    axes.set_xticks(lengths)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="Prompt tokens", ylabel="First token (ms)")
    axes.set_title(f"Qwen3.5-27B's shape with random weights, {figures['gpu']}", loc="left", fontsize=10)
    plt.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
