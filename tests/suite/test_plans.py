"""Plans for cards that need not be present."""

import re

import pytest
from support import binding
from support.binding import DeviceKind, Grouping, Type
from support.families import FAMILIES, case_of
from support.groups import grouped
from support.random_cases import case_count, random_case


def card(name, capability, processors, shared_kib, l2_mib, bytes_per_s):
    if all(info.device_kind != DeviceKind.CUDA for info in binding.kernel_table()):
        pytest.skip("this build has no CUDA kernels")
    return binding.Device(
        kind=DeviceKind.CUDA,
        capability=capability,
        processors=processors,
        shared_memory_bytes=shared_kib * 2**10,
        l2_bytes=l2_mib * 2**20,
        memory_bytes=48 * 2**30,
        memory_bytes_per_s=int(bytes_per_s),
        name=name.encode(),
    )


CARDS = {
    "A100": (80, 108, 163, 40, 2.0e12),
    "L40S": (89, 142, 99, 96, 0.86e12),
    "H200": (90, 132, 227, 50, 4.8e12),
    "B200": (100, 148, 227, 126, 8.0e12),
    "RTX 5090": (120, 170, 99, 96, 1.8e12),
}


@pytest.fixture
def h200():
    return card("H200", *CARDS["H200"])


@pytest.mark.parametrize("name", CARDS)
def test_every_random_descriptor_plans(name):
    device = card(name, *CARDS[name])
    for seed in range(case_count(1500)):
        case = random_case(seed, (300, 400, 1200) if seed % 2 else (3000, 40000, 40000))
        try:
            plan = case.plan(device)
        except binding.LibraryError as error:
            pytest.fail(f"{case!r}\n{error!r}")
        assert plan.kernel in str(plan)
        assert str(case.plan(device)) == str(plan)
        assert name == "H200" or not plan.kernel.startswith("hopper")


@pytest.mark.parametrize("family", ["groupwise", "groupwise_mn_major", "blockwise", "fp8_tensor", "fp8_row"])
@pytest.mark.parametrize("m", [1, 8, 33, 128, 4097])
def test_aligned_dense_fp8_takes_one_launch_and_no_workspace(h200, family, m):
    for n, k in [(576, 7168), (2112, 576), (7168, 16384), (32768, 512)]:
        plan = case_of(family, m, n, k, d_type=Type.BF16).plan(h200)
        assert plan.kernel.startswith("hopper"), str(plan)
        assert (plan.info.launches, plan.info.workspace_bytes) == (1, 0), str(plan)


@pytest.mark.parametrize("family", ["nvfp4", "mxfp4", "bf16_by_nvfp4", "bf16_by_mxfp4", "f16_by_nvfp4"])
def test_few_rows_never_expand_the_weights(h200, family):
    for m in (1, 16, 128):
        plan = case_of(family, m, 16384, 8192).plan(h200)
        assert plan.info.workspace_bytes < plan.info.b_bytes // 4, str(plan)


@pytest.mark.parametrize(("family", "by_default"), [("mxfp4", True), ("mxfp8", False), ("mxfp8_by_mxfp4", False)])
def test_scales_are_folded_by_default_only_where_outliers_do_not_stop_that(h200, family, by_default):
    case = case_of(family, 4096, 4096, 8192, d_type=Type.BF16)
    assert case.plan(h200).kernel.startswith("hopper_fp8_from") == by_default
    assert str(case.but(kernel="hopper_fp8_from").plan(h200)).startswith("fold a")
    assert str(case.but(batch_invariant=True).plan(h200)).startswith("expand a")


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("family", ["nvfp4", "mxfp4", "bf16_by_nvfp4", "bf16_by_mxfp4", "bf16_by_fp8_128x128"])
def test_a_few_rows_are_streamed_in_one_launch(name, family):
    device = card(name, *CARDS[name])
    for m, n, k in [(1, 1000, 2944), (4, 28672, 8192)]:
        case = case_of(family, m, n, k)
        plan = case.plan(device)
        assert plan.kernel.startswith("portable_stream"), str(plan)
        assert (plan.info.launches, plan.info.workspace_bytes) == (1, 0), str(plan)
        assert not case.but(batch_invariant=True).plan(device).kernel.startswith("portable_stream")


def test_grouped_workspace_does_not_grow_with_the_weights(h200):
    cases = [grouped(case_of("groupwise", 0, n, 7168), Grouping.OFFSETS, [100] * 64) for n in (256, 16384)]
    small, large = (case.plan(h200).info.workspace_bytes for case in cases)
    assert large <= small


@pytest.mark.parametrize("family", FAMILIES)
def test_a_described_kernel_can_be_forced(h200, family):
    case = case_of(family, 48, 4096, 4096)
    kernel = case.plan(h200).kernel
    assert case.but(kernel=kernel).plan(h200).kernel == kernel


@pytest.mark.parametrize("kernel", [None, "portable"])
@pytest.mark.parametrize("limit", [1, 7, 112, 131])  # A limit of all 132 is none, and lets blocks share an SM.
def test_a_plan_has_no_more_blocks_than_its_sm_limit(h200, kernel, limit):
    for seed in range(300):
        plan = random_case(seed, (3000, 40000, 40000)).but(kernel=kernel, sm_limit=limit).plan(h200)
        assert 1 <= int(re.search(r" on (\d+) blocks", str(plan))[1]) <= limit, str(plan)


def test_an_unknown_kernel_is_refused_by_name(h200):
    with pytest.raises((binding.InvalidError, binding.UnsupportedError), match="no_such_kernel"):
        case_of("groupwise", 8, 128, 128, kernel="no_such_kernel").plan(h200)


def test_a_card_older_than_ampere_is_refused():
    with pytest.raises(binding.UnsupportedError, match=r"7\.5"):
        case_of("f16", 8, 128, 128).plan(card("T4", 75, 40, 64, 4, 0.3e12))
