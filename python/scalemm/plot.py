"""Draws the results of scalemm-bench: ``python -m scalemm.plot results.csv``."""

from __future__ import annotations

import argparse
import csv
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__: list[str] = []

OURS = "scalemm"
RATES = ("median_time", "tflops", "tb_per_sec")
CASE_COLUMNS = ("routine", "batch_size", "group_size", "m", "n", "k", "case_tag")
BARS_PER_COLUMN = 48


@dataclass(frozen=True)
class Result:
    """One row of the results file."""

    case: tuple[str, ...]
    backend: str
    milliseconds: float
    tflops: float
    tb_per_sec: float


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


def read_results(path: Path) -> list[Result]:
    """Reads the rows that describe a GEMM. Raises ValueError, naming the line, for a file that is not results."""
    results = []
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        rows = csv.DictReader(file, restval="")
        if missing := [name for name in ("backend", "m", "n", "k", *RATES) if name not in (rows.fieldnames or ())]:
            raise ValueError(f"line 1 lacks the comma-separated columns {', '.join(missing)}")
        for row in rows:
            if row["m"] in ("", "m"):  # Not a GEMM, or the header of a file that was joined on.
                continue
            try:
                rates = [positive(row[name]) for name in RATES]
            except ValueError:
                values = ", ".join(f"{name} is {row[name]!r}" for name in RATES)
                raise ValueError(f"line {rows.line_num}: {values}, but each must be a positive number") from None
            results.append(Result(tuple(row.get(name, "") for name in CASE_COLUMNS), row["backend"], *rates))
    if not results:
        raise ValueError("it holds no results")
    return results


def case_label(case: tuple[str, ...], with_routine: bool) -> str:
    """A short name, such as "bmm_fp8  4 of 16x256x512"."""
    routine, batch, groups, m, n, k, tag = case
    shape = f"{batch or groups} of {m}x{n}x{k}" if batch or groups else f"{m}x{n}x{k}"
    return "  ".join(filter(None, (tag[:24] if tag != "None" else "", routine if with_routine else "", shape)))


def speed_ups(results: Sequence[Result]) -> list[Bar]:
    """Compares each other back end with scalemm on the same case: the nearest such row above it, or else any."""
    ours = {result.case: result for result in results if result.backend == OURS}
    with_routine = len({result.case[0] for result in results}) > 1
    bars = []
    for result in results:
        if result.backend == OURS:
            ours[result.case] = result
        elif result.case in ours:
            ratio = result.milliseconds / ours[result.case].milliseconds
            bars.append(Bar(case_label(result.case, with_routine), result.backend, ratio))
    return bars


def colours_of(results: Sequence[Result]) -> dict[str, str]:
    """A colour for each back end, the same in both pictures."""
    backends = dict.fromkeys([OURS, *(result.backend for result in results)])
    return {backend: f"C{index}" for index, backend in enumerate(backends)}


def draw_bars(axes: Axes, bars: Sequence[Bar], colours: dict[str, str]) -> None:
    """Draws one column of bars."""
    drawn = axes.barh(range(len(bars)), [bar.speed_up for bar in bars], color=[colours[bar.backend] for bar in bars])
    axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8, bbox={"color": "white", "pad": 0.5})
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars], fontsize=8, parse_math=False)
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
    figure = Figure(figsize=(3 + 5 * columns, min(2 + 0.2 * height, 200)), layout="constrained")
    figure.suptitle("Speed-up of scalemm, by m x n x k (above 1, scalemm is faster)")
    for index, axes in enumerate(figure.subplots(1, columns, sharex=True, squeeze=False)[0]):
        draw_bars(axes, bars[index * height : (index + 1) * height], colours)
        axes.set_ylim(height - 0.4, -0.6)
    keys = []
    for backend, colour in colours.items():
        if logarithms := [math.log(bar.speed_up) for bar in bars if bar.backend == backend]:
            mean = math.exp(sum(logarithms) / len(logarithms))
            keys.append(Patch(color=colour, label=f"over {backend}: geometric mean {mean:.2f}"))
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

    figure = Figure(figsize=(8, 5.5), layout="constrained")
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
            axes.scatter(xs, ys, color=colour, marker="o" if backend == OURS else "x", alpha=0.75, label=backend)
    axes.set(title="Roofline", xlabel="operations per byte", ylabel="TFLOPS")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command."""
    parser = argparse.ArgumentParser(prog="python -m scalemm.plot", description="Draws the results of scalemm-bench.")
    parser.add_argument("results", type=Path, help="a CSV file from --output_path")
    parser.add_argument("--output_dir", type=Path, help="where the pictures go (beside the results)")
    parser.add_argument("--format", choices=("png", "svg", "pdf"), default="png")
    parser.add_argument("--peak_tflops", type=positive, help="the roof's height; scalemm-bench --info has the peaks")
    parser.add_argument("--peak_tb_per_sec", type=positive, help="the roof's slope")
    args = parser.parse_args(argv)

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
            figure.savefig(path, dpi=130)
            print(f"Wrote {path}")
    except ModuleNotFoundError as error:
        sys.exit(f"{error}; install it with: pip install matplotlib")
    except OSError as error:
        sys.exit(str(error))
    except (ValueError, csv.Error) as error:
        sys.exit(f"cannot draw {args.results}: {error}")


if __name__ == "__main__":
    main()
