"""Holds a results file against the targets. Needs no GPU. The exit status is 1 unless every bar is met."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .results import Suite, read
from .targets import TARGETS, VARIANT_BARS


def verdict(reached: bool, suite: Suite) -> str:
    return "no verdict" if suite.gap else "met" if reached else "SHORT"


def judge(name: str, suite: Suite) -> bool:
    """Prints each ratio of a suite. True if every result is right and every bar is met."""
    target = TARGETS[name]
    met = target.against in suite.over and not suite.wrong and not suite.gap
    for contestant, ratios in suite.over.items():
        note = " (recorded)" if contestant in suite.borrowed else ""
        if contestant == target.against:
            reached = ratios.mean >= target.bar and ratios.worst >= target.worst
            note += f" <- bar {target.bar:.2f}, worst {target.worst:.2f}: {verdict(reached, suite)}"
            note += f"; goal {target.goal:.2f}"
            met &= reached
        print(f"{name:19} vs {contestant:29} {ratios}{note}")
    for variant, ratios in suite.variants.items():
        note = ""
        if bar := VARIANT_BARS.get(variant, {}).get(name):
            note = f" <- bar {bar:.2f}: {verdict(ratios.mean >= bar, suite)}"
            met &= ratios.mean >= bar
        print(f"{name:19} {variant + ' / default':32} {ratios}{note}")
    for contestant, cases in suite.wrong.items():
        print(f"{name:19} {contestant} absent, failed or out of tolerance in {len(cases)} cases, first {cases[0]}")
    if suite.gap:
        print(f"{name:19} no verdict: {suite.gap}")
    return met


def report(path: Path, names: Sequence[str] = ()) -> int:
    device, suites = read(path)
    print(device or "no results")
    short = [name for name in names or suites if name not in suites or not judge(name, suites[name])]
    if suites:
        print(f"not met: {' '.join(short)}" if short else "every bar met")
    return int(bool(short) or not suites)


def print_markdown(path: Path) -> None:
    suites = read(path)[1]
    variants = list(dict.fromkeys(variant for suite in suites.values() for variant in suite.variants))
    heads = ["suite", "against", "cases", "geometric mean", "worst", "best", "bar", "goal", *variants]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name, suite in suites.items():
        target = TARGETS[name]
        if ratios := suite.over.get(target.against):
            figures = [f"{ratio:.2f}x" for ratio in (ratios.mean, ratios.worst, ratios.best, target.bar, target.goal)]
            figures += [f"{suite.variants[each].mean:.2f}x" if each in suite.variants else "" for each in variants]
            print(f"| `{name}` | {target.against} | {len(ratios)} | {' | '.join(figures)} |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yardstick.report", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("suites", nargs="*", help="by default, all that the file holds")
    parser.add_argument("--markdown", action="store_true", help="also print a table with a row for each suite")
    options = parser.parse_args()
    status = report(options.results, options.suites)
    if options.markdown:
        print_markdown(options.results)
    return status


if __name__ == "__main__":
    sys.exit(main())
