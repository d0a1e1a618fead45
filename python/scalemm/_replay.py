"""Timing with cold inputs, for `scalemm compare` and the benchmarks. docs/performance.md describes the method."""

from __future__ import annotations

import copy
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

COLD_BYTES = 200 << 20  # Four times an H100's L2.
MAX_COPIES = 192
MIN_CALLS = 4
ROUNDS = 7
REST_S = 0.01  # Between replays, so that the power cap does not favour whoever runs first.

Arguments = tuple[Any, ...]
Key = TypeVar("Key")


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device).copy_(value)
    if isinstance(value, tuple):
        return tuple(_copy(each) for each in value)
    return copy.deepcopy(value)


def cold_count(nbytes: float, device: str) -> int:
    """How many inputs of this size must take turns for each to have left L2. The CPU is timed with warm caches."""
    return 1 if device == "cpu" else min(MAX_COPIES, math.ceil(COLD_BYTES / nbytes))


def cold_copies(args: Arguments, nbytes: float, device: str) -> list[Arguments]:
    return [args, *(_copy(args) for _ in range(cold_count(nbytes, device) - 1))]


class Replay:
    """Calls of `run` on each of `inputs` in turn: in a CUDA graph on a GPU, and one call at a time on the CPU."""

    def __init__(self, run: Callable[..., torch.Tensor], inputs: Sequence[Arguments], device: str) -> None:
        self._run, self._inputs = run, inputs  # A graph does not keep its tensors alive.
        self._graph = None if device == "cpu" else torch.cuda.CUDAGraph()
        self._calls = max(len(inputs), MIN_CALLS)
        if self._graph is None:
            self._last = run(*inputs[0])
            return
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            run(*inputs[0])
            self._graph.capture_begin()
            try:
                for call in range(self._calls):
                    self._last = run(*inputs[call % len(inputs)])
            finally:
                self._graph.capture_end()
        torch.cuda.synchronize()

    def replayed_output(self) -> torch.Tensor:
        """What the last timed call computes, into an output that was spoiled first."""
        self._last.fill_(math.nan if self._last.is_floating_point() else 0)
        if self._graph is None:
            return self._run(*self._inputs[0])
        self._graph.replay()
        return self._last

    def microseconds(self, rest_s: float) -> float:
        if self._graph is None:
            began = time.perf_counter()
            self._run(*self._inputs[0])
            return (time.perf_counter() - began) * 1e6
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        time.sleep(rest_s)
        self._graph.replay()  # It still runs while the timed replay is queued, which hides the launch.
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / self._calls


def race(replays: Mapping[Key, Replay], rounds: int = ROUNDS, rest_s: float = REST_S) -> dict[Key, float]:
    """The median microseconds of a call for each contestant. They take turns."""
    samples = [[replay.microseconds(rest_s) for replay in replays.values()] for _ in range(rounds)]
    return {name: statistics.median(times) for name, *times in zip(replays, *samples, strict=True)}
