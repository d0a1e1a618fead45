"""Draws docs/speed.svg from results files, and prints the table of docs/performance.md and puts it in. Needs no GPU."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from scalemm._charts import save

from .results import Outcome, Ratios, read
from .suites import SUITES
from .targets import BEST_PEER, PLAIN, PREDECODED, TARGETS

DOCS = Path(__file__).resolve().parents[2] / "docs"
TABLE = re.compile(r"(?<=<!-- begin suites -->\n).*(?=<!-- end suites -->)", re.DOTALL)
# The colour and the caption of each baseline.
BASELINES = {
    BEST_PEER: ("#3a76af", "the fastest peer"),
    PREDECODED: ("#e0913a", "cuBLAS on bf16"),
    PLAIN: ("#8c8c8c", "its own plain product"),
}
# By the start of a contestant's name. Any other peer is made of PyTorch's calls.
LIBRARIES = {
    f"peer:{name.lower()}": name for name in ("cuBLASLt", "CUTLASS", "DeepGEMM", "Humming", "Machete", "Marlin")
}
LIBRARIES |= {"peer:vllm": "vLLM's Triton", "peer:triton": "triton_kernels"}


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
    keys = [Patch(color=colour, label=f"over {text}") for name, (colour, text) in BASELINES.items() if name in used]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False, fontsize=8.5)
    return figure


def baseline_of(name: str, outcome: Outcome) -> str:
    if TARGETS[name].against != BEST_PEER:
        return BASELINES[TARGETS[name].against][1]
    peers = [peer.partition("-")[0] for peer in outcome.over if peer.startswith("peer:")]
    return ", ".join(sorted({LIBRARIES.get(peer, "PyTorch") for peer in peers}, key=str.lower))


def table(device: str, bars: dict[str, Ratios], outcomes: dict[str, Outcome]) -> str:
    """Whatever keeps a suite from being a whole, right run beside all its peers is noted below."""
    lines = [f"| suite | work | over | cases | mean, {device} | worst | best |", "|---" * 7 + "|"]
    caveats: dict[str, list[str]] = {}
    for name, ratios in bars.items():
        outcome = outcomes[name]
        figures = " | ".join(f"{ratio:.2f}x" for ratio in (ratios.mean, ratios.worst, ratios.best))
        lines.append(f"| `{name}` | {SUITES[name].work} | {baseline_of(name, outcome)} | {len(ratios)} | {figures} |")
        failed = [f"scalemm failed in {len(outcome.wrong['scalemm'])} cases"] if "scalemm" in outcome.wrong else []
        for caveat in outcome.gaps + failed:
            caveats.setdefault(caveat, []).append(f"`{name}`")
    for caveat, names in caveats.items():
        lines += ["", f"In {'every suite' if len(names) == len(bars) else ', '.join(names)}, {caveat}."]
    return "\n".join(lines) + "\n"


def publish(results: Sequence[Path], docs: Path) -> None:
    device, outcomes = read(results)
    bars = {
        name: outcome.over[baseline]
        for baseline in BASELINES
        for name, outcome in outcomes.items()
        if TARGETS[name].against == baseline and baseline in outcome.over
    }
    if not bars:
        raise SystemExit("the files have no right result of scalemm's beside its baseline's")
    page, text = docs / "performance.md", table(device, bars, outcomes)
    page.write_text(TABLE.sub(lambda _: text, page.read_text()))
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # Text stays text, which keeps the file small.
        save(draw(device, bars), docs / "speed.svg", "svg")
    print(text, end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yardstick.publish", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    publish(parser.parse_args().results, DOCS)
