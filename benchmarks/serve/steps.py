"""Where the GPU's time goes in one step of an engine."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

EXCERPT = 20  # Launches: more than a block of a model has.
LONGEST_NAME = 90


class Launch(NamedTuple):
    name: str
    gap_us: float
    """How long the GPU was idle before it."""
    own_us: float
    """A dependent launch starts early and waits, so this counts only the time after all earlier ones have ended."""


def launches(spans: list[tuple[float, float, str]]) -> list[Launch]:
    """From the start, the end and the name of each kernel."""
    found, busy_until = [], min(spans)[0]
    for start, end, name in sorted(spans):
        found.append(Launch(name, max(start - busy_until, 0), max(end - max(start, busy_until), 0)))
        busy_until = max(busy_until, end)
    return found


def describe(step: list[Launch]) -> str:
    by_name = defaultdict(list)
    for launch in step:
        by_name[launch.name].append(launch)

    def totals(some: list[Launch]) -> tuple[float, float]:
        return sum(each.own_us for each in some), sum(each.gap_us for each in some)

    def row(some: list[Launch]) -> str:
        own, gaps = totals(some)
        name = some[0].name.removeprefix("void ")[:LONGEST_NAME]
        return f"{len(some):6} {own:10.1f} {own / len(some):9.1f} {gaps:12.1f}  {name}"

    lines = ["{} launches, {:.1f} us in kernels, {:.1f} us in gaps".format(len(step), *totals(step))]
    lines += [" count         us   us each  gaps before  kernel"]
    lines += map(row, sorted(by_name.values(), key=totals, reverse=True))
    lines += ["In order, from the middle of the step:", *(row([each]) for each in step[len(step) // 2 :][:EXCERPT])]
    return "\n".join(lines)


def summary(step: Callable[[], object]) -> str:
    """Without a GPU, PyTorch's operators stand in for kernels."""
    on_gpu = torch.cuda.is_available()
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    wait()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as recording:
        step()
        wait()
    events = [each for each in recording.events() if not on_gpu or each.device_type == DeviceType.CUDA]
    spans = [(each.time_range.start, each.time_range.end, each.name) for each in events]
    return describe(launches(spans)) if spans else "The profiler saw no kernel."
