"""Times a function's GPU work with CUDA events."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from statistics import fmean
from typing import Any

from scalemm._checks import ceil_div

__all__ = ["bench_gpu_time", "bench_gpu_time_with_cuda_event", "bench_gpu_time_with_cudagraph", "bench_kineto"]

_ESTIMATE_RUNS = 5
_FLUSH_MEGABYTES = 256
_L2_MULTIPLE = 5
"""Inputs are cold once this many times the L2's size has been read since their last use."""

Aggregate = Callable[[Iterable[float]], float]


def cuda_torch() -> Any:
    torch = import_module("torch")
    if not torch.cuda.is_available():
        raise RuntimeError("timing GPU work needs a CUDA device, but PyTorch finds none")
    return torch


def _flusher(cold: bool, megabytes: int | None, device: str | None) -> Callable[[], object]:
    torch = cuda_torch()
    if not cold:
        return lambda: None
    buffer = torch.empty((megabytes or _FLUSH_MEGABYTES) << 20, dtype=torch.int8, device=device or "cuda")
    return partial(buffer.zero_)


def _across_ranks(times: list[float], aggregate: Aggregate) -> list[float]:
    distributed = cuda_torch().distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return times
    gathered: list[list[float]] = [[] for _ in range(distributed.get_world_size())]
    distributed.all_gather_object(gathered, times)
    return [aggregate(sample) for sample in zip(*gathered, strict=True)]


def _time(
    run: Callable[[], object],
    flush: Callable[[], object],
    counts: tuple[int | None, int | None],
    budgets_ms: tuple[float, float],
    sleep_after_run: bool,
    aggregate: Aggregate,
) -> list[float]:
    """Milliseconds for each repeat. `counts` and `budgets_ms` are for the warm-up, then for the repeats."""
    cuda = cuda_torch().cuda

    def sample(repeats: int, rest_s: float = 0, count_flush: bool = False) -> list[float]:
        events = [(cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)) for _ in range(repeats)]
        for start, end in events:
            for step in (start.record, flush) if count_flush else (flush, start.record):
                step()
            run()
            end.record()
            if rest_s:
                time.sleep(rest_s)
        cuda.synchronize()
        return _across_ranks([start.elapsed_time(end) for start, end in events], aggregate)

    run()
    estimate_ms = max(sum(sample(_ESTIMATE_RUNS, count_flush=True)) / _ESTIMATE_RUNS, 1e-3)
    warm_up, repeats = (
        max(1, int(budget / estimate_ms)) if count is None else count
        for count, budget in zip(counts, budgets_ms, strict=True)
    )
    sample(warm_up)
    return sample(repeats, min(estimate_ms / 200, 1) if sleep_after_run else 0)


def _cold_copies(inputs: Any, most: int) -> list[Any]:
    """Enough copies of the GPU tensors in `inputs` that none is in L2 when its turn comes again."""
    torch = cuda_torch()
    trees = import_module("torch.utils._pytree")
    size = sum(leaf.nbytes for leaf in trees.tree_leaves(inputs) if torch.is_tensor(leaf) and leaf.is_cuda)
    if size == 0:
        return [inputs]

    def copy(tensor: Any) -> Any:
        whole = tensor.new_empty(0).set_(tensor.untyped_storage().clone())
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    count = min(most, ceil_div(_L2_MULTIPLE * l2_bytes, size))
    return [inputs, *(trees.tree_map_only(torch.Tensor, copy, inputs) for _ in range(count - 1))]


