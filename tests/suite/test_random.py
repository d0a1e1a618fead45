"""Seeded random descriptors. Set SCALEMM_RANDOM_CASES for a longer run."""

import pytest
from support.problem import check_all
from support.random_cases import case_count, random_case

SHARES = 8


@pytest.mark.parametrize("share", range(SHARES))
def test_random_descriptors(device, share):
    check_all(map(random_case, range(share, max(case_count(400), SHARES), SHARES)), device)


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(SHARES))
def test_portable_kernels_take_every_descriptor(share):
    seeds = range(share, max(case_count(240), SHARES), SHARES)
    check_all((random_case(10**6 + seed).but(kernel="portable") for seed in seeds), "cuda")
