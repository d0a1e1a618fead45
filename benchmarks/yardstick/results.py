"""Results files, read as ratios of speeds. Needs no GPU."""

import csv
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .suites import SUITES, Suite, label
from .targets import BEST_PEER

COLUMNS = ("device", "suite", "case", "contestant", "us", "tflops", "tb_per_s", "error", "ok")


class Row(NamedTuple):
    microseconds: float
    is_right: bool
    file: Path


Cases = dict[str, dict[str, Row]]  # By case, then by contestant.


class Ratios(dict[str, float]):
    """A ratio of speeds for each case."""

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.values())

    @property
    def worst(self) -> float:
        return min(self.values())

    @property
    def best(self) -> float:
        return max(self.values())

    def __str__(self) -> str:
        return f"{self.mean:5.2f}x, worst {self.worst:.2f}x at {min(self, key=self.__getitem__)}"


class Outcome(NamedTuple):
    over: dict[str, Ratios]  # Our speed over each other contestant's.
    variants: dict[str, Ratios]  # Our speed under other options, over our speed by default.
    wrong: dict[str, list[str]]  # For each of our contestants, the cases in which it is absent or out of tolerance.
    gaps: list[str]  # Why the results cannot be held against a bar, if they cannot.


def _names(cases: Cases, prefix: str) -> set[str]:
    return {name for rows in cases.values() for name in rows if name.startswith(prefix)}


def _gaps(suite: Suite, cases: Cases) -> list[str]:
    gaps = []
    if absent := set(map(label, suite.cases)) - cases.keys():
        gaps.append(f"only {len(suite.cases) - len(absent)} of {len(suite.cases)} cases ran")
    if absent := {f"peer:{name}" for name in suite.peers} - _names(cases, "peer:"):
        gaps.append(f"{' and '.join(sorted(absent))} did not run")
    elif suite.peers and (alone := sum(not _names({case: rows}, "peer:") for case, rows in cases.items())):
        gaps.append(f"no peer ran in {alone} cases")
    if any(len({row.file for row in rows.values()}) > 1 for rows in cases.values()):
        gaps.append("some times are from another run")
    return gaps


def _compare(suite: Suite, cases: Cases) -> Outcome:
    outcome = Outcome(defaultdict(Ratios), defaultdict(Ratios), defaultdict(list), _gaps(suite, cases))
    ours = sorted({"scalemm"} | _names(cases, "scalemm:"))
    for case, rows in cases.items():
        right = [name for name in ours if name in rows and rows[name].is_right]
        for name in set(ours) - set(right):
            outcome.wrong[name].append(case)
        if "scalemm" not in right:
            continue
        times = {name: row.microseconds for name, row in rows.items()}
        if peers := [us for name, us in times.items() if name.startswith("peer:")]:
            times[BEST_PEER] = min(peers)
        for name, us in times.items():
            if name not in ours:
                outcome.over[name][case] = us / times["scalemm"]
            elif name in right and name != "scalemm":
                outcome.variants[name][case] = times["scalemm"] / us
    return outcome


def read(paths: Sequence[Path]) -> tuple[str, dict[str, Outcome]]:
    """The card's name, and each of our suites that the files hold. A later row replaces an earlier one of its name."""
    devices = set()
    found: dict[str, Cases] = defaultdict(lambda: defaultdict(dict))
    for path in paths:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = csv.DictReader(file)
            if missing := [name for name in COLUMNS if name not in (rows.fieldnames or ())]:
                raise SystemExit(f"{path} lacks the columns {', '.join(missing)}")
            for row in rows:
                devices.add(row["device"])
                found[row["suite"]][row["case"]][row["contestant"]] = Row(float(row["us"]), row["ok"] == "1", path)
    if len(devices) != 1:
        raise SystemExit(f"the results must be of one card, but are of {' and '.join(sorted(devices)) or 'none'}")
    return devices.pop(), {name: _compare(suite, found[name]) for name, suite in SUITES.items() if name in found}
