"""DeepGEMM's timers."""

from __future__ import annotations

from collections.abc import Callable
from statistics import fmean

from scalemm.peers.testing._timing import bench_gpu_time, bench_kineto

__all__ = ["bench", "bench_kineto"]


def bench(fn: Callable[[], object], num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False) -> float:
    """The mean seconds of a call on the GPU, with L2 left warm."""
    return fmean(bench_gpu_time(fn, num_warmups, num_tests, cold_l2_cache=False)) / 1e3
