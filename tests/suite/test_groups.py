"""Ragged groups, padding that must not leak, and counts that break the rules."""

import pytest
import torch
from support import binding
from support.bad_counts import BAD_COUNTS, bad_case
from support.binding import Grouping, Type
from support.families import case_of
from support.groups import grouped
from support.problem import Problem, check, check_all

FAMILIES = ["groupwise", "groupwise_mn_major", "bf16", "nvfp4", "mxfp8_by_mxfp4", "bf16_by_mxfp4"]
each_family = pytest.mark.parametrize("family", FAMILIES)


def offsets_case(family, m, offsets, n=72, k=256, **options):
    return case_of(family, m, n, k, grouping=Grouping.OFFSETS, groups=len(offsets) - 1, counts=offsets, **options)


@pytest.mark.parametrize("m", [1, 7, 32])
def test_padding_of_tiled_scales_changes_no_bit(device, m):
    cases = [case_of("nvfp4", m, 256, 512, d_type=Type.BF16, padding=byte) for byte in (0x00, 0x7E, 0x7F)]
    first, *others = (check(case, device).d.codes for case in cases)
    assert all(torch.equal(first, other) for other in others)


@each_family
@pytest.mark.parametrize("padding", [0x7F, 0xFF], ids=hex)  # As an f32 scale the first is huge, and the second NaN.
def test_unused_rows_do_not_leak(device, family, padding):
    case = case_of(family, 0, 136, 384, padding=padding)
    groupings = (Grouping.OFFSETS, Grouping.ALIGNED_ENDS, Grouping.MASKED, Grouping.ROW_INDEX)
    check_all((grouped(case, grouping, [1, 33, 5], 128) for grouping in groupings), device)


def test_rows_past_a_mask_keep_their_values(device):
    masks = (2, 3, 0, 0, 1)
    problem = Problem(case_of("nvfp4", 8, 128, 256, grouping=Grouping.MASKED, groups=5, counts=masks), device)
    problem.output.fill_(7)
    problem.run()
    assert (problem.output == 7).all(2).tolist() == [[row >= mask for row in range(8)] for mask in masks]


@each_family
@pytest.mark.parametrize("zero_unused_rows", [False, True])
def test_ragged_offsets(device, family, zero_unused_rows):
    offsets = [(0, 16, 40), (0, 0, 16, 16, 40, 40), (0, 0, 0), (9, 10, 64)]
    check_all((offsets_case(family, 64, each, zero_unused_rows=zero_unused_rows) for each in offsets), device)


@each_family
def test_the_padding_of_aligned_groups_can_be_zeroed(device, family):
    case = case_of(family, 70, 72, 256, grouping=Grouping.ALIGNED_ENDS, group_alignment=16, zero_unused_rows=True)
    ends = [(5, 5, 32, 33), (0, 0), (3, 7, 66)]
    check_all((case.but(groups=len(each), counts=each) for each in ends), device)


@pytest.mark.parametrize("alignment", [1, 8, 0])
def test_the_padding_after_indexed_rows_can_be_zeroed(device, alignment):
    counts = (-1,) * 3 + (2,) * 10 + (-1, 0) + (-1,) * 250 + (1,) * 7 + (-1,) * 20 + (1, -1)
    case = case_of("groupwise", len(counts), 72, 256, grouping=Grouping.ROW_INDEX, groups=3, counts=counts)
    case = case.but(group_alignment=alignment, zero_unused_rows=True, d_type=Type.BF16)
    check(case, device)


def test_offsets_need_no_alignment(device):
    n = 4096 if device == "cuda" else 40
    check(offsets_case("groupwise", 262, (0, 1, 4, 133, 133, 262), n, 7168, d_type=Type.BF16), device)


@pytest.mark.parametrize("family", ["nvfp4", "mxfp8_by_mxfp4"])
def test_scales_padded_per_group(device, family):
    case = offsets_case(family, 300, (0, 4, 260, 260, 300), k=192)
    check(case.but(a=case.a.but(scale_layout="128x4_per_group")), device)


@each_family
def test_small_capacities_and_skipped_blocks(device, family):
    case = case_of(family, 0, 72, 256, groups=3)
    masked = [case.but(m=m, grouping=Grouping.MASKED, counts=(m, 0, m - 3)) for m in (8, 16, 32)]
    skipped = case.but(m=384, grouping=Grouping.ROW_INDEX, counts=(2,) * 128 + (-1,) * 128 + (0,) * 100 + (-1,) * 28)
    check_all([*masked, skipped], device)


def test_each_row_in_a_group_of_its_own_choice(device):
    counts = tuple(row * row % 7 - 1 for row in range(50))
    check(case_of("groupwise", 50, 72, 256, grouping=Grouping.ROW_INDEX, groups=6, counts=counts), device)


@pytest.mark.parametrize("grouping", [Grouping.OFFSETS, Grouping.ALIGNED_ENDS, Grouping.MASKED, Grouping.ROW_INDEX])
def test_1024_groups(device, grouping):
    sizes = [group % 5 if group % 9 == 6 or group == 1023 else 0 for group in range(1024)]
    check(grouped(case_of("groupwise", 0, 16, 128), grouping, sizes, 2), device)


def test_no_groups(device):
    check(offsets_case("groupwise", 8, (0,)), device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BAD_COUNTS)
def test_bad_counts_on_the_device_are_made_safe(name):
    check_all((bad_case(name, family) for family in ("1x128_by_1x128", "bf16", "nvfp4")), "cuda")


@pytest.mark.parametrize("name", BAD_COUNTS)
def test_bad_counts_on_the_host_are_refused(name):
    problem = Problem(bad_case(name, "1x128_by_1x128"), "cpu")
    with pytest.raises(binding.InvalidError, match="counts"):
        problem.run()
    assert (problem.d.memory == 0xFF).all()
