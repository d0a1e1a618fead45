"""Products that reach a tuned GPU kernel through a chain of pre-passes, or with their scales in the epilogue."""

import pytest
from support.binding import Grouping, ScaleRule, Type
from support.case import Case
from support.families import BF16, F16, FP8_1X128, FP8_ROW, FP8_TENSOR, INT4_AWQ, INT8_ROW, MXFP4, MXFP8, NVFP4, cast_to
from support.groups import grouped
from support.problem import check_all

PAIRS = {
    "fp8_row_by_bf16": (FP8_ROW, BF16),
    "e5m2_by_f16": (FP8_TENSOR.but(type=Type.E5M2), F16),
    "mxfp8_by_bf16": (MXFP8, BF16),
    "mxfp4_by_transposed": (MXFP4.but(scale_layout="packed"), BF16.but(layout="transposed_padded")),
    "nvfp4_by_f16": (NVFP4, F16),
    "odd_nvfp4_by_bf16": (NVFP4.but(layout="odd"), BF16.but(layout="odd")),
    "fp8_row_by_nvfp4": (FP8_ROW, NVFP4),
    "fp8_by_mxfp8": (FP8_TENSOR, MXFP8),
    "cast_mxfp4": (cast_to(MXFP4, ScaleRule.POW2), MXFP4),
    "cast_nvfp4": (cast_to(NVFP4), NVFP4),
    "cast_mxfp8_by_bf16": (cast_to(MXFP8), BF16),
    "int8_row_by_f16": (INT8_ROW, F16),
    "int8_row_by_int4_awq": (INT8_ROW, INT4_AWQ.but(block_k=32)),
    "int8_row_by_int8_with_zero_points": (INT8_ROW, INT8_ROW.but(zero_points="packed")),
    "f16_by_bf16": (F16, BF16),
    "transposed_bf16_by_odd_f16": (BF16.but(layout="transposed_padded"), F16.but(layout="odd")),
    "odd_mxfp4_by_f16": (MXFP4.but(layout="odd"), F16),
    "mxfp8_e5m2_by_f16": (MXFP8.but(type=Type.E5M2), F16),
    "cast_groupwise_by_f16": (cast_to(FP8_1X128), F16),
    "cast_groupwise_by_int4_awq": (cast_to(FP8_1X128), INT4_AWQ),
    "int8_row_by_nvfp4": (INT8_ROW, NVFP4),
    "int8_row_by_fp8_1x128": (INT8_ROW, FP8_1X128),
    "mxfp8_by_odd_int4": (MXFP8, INT4_AWQ.but(layout="odd")),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_routed_pairs(device, pair):
    cases = [Case(m, 136, k, *PAIRS[pair], d_type=Type.BF16) for m, k in [(1, 640), (70, 202), (150, 1024)]]
    cases += [grouped(cases[0], grouping, [20, 0, 45]) for grouping in (Grouping.OFFSETS, Grouping.MASKED)]
    kernels = [None] if device == "cpu" else [None, "portable"]
    check_all([case.but(kernel=kernel) for case in cases for kernel in kernels], device)
