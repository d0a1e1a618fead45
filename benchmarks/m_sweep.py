"""Times each M from 1 to 1024, and reports any that is over 10% slower than a larger one.

python -m benchmarks.m_sweep            # some minutes
python -m benchmarks.m_sweep --quick    # the three main pairs, where tiles fill and spill over

The exit status is 1 if there is such an M. Only the product is timed: its operands are quantised beforehand.
"""

import argparse
import copy
import csv
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import scalemm
from scalemm._replay import Replay, cold_copies, race

from .yardstick.corners import in_format
from .yardstick.operands import DEVICE, randn
from .yardstick.suites import MAIN_PAIRS

ALLOWED = 1.10
PAIRS = [*MAIN_PAIRS, ("fp8_row", "fp8_row"), ("bfloat16", "fp8_row"), ("bfloat16", "mxfp4")]
SHAPES_NK = [(2880, 2880), (6144, 4096)]
ALL_M = range(1, 1025)
TILE_EDGES = (1, 2, 4, 8, 16, 24, 32, 48, 96, *range(64, 1025, 64))
QUICK_M = sorted({m for edge in TILE_EDGES for m in (edge, edge + 1) if m in ALL_M})
SURVEY_ROUNDS = 3
REST_S = 0.001  # Each replay is too short to reach the power cap, and there are thousands.


class Cliff(NamedTuple):
    m: int
    microseconds: float
    larger_m: int
    larger_microseconds: float


def suspects(times: dict[int, float]) -> Iterator[tuple[int, int]]:
    """Each M that seems too slow, from the largest down, with the fastest M above it."""
    fastest = max(times)
    for m in sorted(times, reverse=True):
        if times[m] > ALLOWED * times[fastest]:
            yield m, fastest
        fastest = min(fastest, m, key=times.__getitem__)


def find_cliffs(time: Callable[..., dict[int, float]], counts: Sequence[int]) -> tuple[dict[int, float], list[Cliff]]:
    """Surveys every M briefly. A suspect then races the M that beat it, so that a passing slow spell is no cliff."""
    times = {m: time([m], rounds=SURVEY_ROUNDS)[m] for m in counts}
    cliffs = []
    for m, larger in suspects(times):
        again = time([m, larger])
        if again[m] > ALLOWED * again[larger]:
            cliffs.append(Cliff(m, again[m], larger, again[larger]))
    return times, sorted(cliffs)


def sweep(x_format: str, w_format: str, n: int, k: int, counts: Sequence[int]) -> tuple[list[list[object]], int]:
    """Prints the cliffs of one product. Returns a row for each M, and the number of cliffs."""
    values, w = randn(max(counts), k), in_format(randn(n, k) * k**-0.5, w_format)
    weights, kernels, turns = cold_copies((w,), w.nbytes, DEVICE), {}, itertools.count()

    def replay(m: int) -> Replay:
        x = in_format(values[:m], x_format)
        with scalemm.explain(dry_run=True) as plans:
            scalemm.linear(x, w)
        kernels[m] = plans[-1].kernel
        return Replay(scalemm.linear, [(copy.deepcopy(x), *each) for each in weights], DEVICE)

    def time(some: Sequence[int], **settings: int) -> dict[int, float]:
        if next(turns) % 64 == 0:  # Each graph has a pool of its own, which stays cached when the graph is gone.
            torch.cuda.empty_cache()
        return race({m: replay(m) for m in some}, rest_s=REST_S, **settings)

    times, cliffs = find_cliffs(time, counts)
    print(f"{x_format} x {w_format}, N = {n}, K = {k}: {len(cliffs)} of {len(counts)} values of M are too slow")
    for m, us, larger, larger_us in cliffs:
        slow, fast = f"M = {m:4}: {us:7.1f} us on {kernels[m]}", f"{larger_us:.1f} us on {kernels[larger]}"
        print(f"  {slow}, {us / larger_us:.2f} times M = {larger}: {fast}", flush=True)
    return [[x_format, w_format, m, n, k, f"{us:.2f}", kernels[m]] for m, us in times.items()], len(cliffs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help=f"{len(QUICK_M)} values of M, and the main pairs only")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("N", "K"), help="may be repeated")
    parser.add_argument("--csv", type=Path, help="also write every time and kernel to this file")
    args = parser.parse_args()
    if DEVICE != "cuda":
        parser.error("timing needs a CUDA device, but PyTorch finds none")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    pairs, counts = (MAIN_PAIRS, QUICK_M) if args.quick else (PAIRS, ALL_M)
    swept = [sweep(*pair, *shape, counts) for pair in pairs for shape in args.shape or SHAPES_NK]
    if args.csv:
        with args.csv.open("w", newline="") as file:
            header = ["input_format", "format", "m", "n", "k", "us", "kernel"]
            csv.writer(file).writerows([header, *(row for rows, _ in swept for row in rows)])
    return int(any(cliffs for _, cliffs in swept))


if __name__ == "__main__":
    sys.exit(main())
