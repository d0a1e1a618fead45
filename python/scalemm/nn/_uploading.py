"""Brings tensors to a GPU with several threads.

The driver reads pageable memory with one, which for a mapped file also takes every page fault, and leaves the bus
mostly idle. PyTorch's own threads are no help, as engines give each worker only one.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

MOST_THREADS = 8
LOAD_BYTES = 4 << 20
"""What a thread carries at a time, in pinned memory. A load is larger only if one row, or matrix of a stack, is."""


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(MOST_THREADS, len(os.sched_getaffinity(0))), "scalemm-upload")


os.register_at_fork(after_in_child=_threads.cache_clear)


def _loads(tensors: Sequence[Tensor], rows: int) -> Iterator[list[Tensor]]:
    """Each has this many rows, but for the last."""
    load, room = [], rows
    for tensor in tensors:
        start = 0
        while start < len(tensor):
            load.append(part := tensor[start : start + room])
            start, room = start + len(part), room - len(part)
            if not room:
                yield load
                load, room = [], rows
    if load:
        yield load


def carry(tensors: Sequence[Tensor], result: Tensor) -> None:
    """`torch.cat(tensors, out=result)`, from the host. It waits for the device."""
    stream = torch.cuda.current_stream(result.device) if result.is_cuda else None
    rows = max(LOAD_BYTES // result[0].nbytes, 1)

    def carry_one(load: list[Tensor], target: Tensor) -> None:
        if stream is not None:
            torch.cuda.set_stream(stream)  # Restoring the thread's first one would start a context on device 0.
        with torch.inference_mode():  # Only in that mode can a result that was made in it be written.
            staged = torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=target.is_cuda)
            target.copy_(torch.cat(load, out=staged))

    list(_threads().map(carry_one, _loads(tensors, rows), result.split(rows)))


def _is_worth_carrying(tensors: Sequence[Tensor], device: torch.device | str | None) -> bool:
    if device is None or torch.device(device).type != "cuda" or sum(each.nbytes for each in tensors) <= LOAD_BYTES:
        return False
    kind = tensors[0].dtype, tensors[0].shape
    return all(each.is_cpu and (each.dtype, each.shape) == kind and each.stride(-1) == 1 for each in tensors)


def _carried(tensors: Sequence[Tensor], device: torch.device | str | None) -> Tensor:
    shape = (sum(map(len, tensors)), *tensors[0].shape[1:])
    result = torch.empty(shape, dtype=tensors[0].dtype, device=device)
    carrier = torch.uint8 if result.itemsize == 1 else result.dtype  # PyTorch cannot join every one-byte dtype.
    carry([each.view(carrier) for each in tensors], result.view(carrier))
    return result


def upload(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`tensor.to(device)`, but quicker from a mapped file to a GPU. It is for constants: no gradient passes."""
    return _carried([tensor], device) if _is_worth_carrying([tensor], device) else tensor.to(device)


def upload_stack(tensors: Sequence[Tensor], device: torch.device | str | None) -> Tensor:
    """`torch.stack(tensors).to(device)`, without a copy of it all on the host."""
    if tensors[0].ndim and _is_worth_carrying(tensors, device):
        return _carried(tensors, device).view(len(tensors), *tensors[0].shape)
    return torch.stack(list(tensors)).to(device)
