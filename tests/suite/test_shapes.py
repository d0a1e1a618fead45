"""Awkward shapes and layouts, with the kernel left to the plan. The CPU takes the long axes one at a time."""

import pytest
import torch
from support.binding import Grouping, Type
from support.case import STRIDED_LAYOUTS
from support.families import BIAS, EPILOGUES, FAMILIES, case_of
from support.groups import grouped
from support.problem import Problem, check, check_all


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(device, family):
    shapes = [(1, 264, 1024, "normal"), (19, 130, 416, "exact"), (150, 136, 288, "outliers")]
    if device == "cuda":
        shapes += [(16, 4096, 4096, "same_sign"), (1030, 2056, 1056, "normal")]
    check_all((case_of(family, m, n, k, data=data, d_type=Type.BF16) for m, n, k, data in shapes), device)


@pytest.mark.parametrize("family", ["groupwise", "groupwise_mn_major"])
@pytest.mark.parametrize("m", [1, 2, 3, 5, 83, 4097])
def test_partly_used_scale_blocks(device, family, m):
    shapes = [(n, k) for n in (576, 2112) for k in (576, 7168)]
    if device == "cpu":
        shapes = [(136, 144)] if m > 100 else [(576, 576), (2112, 64), (64, 7168)]
    check_all((case_of(family, m, n, k, d_type=Type.BF16) for n, k in shapes), device)


@pytest.mark.parametrize(("n", "k"), [(13653, 5120), (5120, 13653)])
def test_odd_extents_need_no_padding(device, n, k):
    if device == "cpu":
        n, k = (n, 48) if n > k else (48, k)
    check(case_of("fp8_tensor", 3, n, k, bias=BIAS, d_type=Type.BF16), device)


def test_row_scales_in_buffers_of_exact_size(device):
    shape = (8352, 1536, 4096) if device == "cuda" else (8352, 24, 64)
    problem = check(case_of("fp8_row", *shape, d_type=Type.BF16), device)
    info = problem.plan.info
    spans = [array.bytes for array in (problem.a.data, problem.a.scales, problem.b.data, problem.b.scales, problem.d)]
    assert spans == [info.a_bytes, info.a_scales_bytes, info.b_bytes, info.b_scales_bytes, info.d_bytes]


@pytest.mark.parametrize("family", ["groupwise", "bf16", "bf16_by_nvfp4"])
def test_small_groups_with_ragged_n_and_k(device, family):
    check(grouped(case_of(family, 0, 200, 160, d_type=Type.BF16), Grouping.OFFSETS, [3, 5]), device)


@pytest.mark.parametrize("family", ["groupwise", "bf16", "nvfp4"])
def test_empty_axes(device, family):
    check_all((case_of(family, *shape) for shape in [(0, 16, 128), (16, 0, 128), (0, 0, 0)]), device)
    check_all((case_of(family, 5, 24, 0, **EPILOGUES[name]) for name in ("bias_relu", "swiglu_oss")), device)


@pytest.mark.parametrize("family", ["groupwise", "bf16", "mxfp8_e5m2_linear", "bf16_by_mxfp4"])
@pytest.mark.parametrize("layout", STRIDED_LAYOUTS[1:])
def test_a_view_gives_the_result_of_a_copy(device, family, layout):
    case = case_of(family, 37, 150, 416, grouping=Grouping.BATCHED, groups=2, data="exact", d_type=Type.BF16)
    views = [
        case.but(a=case.a.but(layout=layout)),
        case.but(a=case.a.but(scale_layout=layout), b=case.b.but(scale_layout=layout)),
        case.but(d_layout=layout),
    ]
    if case.b.type != Type.E2M1 or layout in ("padded", "odd"):
        views.append(case.but(b=case.b.but(layout=layout)))
    copy = check(case, device).output
    for view in views:
        assert torch.equal(check(view, device).output, copy), view


@pytest.mark.parametrize("family", ["groupwise", "bf16"])
def test_a_zero_stride_shares_an_operand_across_the_batch(device, family):
    case = case_of(family, 20, 40, 256, grouping=Grouping.BATCHED, groups=3)
    problem = Problem(case.but(b=case.b.but(layout="padded")), device)
    problem.b.codes[1:] = problem.b.codes[0]
    desc = problem.case.descriptor()
    desc.b.group_stride = 0
    problem.replan(desc).run().check()
