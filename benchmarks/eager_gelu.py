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
        ours, theirs = results = [benchmark.run_benchmark(answer) for answer in answers.values()]

    print(f"{torch.cuda.get_device_name()}, {len(shapes)} shapes")
    for name, result in zip(answers, results, strict=True):
        speedup = result["geometric_mean_speedup"]
        print(f"{name:24} {speedup:.2f}x the unfused formula; all passed: {result['pass_all']}")
    pairs = zip(ours["rows"], theirs["rows"], strict=True)
    ratios = [their_row["answer_ms"] / our_row["answer_ms"] for our_row, their_row in pairs]
    mean = statistics.geometric_mean(ratios)
    worst, shape = min(zip(ratios, shapes, strict=True))
    print(f"scalemm over torch: {mean:.2f}x, best {max(ratios):.2f}x, worst {worst:.2f}x at M, N, K = {shape}")
    return int(not ours["pass_all"] or mean <= 1)


if __name__ == "__main__":
    sys.exit(main())
