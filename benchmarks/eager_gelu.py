"""Eager matmul with GELU, so that host time counts: scalemm against `torch._addmm_activation`.

python benchmarks/eager_gelu.py

Each goes through `scalemm.benchmark.run_benchmark`. The exit status is 1 if scalemm is wrong, or behind on average.
"""

import argparse
import statistics
import sys
from functools import partial
from importlib import import_module
from unittest import mock

import torch

import scalemm
from scalemm import benchmark


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run every Nth of the 96 shapes only")
    parser.add_argument("--warmup", type=int, default=25, metavar="MS", help="do_bench's warm-up for each timing")
    parser.add_argument("--rep", type=int, default=100, metavar="MS", help="the time that it then spends on calls")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="how often each takes its turn")
    options = parser.parse_args()
    shapes = benchmark.SHAPES[:: options.every]
    testing = import_module("triton.testing")
    do_bench = partial(testing.do_bench, warmup=options.warmup, rep=options.rep)
    zero_biases = {n: torch.zeros(n, dtype=torch.half, device="cuda") for _, n, _ in shapes}
    answers = {
        "scalemm.matmul": partial(scalemm.matmul, activation="gelu"),
        "torch._addmm_activation": lambda a, b: torch._addmm_activation(zero_biases[b.shape[1]], a, b, use_gelu=True),
    }
    with mock.patch.object(benchmark, "SHAPES", shapes), mock.patch.object(testing, "do_bench", do_bench):
        rounds = [[benchmark.run_benchmark(answer) for answer in answers.values()] for _ in range(options.rounds)]

    print(f"{torch.cuda.get_device_name()}, {len(shapes)} shapes")
    # A host that stalls starves the GPU for whole timings, so each shape keeps its best.
    ours, theirs = (
        [min(row["answer_ms"] for row in rows) for rows in zip(*(run["rows"] for run in runs), strict=True)]
        for runs in zip(*rounds, strict=True)
    )
    passed = all(our_run["pass_all"] for our_run, _ in rounds)
    print(f"all of scalemm's results passed: {passed}")
    ratios = [their_ms / our_ms for our_ms, their_ms in zip(ours, theirs, strict=True)]
    mean = statistics.geometric_mean(ratios)
    worst, shape = min(zip(ratios, shapes, strict=True))
    print(f"scalemm over torch: mean {mean:.3f}x, median {statistics.median(ratios):.3f}x, best {max(ratios):.2f}x")
    print(f"worst {worst:.2f}x, at M, N, K = {shape}")
    return int(not passed or mean <= 1)


if __name__ == "__main__":
    sys.exit(main())
