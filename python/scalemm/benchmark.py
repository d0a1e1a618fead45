"""Checks and times a function for `gelu(a @ b)` on skinny float16 shapes, eagerly, so that host time counts."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch

from scalemm._arrays import Tensor
from scalemm.peers.testing._timing import cuda_torch

__all__ = ["SHAPES", "run_benchmark"]

_RTOL = 1e-2
_ATOL = 5e-3
_TALL = list(itertools.product((1024, 2048, 4096, 8192), (64, 128, 192, 256), (512, 1024, 2048)))
SHAPES = (*_TALL, *((n, m, k) for m, n, k in _TALL))
"""Each (M, N, K)."""

_Matmul = Callable[[Tensor, Tensor], Tensor]
_Timer = Callable[[Callable[[], object]], float]


def _gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (1 + torch.erf(x * math.sqrt(0.5)))


def _measure(answer: _Matmul, baseline: _Matmul, a: Tensor, b: Tensor, milliseconds: _Timer) -> dict[str, Any]:
    (m, k), n = a.shape, b.shape[1]
    # In FP64, since PyTorch may be set to multiply f32 as TF32.
    expected = _gelu(a.double() @ b.double()).half()
    result = answer(a, b)
    comparable = result.shape == expected.shape and result.dtype == expected.dtype
    close = comparable and torch.allclose(result, expected, rtol=_RTOL, atol=_ATOL)
    baseline_ms = milliseconds(lambda: _gelu(baseline(a, b)))
    answer_ms = milliseconds(lambda: answer(a, b))
    return {
        "M": m,
        "N": n,
        "K": k,
        "baseline_ms": baseline_ms,
        "answer_ms": answer_ms,
        "baseline_tflops": 2e-9 * m * n * k / baseline_ms,
        "answer_tflops": 2e-9 * m * n * k / answer_ms,
        "close_passed": close,
        "rtol": _RTOL,
        "atol": _ATOL,
        "passed": close,
    }


def _summarize(rows: list[dict[str, Any]]) -> dict[str, Any]:
    speedups = [row["baseline_ms"] / row["answer_ms"] for row in rows]
    return {
        "rows": rows,
        "arithmetic_mean_speedup": statistics.fmean(speedups),
        "geometric_mean_speedup": statistics.geometric_mean(speedups),
        "median_speedup": statistics.median(speedups),
        "pass_all": all(row["passed"] for row in rows),
    }


_ROW = "M={M:<5} N={N:<5} K={K:<5} baseline {baseline_ms:.4f} ms  answer {answer_ms:.4f} ms  passed: {passed}"
_SUMMARY = (
    "speed-up: mean {arithmetic_mean_speedup:.2f}, geometric mean {geometric_mean_speedup:.2f}, "
    "median {median_speedup:.2f}; all passed: {pass_all}"
)


def run_benchmark(
    answer_matmul: _Matmul, baseline_matmul: _Matmul = torch.matmul, print_output: bool = False
) -> dict[str, Any]:
    """Races `answer_matmul(a, b)` against `baseline_matmul(a, b)` followed by GELU as separate operations.

    It needs a GPU and Triton, whose `do_bench` gives the median times.

    Returns:
        `rows`, with a dict for each shape, `arithmetic_mean_speedup`, `geometric_mean_speedup`, `median_speedup` and
        `pass_all`.
    """
    cuda_torch()
    milliseconds = partial(import_module("triton.testing").do_bench, return_mode="median")
    normal = partial(torch.randn, generator=torch.Generator("cuda").manual_seed(0), device="cuda", dtype=torch.half)
    rows = []
    for m, n, k in SHAPES:
        rows.append(_measure(answer_matmul, baseline_matmul, normal((m, k)), normal((k, n)), milliseconds))
        if print_output:
            print(_ROW.format_map(rows[-1]))
    summary = _summarize(rows)
    if print_output:
        print(_SUMMARY.format_map(summary))
    return summary
