"""Checks and times scalemm beside its peers on one GPU, in one run. The exit status is 1 unless every bar is met."""

import argparse
import csv
import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from .measure import Measurement, measure, other_contestants, our_contestants, parse_options, read_only_microseconds
from .operands import DEVICE
from .report import report
from .results import COLUMNS
from .suites import SUITES, Case, label


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yardstick", description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=f"by default all: {' '.join(SUITES)}")
    parser.add_argument("--csv", type=Path, default=Path("yardstick.csv"), help="where the results go")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run every Nth case only")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
    parser.add_argument("--no-peers", action="store_true", help="time scalemm alone, as for --options")
    parser.add_argument("--compile", action="store_true", help="also run the peers that need torch.compile")
    parser.add_argument(
        "--options",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="also time scalemm under these options, such as kernel=portable or batch_invariant=1; may be repeated",
    )
    options = parser.parse_args(argv)
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"{unknown[0]} is not among the suites: {' '.join(SUITES)}")
    if options.every < 1:
        parser.error("--every must be at least 1")
    try:
        for text in options.options:
            parse_options(text)
    except ValueError as error:
        parser.error(f"--options: {error}")
    return options


def rows_of(suite: str, case: Case, options: argparse.Namespace) -> Iterator[list[object]]:
    torch.manual_seed(0)
    problem = SUITES[suite].build(*case)
    contestants = our_contestants(problem, options.options)
    if not options.no_peers:
        contestants |= other_contestants(problem, options.compile)
    measured = measure(problem, contestants)
    if DEVICE == "cuda" and not options.no_peers:
        measured["ref:read-only"] = Measurement(read_only_microseconds(problem), None)
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    moved = problem.input_bytes + problem.output_bytes
    for name, (us, error) in measured.items():
        rates = [f"{us:.2f}", f"{problem.flops / us / 1e6:.1f}", f"{moved / us / 1e6:.3f}"]
        check = ["", ""] if error is None else [f"{error:.2e}", int(error <= problem.tolerance)]
        yield [device, suite, label(case), name, *rates, *check]


@torch.no_grad()
def run(options: argparse.Namespace) -> int:
    start = time.monotonic()
    with options.csv.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for suite in options.suites:
            print(f"{time.monotonic() - start:5.0f} s: {suite}", flush=True)
            for case in SUITES[suite].cases[:: options.every]:
                if time.monotonic() - start < options.seconds:
                    writer.writerows(rows_of(suite, case, options))
                    torch.cuda.empty_cache()
    return report([options.csv], options.suites)


if __name__ == "__main__":
    chosen = parse_arguments(None)
    sys.exit(run(chosen) if DEVICE == "cuda" else "timing needs a CUDA device, but PyTorch finds none")
