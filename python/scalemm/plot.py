"""Draws the results of scalemm-bench: ``python -m scalemm.plot results.csv``."""

from __future__ import annotations

import argparse
import csv
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from scalemm._charts import FORMATS, label_points, plain_text, save
from scalemm._results_file import SETTINGS, Case, Result, read_results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__: list[str] = []

OURS = "scalemm"
BARS_PER_COLUMN = 48
MOST_POINT_LABELS = 200
REPEAT_SPREAD = 1.1
"""Times of one case that lie within this factor count as repeats of one measurement."""


@dataclass(frozen=True)
class Bar:
    """How many times faster scalemm was than `backend`."""

    label: str
    backend: str
    speed_up: float


def positive(text: str) -> float:
    """Parses a rate or a time."""
    value = float(text)
    if not 0 < value < math.inf:
        raise ValueError(text)
    return value


def setting_label(name: str, value: str) -> str:
    if value in ("true", "false"):
        return name if value == "true" else ""
    return value if name == "cutlass_variant" or not value else f"{name}={value.removeprefix('torch.')}"


def labels_of(cases: Iterable[Case]) -> dict[Case, str]:
    """Short names, such as "bmm_fp8  4 of 16x256x512", with the settings that tell apart cases of one shape."""
    namesakes = defaultdict(set)
    for case in cases:
        namesakes[case._replace(settings=())].add(case)
    with_routine = len({case.routine for case in namesakes}) > 1
    labels = {}
    for (tag, routine, (batch, groups, m, n, k), _), alike in namesakes.items():
        shape = f"{batch or groups} of {m}x{n}x{k}" if batch or groups else f"{m}x{n}x{k}"
        kinds = [len({case.settings[:end] for case in alike}) for end in range(len(SETTINGS) + 1)]
        differing = [i for i in range(len(SETTINGS)) if kinds[i + 1] > kinds[i]]
        for case in alike:
            settings = " ".join(setting_label(SETTINGS[i], case.settings[i]) for i in differing)
            parts = (tag, routine if with_routine else "", shape, settings)
            labels[case] = "  ".join(filter(None, map(plain_text, parts)))
    return labels


def speed_ups(results: Sequence[Result]) -> list[Bar]:
    """Compares each other back end with scalemm on the same case. The order of the rows plays no part."""
    times = defaultdict(list)
    for result in sorted(results):
        times[result.case, result.backend].append(result.milliseconds)
    labels = labels_of(result.case for result in results)
    bars = []
    for (case, backend), theirs in times.items():
        if backend == OURS:
            continue
        ours = times.get((case, OURS), [])
        if ours and len(ours) != len(theirs) and ours[-1] <= REPEAT_SPREAD * ours[0]:
            ours = [statistics.median(ours)] * len(theirs)
        if len(ours) == len(theirs):  # Where the columns tell no more, the fastest meets the fastest.
            bars += [Bar(labels[case], backend, their / our) for their, our in zip(theirs, ours, strict=True)]
        else:
            reason = f"{len(ours)} rows of {OURS} fit it; tell them apart with --case_tag" if ours else f"no {OURS} row"
            print(f"No speed-up over {plain_text(backend)} for {labels[case]}: {reason}.")
    return bars


def colours_of(results: Sequence[Result]) -> dict[str, str]:
    """A colour for each back end, the same in both pictures."""
    backends = dict.fromkeys([OURS, *sorted({result.backend for result in results})])
    return {backend: f"C{index}" for index, backend in enumerate(backends)}


def draw_bars(axes: Axes, bars: Sequence[Bar], colours: dict[str, str]) -> None:
    """Draws one column of bars."""
    drawn = axes.barh(range(len(bars)), [bar.speed_up for bar in bars], color=[colours[bar.backend] for bar in bars])
    axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8, bbox={"color": "white", "pad": 0.5})
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars], fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=1)
    axes.margins(x=0.15)
    axes.set_xlabel("their time / scalemm's time")
    axes.spines[["top", "right"]].set_visible(False)


