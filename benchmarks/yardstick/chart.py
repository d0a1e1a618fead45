"""Draws each suite's speed-up from a results file. Needs matplotlib, but no GPU."""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from .results import Ratios, read
from .targets import BEST_PEER, PREDECODED, TARGETS

# The colour and the caption of each baseline.
BASELINES = {
    BEST_PEER: ("#3a76af", "over the fastest of DeepGEMM, cuBLASLt and PyTorch"),
    PREDECODED: ("#e0913a", "over cuBLAS on operands already in bf16"),
}
# Text stays text, which keeps an SVG small, and the same results give the same file.
SVG_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "scalemm"}


def draw(device: str, bars: dict[str, Ratios]) -> Figure:
    figure = Figure(figsize=(8, 1.5 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    right = max(ratios.best for ratios in bars.values()) * 1.03
    for place, (name, ratios) in enumerate(bars.items()):
        axes.barh(place, ratios.mean, height=0.7, color=BASELINES[TARGETS[name].against][0])
        axes.plot([ratios.worst, ratios.best], [place, place], color="#333333", linewidth=0.8, marker="|", markersize=4)
        axes.text(right, place, f"{ratios.mean:.2f}x", va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(bars)), list(bars), fontsize=9)
    axes.set(xlim=(0, right), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlabel("geometric mean of a suite, and the range of its cases; above 1, scalemm is faster", fontsize=9)
    axes.set_title(f"Speed-up of scalemm: {device}", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    used = {TARGETS[name].against for name in bars}
    keys = [Patch(color=colour, label=caption) for name, (colour, caption) in BASELINES.items() if name in used]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False, fontsize=8.5)
    return figure


def write_chart(results: Path, picture: Path) -> None:
    device, suites = read(results)
    bars = {
        name: suites[name].over[target.against]
        for baseline in BASELINES
        for name, target in TARGETS.items()
        if target.against == baseline and name in suites and baseline in suites[name].over
    }
    if not bars:
        raise SystemExit(f"{results} has no right result of scalemm's beside a peer's")
    with matplotlib.rc_context(SVG_SETTINGS):
        draw(device, bars).savefig(picture, dpi=110, metadata={"Date": None} if picture.suffix == ".svg" else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yardstick.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    write_chart(**vars(parser.parse_args()))
