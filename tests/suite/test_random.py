"""Seeded random descriptors. Set SCALEMM_RANDOM_CASES for a longer run."""

import random

import pytest
from support.kernels import KERNELS
from support.problem import check_all
from support.random_cases import case_count, random_case
from support.staging import check_staged

BATCH = 50
SETTINGS = [
    *[""] * 4,
    *(f":split={blocks}" for blocks in (2, 3, 5, 8)),
    *[":multicast=2"] * 2,
    ":per_sm=1",
    ":balance=2",
]


def in_batches(first, count):
    seeds = range(first, first + count)
    batches = [seeds[start : start + BATCH] for start in range(0, count, BATCH)]
    return pytest.mark.parametrize("seeds", batches, ids=lambda batch: str(batch[0]))


def on_any_kernel(case, device):
    """A plan would give these small shapes to a few kernels alone, so this forces one of all that take the case."""
    draw = random.Random(case.seed)
    kernels = [kernel for kernel in KERNELS if kernel.device == device]
    draw.shuffle(kernels)
    kernels.sort(key=lambda kernel: kernel.name.startswith("portable"))  # Last, since they have a test of their own.
    settings = draw.choice(SETTINGS) if device == "cuda" else ""
    choices = ((kernel, case.but(kernel=kernel.name + each)) for kernel in kernels for each in (settings, ""))
    return next(forced for kernel, forced in choices if kernel.accepts(forced))


@in_batches(0, case_count(400))
def test_random_descriptors(device, seeds):
    check_all(map(random_case, seeds), device, check_staged)


@pytest.mark.gpu
@in_batches(10**6, case_count(240, share=0.25))
def test_portable_kernels_take_every_descriptor(seeds):
    check_all((random_case(seed).but(kernel="portable") for seed in seeds), "cuda", check_staged)


@in_batches(2 * 10**6, case_count(200, share=0.5))
def test_any_kernel_that_takes_a_descriptor(device, seeds):
    check_all((on_any_kernel(random_case(seed), device) for seed in seeds), device, check_staged)