def speed_up_figure(bars: Sequence[Bar], colours: dict[str, str]) -> Figure:
    """Bars of the speed-up on each case, with the geometric mean for each back end."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    columns = min(4, math.ceil(len(bars) / BARS_PER_COLUMN))
    height = math.ceil(len(bars) / columns)
    width = 4 + 0.065 * max(len(bar.label) for bar in bars)
    figure = Figure(figsize=(2.5 + width * columns, min(2 + 0.2 * height, 200)), layout="constrained")
    figure.suptitle("Speed-up of scalemm, by m x n x k (above 1, scalemm is faster)")
    for index, axes in enumerate(figure.subplots(1, columns, sharex=True, squeeze=False)[0]):
        draw_bars(axes, bars[index * height : (index + 1) * height], colours)
        axes.set_ylim(height - 0.4, -0.6)
    keys = []
    for backend, colour in colours.items():
        if ratios := [bar.speed_up for bar in bars if bar.backend == backend]:
            mean = statistics.geometric_mean(ratios)
            keys.append(Patch(color=colour, label=f"over {plain_text(backend)}: geometric mean {mean:.2f}"))
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    return figure


def roofline_figure(
    results: Sequence[Result], colours: dict[str, str], peak_tflops: float | None, peak_tb_per_sec: float | None
) -> Figure:
    """Each result against its operations per byte, under the given peaks or else the best rates measured."""
    from matplotlib.figure import Figure

    compute = peak_tflops or max(result.tflops for result in results)
    memory = peak_tb_per_sec or max(result.tb_per_sec for result in results)
    intensities = [result.tflops / result.tb_per_sec for result in results]
    ridge = compute / memory
    corners = [min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2]

    figure = Figure(figsize=(10, 7), layout="constrained")
    axes = figure.subplots()
    roof = (
        f"{memory:.3g} TB/s ({'peak' if peak_tb_per_sec else 'best measured'}), "
        f"{compute:.4g} TFLOPS ({'peak' if peak_tflops else 'best measured'})"
    )
    axes.loglog(corners, [min(compute, memory * x) for x in corners], color="black", linewidth=1, label=roof)
    for backend, colour in colours.items():
        if points := [
            (x, result.tflops) for x, result in zip(intensities, results, strict=True) if result.backend == backend
        ]:
            xs, ys = zip(*points, strict=True)
            marker = "o" if backend == OURS else "x"
            axes.scatter(xs, ys, color=colour, marker=marker, alpha=0.75, label=plain_text(backend))
    axes.set(title="Roofline", xlabel="operations per byte", ylabel="TFLOPS")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    # A case's back ends stand above one another, so one label serves them all: at our point, if there is one.
    labelled = {result.case: result for result in sorted(results, key=lambda result: result.backend == OURS)}
    labels = labels_of(labelled)
    chosen = [labelled[case] for case in sorted(labelled)][:: math.ceil(len(labelled) / MOST_POINT_LABELS)]
    label_points(axes, [(each.tflops / each.tb_per_sec, each.tflops, labels[each.case]) for each in chosen])
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command."""
    parser = argparse.ArgumentParser(prog="python -m scalemm.plot", description="Draws the results of scalemm-bench.")
    parser.add_argument("results", type=Path, help="a CSV file from --output_path")
    parser.add_argument("--output_dir", type=Path, help="where the pictures go (beside the results)")
    parser.add_argument("--format", choices=FORMATS, default="png")
    parser.add_argument("--peak_tflops", type=positive, help="the roof's height; scalemm-bench --info has the peaks")
    parser.add_argument("--peak_tb_per_sec", type=positive, help="the roof's slope")
    args = parser.parse_args(argv)

    csv.field_size_limit(1 << 20)  # A repro command that quotes a long tag is past the default.
    try:
        results = read_results(args.results)
        colours = colours_of(results)
        figures = {"roofline": roofline_figure(results, colours, args.peak_tflops, args.peak_tb_per_sec)}
        if bars := speed_ups(results):
            figures["speedup"] = speed_up_figure(bars, colours)
        else:
            print("No speed-ups to draw: no case has both scalemm and another back end (see --backends).")
        folder = args.output_dir or args.results.parent
        folder.mkdir(parents=True, exist_ok=True)
        for name, figure in figures.items():
            path = folder / f"{args.results.stem}-{name}.{args.format}"
            save(figure, path, args.format)
            print(f"Wrote {path}")
    except ModuleNotFoundError as error:
        sys.exit(f"{error}; install it with: pip install matplotlib")
    except OSError as error:
        sys.exit(str(error))
    except (ValueError, csv.Error) as error:
        sys.exit(f"cannot draw {args.results}: {error}")


if __name__ == "__main__":
    main()
