"""Memory does not grow with the count of calls: 100,000 on a GPU, 5,000 on the CPU, or else SCALEMM_SOAK_CALLS."""

import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from support import gpu
from support.families import case_of
from support.problem import Problem

import scalemm

CALLS = {"cpu": 5_000, "cuda": 100_000}
# A round has more shapes than a thread keeps plans for.
ROUND = 2_500
# The least that malloc can lose is 32 bytes, which in one kind of call alone would be over 6 bytes a call.
HEAP_BYTES_A_CALL = 2
PYTHON_OBJECTS = 100
RESIDENT_BYTES = 16 << 20


class Mallinfo2(ctypes.Structure):
    _fields_ = (
        ("counts", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),
        ("unused", ctypes.c_size_t * 2),
        ("allocated_bytes", ctypes.c_size_t),
        ("free", ctypes.c_size_t * 2),
    )


LIBC = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33 to count the heap")


def usage(device):
    gc.collect()
    used = {}
    if device == "cuda":
        used["torch's device memory"] = torch.cuda.memory_allocated()
        used["torch's device pool"] = torch.cuda.memory_reserved()
        # The driver counts for the whole card, so other workers would show in it.
        if "PYTEST_XDIST_WORKER" not in os.environ:
            used["the card's memory"] = -torch.cuda.mem_get_info()[0]
    LIBC.mallinfo2.restype = Mallinfo2
    heap = LIBC.mallinfo2()
    with open("/proc/self/statm") as statm:
        used["resident"] = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return used | {"heap": heap.allocated_bytes + heap.mapped_bytes, "objects": sys.getallocatedblocks()}


def excess_growth(kinds, device):
    """Makes each kind of call in turn, with the call's number in its round, and returns whatever grew too much."""
    calls = int(os.environ.get("SCALEMM_SOAK_CALLS", CALLS[device]))

    def run(rounds):
        for _ in range(rounds):
            for number, kind in zip(range(ROUND), itertools.cycle(kinds)):
                kind(number)
            if device == "cuda":
                gpu.synchronize("a round of calls")
        return usage(device)

    before, after = run(2), run(-(-calls // ROUND))  # The first rounds fill every cache.
    growth = {name: after[name] - before[name] for name in before}
    print(f"growth over {calls} calls: {growth}")
    allowed = {"heap": HEAP_BYTES_A_CALL * calls, "objects": PYTHON_OBJECTS, "resident": RESIDENT_BYTES}
    return {name: amount for name, amount in growth.items() if amount > allowed.get(name, 0)}


def kinds_of_call(device):
    # One CPU thread, since products this small would only wait for the others.
    problem = Problem(case_of("cast_groupwise", 3, 16, 128, sm_limit=int(device == "cpu")), device)
    desc, args, stream = problem.case.descriptor(), problem.args(), gpu.current_stream(device)
    x = torch.ones(32, 128, dtype=torch.bfloat16, device=device)
    weight = scalemm.quantize(x, "nvfp4")

    def refused(_):
        with contextlib.suppress(ValueError):
            scalemm.linear(x[:, :64], weight)
            pytest.fail("a wrong K was taken")

    return [
        lambda _: problem.replan(desc).plan.run(args, stream),
        lambda _: scalemm.linear(scalemm.quantize(x[:2], "nvfp4"), weight),
        lambda number: scalemm.matmul(x[: 1 + number % 31, : 1 + number % 127], x.T[: 1 + number % 127]),
        lambda number: scalemm.matmul_fp8(x[: 1 + number % 29], x.T[:, : 1 + number % 32]),
        refused,
    ]


def excess_growth_of_calls(device):
    torch.set_num_threads(1)
    with scalemm.options(sm_count=1 if device == "cpu" else None):
        return excess_growth(kinds_of_call(device), device)


def test_memory_does_not_grow(device):
    # The heap is the whole process's, so it must not hold what other tests have left running in other libraries.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        assert fresh.submit(excess_growth_of_calls, device).result() == {}


def test_the_smallest_leak_would_show():
    kept, idle = [], [lambda _: None] * 4
    assert "heap" in excess_growth([lambda _: LIBC.malloc(1), *idle], "cpu")
    assert "objects" in excess_growth([lambda _: kept.append(object()), *idle], "cpu")
