"""GPU timing with cold inputs: CUDA-graph replays that rotate over copies of the operands."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

COLD_BYTES = 200 << 20  # four times an H100's L2
MAX_COPIES = 192
MIN_CALLS = 4
ROUNDS = 7
REST_S = 0.01  # between replays, so that the power cap does not favour whoever runs first


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device).copy_(value)
    if isinstance(value, tuple):
        return tuple(_copy(v) for v in value)
    return copy.deepcopy(value)


class Replay:
    """One contestant's calls, captured in a graph over enough copies that none is found in L2."""

    def __init__(self, run: Callable[..., Any], args: Sequence[Any], input_bytes: float) -> None:
        copies = min(MAX_COPIES, math.ceil(COLD_BYTES / input_bytes))
        self._sets = [tuple(args)] + [_copy(tuple(args)) for _ in range(copies - 1)]
        self._calls = max(copies, MIN_CALLS)
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            run(*args)
            self._graph.capture_begin()
            try:
                for i in range(self._calls):
                    self._last = run(*self._sets[i % copies])
            finally:
                self._graph.capture_end()
        torch.cuda.synchronize()

    def replayed_output(self) -> torch.Tensor:
        """What the timed graph's last call computes, into an output that was spoiled first."""
        self._last.fill_(math.nan if self._last.is_floating_point() else 0)
        self._graph.replay()
        return self._last

    def microseconds(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()  # still running while the timed replay is queued, which hides the launch
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / self._calls


def race(replays: dict[str, Replay]) -> dict[str, float]:
    """Median microseconds a call for each contestant, taking turns."""
    samples: dict[str, list[float]] = {name: [] for name in replays}
    for _ in range(ROUNDS):
        for name, replay in replays.items():
            time.sleep(REST_S)
            samples[name].append(replay.microseconds())
    return {name: statistics.median(s) for name, s in samples.items()}
