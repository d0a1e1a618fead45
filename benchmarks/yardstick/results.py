"""A results file, joined with the times recorded on the same card, as ratios. Needs no GPU, nor PyTorch."""

import csv
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from .targets import BEST_PEER

COLUMNS = ("device", "suite", "case", "contestant", "us", "tflops", "tb_per_s", "error", "ok")
RECORDED = Path(__file__).parent / "recorded"
COMPLETE_RUN = RECORDED / "h200.csv"  # It names every case and every peer.

Cases = dict[str, dict[str, dict[str, str]]]  # Case, then contestant, then column.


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


class Suite(NamedTuple):
    over: dict[str, Ratios]  # Our speed over each other contestant's.
    variants: dict[str, Ratios]  # Our speed under other options, over our speed by default.
    borrowed: set[str]  # Contestants with times from the record.
    wrong: dict[str, list[str]]  # For each of our contestants, the cases in which it is absent or out of tolerance.
    gap: str  # Why the results cannot be held against a bar, if they cannot.


def _load(path: Path) -> tuple[str, dict[str, Cases]]:
    device = ""
    suites: dict[str, Cases] = defaultdict(lambda: defaultdict(dict))
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            device = row["device"]
            suites[row["suite"]][row["case"]][row["contestant"]] = row
    return device, suites


def _names(cases: Cases, prefix: str = "") -> set[str]:
    return {name for rows in cases.values() for name in rows if name.startswith(prefix)}


def _gap(cases: Cases, complete: Cases) -> str:
    if complete.keys() - cases.keys():
        return f"only {len(cases.keys() & complete.keys())} of {len(complete)} cases ran"
    missing = _names(complete, "peer:") - _names(cases)
    return f"{', '.join(sorted(missing))} neither ran nor is recorded for this card" if missing else ""


def _compare(ran: Cases, recorded: Cases, complete: Cases) -> Suite:
    cases = {case: recorded.get(case, {}) | rows for case, rows in ran.items()}
    borrowed = {name for case, rows in cases.items() for name in rows.keys() - ran[case].keys()}
    suite = Suite(defaultdict(Ratios), defaultdict(Ratios), borrowed, defaultdict(list), _gap(cases, complete))
    ours = sorted({"scalemm"} | _names(cases, "scalemm:"))
    for case, rows in cases.items():
        right = [name for name in ours if rows.get(name, {}).get("ok") == "1"]
        for name in set(ours) - set(right):
            suite.wrong[name].append(case)
        if "scalemm" not in right:
            continue
        times = {name: float(row["us"]) for name, row in rows.items()}
        if peers := [us for name, us in times.items() if name.startswith("peer:")]:
            times[BEST_PEER] = min(peers)
        for name, us in times.items():
            if name not in ours:
                suite.over[name][case] = us / times["scalemm"]
            elif name in right and name != "scalemm":
                suite.variants[name][case] = times["scalemm"] / us
    return suite


def read(path: Path) -> tuple[str, dict[str, Suite]]:
    """The card's name, and each suite that the file holds."""
    device, suites = _load(path)
    records = dict(map(_load, sorted(RECORDED.glob("*.csv"))))
    recorded, complete = records.get(device, {}), _load(COMPLETE_RUN)[1]
    return device, {name: _compare(cases, recorded.get(name, {}), complete[name]) for name, cases in suites.items()}
