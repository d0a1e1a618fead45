"""Results files, as speed-ups over stock vLLM. Needs no GPU."""

import csv
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from .cases import ENGINES, LOADS, MODELS

COLUMNS = ("device", "vllm", "model", "load", "engine", "ms", "weights_gib")


class Case(NamedTuple):
    stock: dict[str, str]
    scalemm: dict[str, str]

    def ours_over_stock(self, column: str) -> float:
        return float(self.scalemm[column]) / float(self.stock[column])

    @property
    def speed_up(self) -> float:
        return 1 / self.ours_over_stock("ms")


Cases = dict[tuple[str, str], Case]  # By model and load.


def read(paths: Sequence[Path]) -> Cases:
    """The cases that have both engines in one file. A later file replaces an earlier one's."""
    cases = {}
    for path in paths:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file)
            if missing := [name for name in COLUMNS if name not in (reader.fieldnames or ())]:
                raise SystemExit(f"{path} lacks the columns {', '.join(missing)}")
            rows = {(row["model"], row["load"], row["engine"]): row for row in reader}
        for model, load, _ in rows:
            if all(pair := [rows.get((model, load, engine)) for engine in ENGINES]):
                cases[model, load] = Case(*pair)
    return {(model, load): cases[model, load] for model in MODELS for load in LOADS if (model, load) in cases}


def setting(cases: Cases) -> str:
    found = {f"vLLM {row['vllm']}, {row['device']}" for case in cases.values() for row in case}
    if len(found) != 1:
        raise SystemExit(f"the results must be of one card and release, but are of {' and '.join(sorted(found))}")
    return found.pop()


def table(cases: Cases) -> str:
    lines = [f"| model | {' | '.join(LOADS)} | weights' memory |", "|---" * (len(LOADS) + 2) + "|"]
    for model, some in {model: case for (model, _), case in cases.items()}.items():
        row = [cases.get((model, load)) for load in LOADS]
        cells = [f"{case.speed_up:.2f}x ({float(case.scalemm['ms']):.2f} ms)" if case else "not run" for case in row]
        lines.append(f"| `{model}` | {' | '.join(cells)} | {some.ours_over_stock('weights_gib') - 1:+.1%} |")
    speed_ups, whole = [case.speed_up for case in cases.values()], len(MODELS) * len(LOADS)
    count = f"{len(cases)} cases" if len(cases) == whole else f"the {len(cases)} of {whole} cases that ran"
    lines += [
        "",
        f"Speed-up over stock {setting(cases)}, and the time of a step with scalemm. The geometric mean of",
        f"{count} is {geometric_mean(speed_ups):.2f}x, and the worst is {min(speed_ups):.2f}x.",
    ]
    return "\n".join(lines) + "\n"
