"""Draws docs/serving.svg from results files, and prints the README's table and puts it in. Needs no GPU."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from scalemm._charts import save

from .cases import LOADS
from .results import Cases, read, setting, table

ROOT = Path(__file__).resolve().parents[2]
TABLE = re.compile(r"(?<=<!-- begin serving -->\n).*(?=<!-- end serving -->)", re.DOTALL)
COLOURS = ("#a9c8e4", "#6a9fcd", "#2d6399", "#e0913a")
BAR = 0.21


def draw(cases: Cases) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, models = figure.subplots(), list(dict.fromkeys(model for model, _ in cases))
    for index, (load, colour) in enumerate(zip(LOADS, COLOURS, strict=True)):
        heights = {place: cases[model, load].speed_up for place, model in enumerate(models) if (model, load) in cases}
        places = [place + (index - (len(LOADS) - 1) / 2) * BAR for place in heights]
        bars = axes.bar(places, list(heights.values()), BAR, color=colour, label=load)
        axes.bar_label(bars, fmt="{:.2f}", fontsize=7.5, padding=1, bbox={"color": "white", "pad": 0})
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(models)), models, fontsize=9)
    axes.set_ylabel("above 1, scalemm is faster", fontsize=9)
    axes.set_title(f"Speed-up of whole models over stock {setting(cases)}", fontsize=11)
    axes.margins(x=0.02, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(LOADS), frameon=False, fontsize=8.5)
    return figure


def publish(results: Sequence[Path], root: Path) -> None:
    if not (cases := read(results)):
        raise SystemExit("no file has a case in both engines")
    page, text = root / "README.md", table(cases)
    print(text, end="")
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # Text stays text, which keeps the file small.
        save(draw(cases), root / "docs" / "serving.svg", "svg")
    if not TABLE.search(before := page.read_text()):
        raise SystemExit(f"{page} lacks the lines <!-- begin serving --> and <!-- end serving -->")
    page.write_text(TABLE.sub(lambda _: text, before))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve.publish", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    publish(parser.parse_args().results, ROOT)
