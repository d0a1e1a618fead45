"""Holds results files against the targets. Needs no GPU. The exit status is 1 unless every bar is met."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .results import Outcome, read
from .targets import TARGETS, VARIANT_BARS


def verdict(reached: bool, outcome: Outcome) -> str:
    return "no verdict" if outcome.gaps else "met" if reached else "SHORT"


def judge(name: str, outcome: Outcome) -> bool:
    """Prints each ratio of a suite. True if every result is right and every bar is met."""
    target = TARGETS[name]
    met = target.against in outcome.over and not outcome.wrong and not outcome.gaps
    for contestant, ratios in outcome.over.items():
        note = ""
        if contestant == target.against:
            reached = ratios.mean >= target.bar and ratios.worst >= target.worst
            note = f" <- bar {target.bar:.2f}, worst {target.worst:.2f}: {verdict(reached, outcome)}"
            note += f"; goal {target.goal:.2f}"
            met &= reached
        print(f"{name:19} vs {contestant:29} {ratios}{note}")
    for variant, ratios in outcome.variants.items():
        note = ""
        if bar := VARIANT_BARS.get(variant, {}).get(name):
            note = f" <- bar {bar:.2f}: {verdict(ratios.mean >= bar, outcome)}"
            met &= ratios.mean >= bar
        print(f"{name:19} {variant + ' / default':32} {ratios}{note}")
    for contestant, cases in outcome.wrong.items():
        print(f"{name:19} {contestant} absent, failed or out of tolerance in {len(cases)} cases, first {cases[0]}")
    for gap in outcome.gaps:
        print(f"{name:19} no verdict: {gap}")
    return met


def report(paths: Sequence[Path], names: Sequence[str] = ()) -> int:
    """Judges the suites named, or else all that the files hold."""
    device, outcomes = read(paths)
    print(device)
    short = [name for name in names or outcomes if name not in outcomes or not judge(name, outcomes[name])]
    if outcomes:
        print(f"not met: {' '.join(short)}" if short else "every bar met")
    return int(bool(short) or not outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yardstick.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    sys.exit(report(parser.parse_args().results))
