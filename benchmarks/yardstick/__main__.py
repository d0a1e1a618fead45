"""Checks and times scalemm beside its peers on one GPU, in one run. The exit status is 1 unless every bar is met."""

import argparse
import csv
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from .measure import measure, other_contestants, our_contestants, parse_options
from .report import report
from .results import COLUMNS
from .suites import SUITES, Case, label


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yardstick", description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=f"by default all: {' '.join(SUITES)}")
    parser.add_argument("--csv", type=Path, default=Path("yardstick.csv"), help="where the results go")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run every Nth case only")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
    parser.add_argument("--no-peers", action="store_true", help="time scalemm alone, against the recorded times")
    parser.add_argument("--compile", action="store_true", help="also run the peers that need torch.compile")
    parser.add_argument(
        "--options",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="also time scalemm under these options, such as kernel=portable or batch_invariant=1; may be repeated",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"{unknown[0]} is not among the suites: {' '.join(SUITES)}")
    if options.every < 1:
        parser.error("--every must be at least 1")
    try:
        for text in options.options:
            parse_options(text)
    except ValueError as error:
        parser.error(f"--options: {error}")
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA device, but PyTorch finds none")
    return options


def rows_of(suite: str, case: Case, options: argparse.Namespace) -> Iterator[list[object]]:
    torch.manual_seed(0)
    problem = SUITES[suite][0](*case)
    contestants = our_contestants(problem, options.options)
    if not options.no_peers:
        contestants |= other_contestants(problem, options.compile)
    moved = problem.input_bytes + problem.output_bytes
    for name, (us, error) in measure(problem, contestants).items():
        rates = [f"{us:.2f}", f"{problem.flops / us / 1e6:.1f}", f"{moved / us / 1e6:.3f}"]
        check = ["", ""] if error is None else [f"{error:.2e}", int(error <= problem.tolerance)]
        yield [torch.cuda.get_device_name(), suite, label(case), name, *rates, *check]


def main() -> int:
    options = parse_arguments()
    start = time.monotonic()
    with options.csv.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for suite in options.suites:
            print(f"{time.monotonic() - start:5.0f} s: {suite}", flush=True)
            for case in SUITES[suite][1][:: options.every]:
                if time.monotonic() - start < options.seconds:
                    writer.writerows(rows_of(suite, case, options))
                    torch.cuda.empty_cache()
    return report(options.csv, options.suites)


if __name__ == "__main__":
    sys.exit(main())
