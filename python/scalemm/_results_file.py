"""Reads a results file of scalemm-bench, also after a spreadsheet has sorted it or saved it in its own way."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

RATES = ("median_time", "tflops", "tb_per_sec")
REQUIRED = ("backend", "m", "n", "k", *RATES)
SIZES = ("batch_size", "group_size", "m", "n", "k")
# Two rows belong to one case only if they agree in these too. Columns that a user added do not count.
SETTINGS = (
    "cutlass_variant",
    "input_dtype",
    "weight_dtype",
    "out_dtype",
    "num_tokens",
    "top_k",
    "tile_size",
    "scale_major_mode",
    "use_128x4_sf_layout",
    "no_cuda_graph",
    "mma_sm",
    "random_seed",
    "refcheck",
    "allow_output_mismatch",
    "repro_command",
)
DELIMITERS = ",;\t|"
# A number, by its decimal mark. The other mark, a space or an apostrophe may part thousands.
NUMBERS = {
    mark: re.compile(rf"\+?([1-9]\d{{0,2}}(?:[{other}\s'\u2019]\d{{3}})+|\d*)(?:[{mark}](\d*))?(e[-+]?\d+)?", re.I)
    for mark, other in (".,", ",.")
}


class Case(NamedTuple):
    tag: str
    routine: str
    sizes: tuple[int, ...]
    """In the order of SIZES, with 0 for one that the routine lacks."""
    settings: tuple[str, ...]


class Result(NamedTuple):
    """One row of the results file."""

    case: Case
    backend: str
    milliseconds: float
    tflops: float
    tb_per_sec: float


class Row(NamedTuple):
    line: int
    cells: dict[str, str]


def read_results(path: Path) -> list[Result]:
    """The rows that describe a GEMM, sorted. Raises ValueError, naming the line, for a file that is not results."""
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    # The others are titles, totals and units, or FlashInfer's results for routines that are no GEMM.
    rows = [row for row in _rows(text) if row.cells["m"] and row.cells["backend"]]
    if not rows:
        raise ValueError("it holds no results")
    mark = _decimal_mark(rows)
    return sorted(_result(row, mark) for row in rows)


def _column_names(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip(' \t\xa0\ufeff"').lower()) for cell in cells]


def _find_header(text: str) -> tuple[str, list[str]]:
    """The delimiter and the columns. A title may stand above the header, and a sort may have moved it down."""
    missing: Sequence[str] = REQUIRED
    for line in text.split("\n"):
        for delimiter in DELIMITERS:
            if delimiter in line and "backend" in line.lower():
                names = _column_names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
                missing = min(missing, [name for name in REQUIRED if name not in names], key=len)
                if not missing:
                    return delimiter, names
    raise ValueError(f"it lacks the comma-separated columns {', '.join(missing)}, or is not saved as UTF-8")


def _rows(text: str) -> Iterator[Row]:
    delimiter, names = _find_header(text)
    lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for cells in lines:
        if "backend" in "".join(cells).lower() and set(REQUIRED) <= set(_column_names(cells)):
            names = _column_names(cells)  # Files that were joined each have their own header.
            if repeated := [name for name in (*REQUIRED, *SIZES, *SETTINGS) if names.count(name) > 1]:
                raise ValueError(f"line {lines.line_num} has more than one column {repeated[0]}")
        elif any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(f"line {lines.line_num} has {len(cells)} cells, but the header has {len(names)}")
        else:
            filled = dict(zip(names, map(str.strip, cells), strict=False))
            yield Row(lines.line_num, dict.fromkeys(REQUIRED, "") | filled)


def _number(text: str, mark: str) -> float | None:
    """None unless it is a positive number."""
    if match := NUMBERS[mark].fullmatch(text.removeprefix("'")):
        whole, fraction, exponent = match.groups("")
        value = float(f"0{''.join(filter(str.isdigit, whole))}.{fraction}{exponent}")
        return value if 0 < value < math.inf else None
    return None


def _decimal_mark(rows: Sequence[Row]) -> str:
    """The mark with which most numbers can be read. A file in which both serve, with different values, is refused."""
    cells = [(row.line, name, row.cells[name]) for row in rows for name in RATES]
    point, comma = ([_number(text, mark) for *_, text in cells] for mark in ".,")
    if None not in point + comma:
        for (line, name, text), one, other in zip(cells, point, comma, strict=True):
            # The command itself writes points, and never parts thousands.
            if one != other and "," in text:
                raise ValueError(
                    f"line {line}: {name} is {text!r}, which may be {one:g} or {other:g}; save it with more decimals"
                )
    return "," if comma.count(None) < point.count(None) else "."


def _result(row: Row, mark: str) -> Result:
    def number(name: str) -> float:
        text = row.cells.get(name, "")
        value = _number(text, mark) if text or name in REQUIRED else 0
        if value is None or (name in SIZES and value % 1):
            kind = "whole number" if name in SIZES else f"number, with the decimal mark {mark!r}"
            raise ValueError(f"line {row.line}: {name} is {text!r} but must be a positive {kind}")
        return value

    def text(name: str) -> str:
        # The apostrophe keeps a spreadsheet from running the cell, and some drop it when they save.
        return re.sub(r"^'\s*(?=[-=+@])", "", row.cells.get(name, ""))

    def setting(name: str) -> str:
        value = _number(text(name), mark)
        return text(name).lower() if value is None else f"{value:.15g}"

    tag = "" if text("case_tag").lower() == "none" else text("case_tag")
    sizes = tuple(int(number(name)) for name in SIZES)
    case = Case(tag, text("routine").lower(), sizes, tuple(map(setting, SETTINGS)))
    return Result(case, text("backend").lower(), *map(number, RATES))