def bench_gpu_time_with_cudagraph(
    fn: Callable[..., object],
    dry_run_iters: int | None = None,
    repeat_iters: int | None = None,
    dry_run_time_ms: float = 25,
    repeat_time_ms: float = 100,
    num_iters_within_graph: int = 10,
    l2_flush: bool | None = None,
    l2_flush_size_mb: int | None = None,
    l2_flush_device: str | None = None,
    sleep_after_run: bool = False,
    input_args: tuple[Any, ...] = (),
    input_kwargs: dict[str, Any] | None = None,
    cold_l2_cache: bool = True,
    aggregate_op: Aggregate = max,
) -> list[float]:
    """As `bench_gpu_time`, but each repeat replays a graph of `num_iters_within_graph` calls, which hides host time.

    L2 is flushed before each replay. Later calls of a replay are cold too only if their tensors come through
    `input_args` or `input_kwargs`, which are then copied.
    """
    cuda = cuda_torch().cuda
    cold = cold_l2_cache if l2_flush is None else l2_flush
    inputs = _cold_copies((input_args, input_kwargs or {}), num_iters_within_graph if cold else 1)
    fn(*input_args, **(input_kwargs or {}))
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        for i in range(num_iters_within_graph):
            args, kwargs = inputs[i % len(inputs)]
            fn(*args, **kwargs)
    flush = _flusher(cold, l2_flush_size_mb, l2_flush_device)
    counts, budgets = (dry_run_iters, repeat_iters), (dry_run_time_ms, repeat_time_ms)
    times = _time(graph.replay, flush, counts, budgets, sleep_after_run, aggregate_op)
    return [replay / num_iters_within_graph for replay in times]


def bench_gpu_time(
    fn: Callable[..., object],
    dry_run_iters: int | None = None,
    repeat_iters: int | None = None,
    dry_run_time_ms: float = 25,
    repeat_time_ms: float = 100,
    l2_flush: bool | None = None,
    l2_flush_size_mb: int | None = None,
    l2_flush_device: str | None = None,
    sleep_after_run: bool = False,
    enable_cupti: bool = False,
    use_cuda_graph: bool = False,
    num_iters_within_graph: int = 10,
    input_args: tuple[Any, ...] = (),
    input_kwargs: dict[str, Any] | None = None,
    cold_l2_cache: bool = True,
    aggregate_op: Aggregate = max,
) -> list[float]:
    """The milliseconds that each repeat of `fn(*input_args, **input_kwargs)` takes on the GPU.

    A count of None is its time budget over an estimate from five runs. L2 is flushed before each call unless
    `cold_l2_cache`, or the older `l2_flush`, is False. Under `torch.distributed`, `aggregate_op` joins the ranks.
    """
    if enable_cupti:
        warnings.warn("enable_cupti is not supported, so these times come from CUDA events", stacklevel=2)
    if use_cuda_graph:
        return bench_gpu_time_with_cudagraph(
            fn,
            dry_run_iters,
            repeat_iters,
            dry_run_time_ms,
            repeat_time_ms,
            num_iters_within_graph,
            l2_flush,
            l2_flush_size_mb,
            l2_flush_device,
            sleep_after_run,
            input_args,
            input_kwargs,
            cold_l2_cache,
            aggregate_op,
        )
    counts, budgets = (dry_run_iters, repeat_iters), (dry_run_time_ms, repeat_time_ms)
    flush = _flusher(cold_l2_cache if l2_flush is None else l2_flush, l2_flush_size_mb, l2_flush_device)
    return _time(
        partial(fn, *input_args, **(input_kwargs or {})), flush, counts, budgets, sleep_after_run, aggregate_op
    )


def bench_gpu_time_with_cuda_event(
    fn: Callable[..., object],
    dry_run_iters: int | None = None,
    repeat_iters: int | None = None,
    dry_run_time_ms: float = 25,
    repeat_time_ms: float = 100,
    l2_flush: bool | None = None,
    l2_flush_size_mb: int | None = None,
    l2_flush_device: str | None = None,
    sleep_after_run: bool = False,
    input_args: tuple[Any, ...] = (),
    input_kwargs: dict[str, Any] | None = None,
    cold_l2_cache: bool = True,
    aggregate_op: Aggregate = max,
) -> list[float]:
    """`bench_gpu_time` without a graph."""
    return bench_gpu_time(**locals())


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """The mean seconds of all that `fn` queues. No kernel here has a peer's name, so the first name gets all of it."""
    if trace_path is not None:
        raise NotImplementedError("trace_path must be None: these times come from CUDA events, not from a profile")
    flush = _flusher(flush_l2, None, None)
    seconds = fmean(_time(fn, lambda: (flush(), barrier and barrier()), (1, num_tests), (0, 0), False, max)) / 1e3
    return seconds if isinstance(kernel_names, str) else (seconds, *[0.0] * (len(kernel_names) - 1))
