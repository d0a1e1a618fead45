"""What the charts of `scalemm.plot` and `scalemm compare` share. Importing it needs no matplotlib."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")
LABEL_POINTS = 6.5
_ROWS = sorted(range(-14, 14), key=lambda row: abs(row + 0.9))  # Lines above a point, nearest first.
_UNDATED: dict[str, dict[str, None]] = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def plain_text(text: str, longest: int = 40) -> str:
    """A user's text as one short line that matplotlib draws as it is, and that XML can hold."""
    line = "".join(letter if letter.isprintable() else "\ufffd" for letter in " ".join(text.split()))
    if len(line) > longest:
        line = f"{line[: longest // 2]}\u2026{line[-(longest // 2) :]}"
    return line.replace("$", r"\$")


def label_points(axes: Axes, labels: Iterable[tuple[float, float, str]]) -> None:
    """Writes each text near its point, clear of other labels. One that finds no room is left out."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.transforms import Bbox

    figure = axes.get_figure(root=True)
    assert figure is not None
    FigureCanvasAgg(figure)  # It keeps one renderer for all the measuring.
    figure.draw_without_rendering()
    labels = list(labels)
    points = axes.transData.transform([(x, y) for x, y, _ in labels])
    taken = [Bbox.from_bounds(left - 3, bottom - 3, 6, 6) for left, bottom in points]
    if legend := axes.get_legend():
        taken.append(legend.get_window_extent())
    pixels = figure.dpi / 72
    write = partial(axes.annotate, textcoords="offset points", fontsize=LABEL_POINTS, va="bottom", in_layout=False)
    for (x, y, text), (left, bottom) in zip(labels, points, strict=True):
        trial = write(text, (x, y), (0, 0))
        width, height = trial.get_window_extent().padded(0.5).size
        trial.remove()
        for row, shift in itertools.product(_ROWS, (6, -6 - width)):
            box = Bbox.from_bounds(left + shift, bottom + row * height, width, height)
            if axes.bbox.contains(*box.p0) and axes.bbox.contains(*box.p1) and not box.count_overlaps(taken):
                taken.append(box)
                leader = {"arrowstyle": "-", "color": "0.7", "lw": 0.5, "shrinkA": 0, "relpos": (int(shift < 0), 0.5)}
                write(text, (x, y), (shift / pixels, row * height / pixels), arrowprops=leader)
                break


def save(figure: Figure, target: Path | IO[bytes], format: str) -> None:
    """The same figure gives the same bytes."""
    import matplotlib

    with matplotlib.rc_context({"svg.hashsalt": "scalemm"}):
        figure.savefig(target, format=format, dpi=130, metadata=_UNDATED[format])
