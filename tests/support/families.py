"""The pairs of operand formats that users bring, and the epilogues that they ask for."""

from support.binding import Activation, GlobalScale, ScaleRule, Type
from support.case import Case, Format, Spread
from support.formats import NIBBLES

F16 = Format(Type.F16)
BF16 = Format(Type.BF16)
FP8 = Format(Type.E4M3)
FP8_TENSOR = Format(Type.E4M3, Type.F32)
FP8_ROW = Format(Type.E4M3, Type.F32, 1)
FP8_1X128 = Format(Type.E4M3, Type.F32, 1, 128)
FP8_128X128 = Format(Type.E4M3, Type.F32, 128, 128)
MXFP8 = Format(Type.E4M3, Type.E8M0, 1, 32, "128x4")
MXFP4 = Format(Type.E2M1, Type.E8M0, 1, 32, "128x4")
NVFP4 = Format(Type.E2M1, Type.E4M3, 1, 16, "128x4", global_scale=GlobalScale.DIVIDES)
INT8_ROW = Format(Type.I8, Type.F32, 1)
INT4_1X128 = Format(Type.I4, Type.BF16, 1, 128)
INT4_AWQ = Format(Type.I4, Type.F16, 1, 128, zero_points="packed")


# The formats of docs/formats.md, as the Python calls lay them out.
DOCUMENTED_FORMATS = {
    "bf16": BF16,
    "f16": F16,
    "fp8": FP8_TENSOR,
    "fp8_row": FP8_ROW,
    "fp8_1x128": FP8_1X128,
    "fp8_128x128": FP8_128X128,
    "mxfp8": MXFP8,
    "mxfp4": MXFP4,
    "nvfp4": NVFP4.but(global_scale=GlobalScale.MULTIPLIES),
    "int8_row": INT8_ROW,
    "int4_1x128": INT4_1X128,
}


def cast_to(format_, rule=ScaleRule.AMAX, source=Type.BF16):
    return format_.but(type=source, cast_type=format_.type, cast_rule=rule, scale_layout="packed")


def prepacked(format_, **changes):
    return format_.but(prepacked=True, **changes)


FAMILIES = {
    "groupwise": (FP8_1X128, FP8_128X128),
    "groupwise_mn_major": (FP8_1X128.but(scale_layout="transposed"), FP8_128X128.but(scale_layout="transposed")),
    "groupwise_e5m2": (FP8_1X128.but(type=Type.E5M2), FP8_128X128.but(type=Type.E5M2)),
    "blockwise": (FP8_128X128, FP8_128X128),
    "1x128_by_1x128": (FP8_1X128.but(scale_layout="transposed_padded"), FP8_1X128),
    "fp8_unscaled": (FP8, FP8),
    "fp8_tensor": (FP8_TENSOR, FP8_TENSOR),
    "fp8_row": (FP8_ROW, FP8_ROW),
    "e4m3_by_e5m2": (FP8_TENSOR, FP8_ROW.but(type=Type.E5M2)),
    "e5m2_by_e4m3": (FP8_ROW.but(type=Type.E5M2), FP8_TENSOR),
    "bf16": (BF16, BF16),
    "f16": (F16, F16),
    "f16_by_bf16": (F16, BF16),
    "bf16_by_f16": (BF16, F16),
    "odd_f16_by_transposed_bf16": (F16.but(layout="odd"), BF16.but(layout="transposed_padded")),
    "mxfp8_by_f16": (MXFP8, F16),
    "mxfp4_by_transposed_f16": (MXFP4.but(scale_layout="packed"), F16.but(layout="transposed_padded")),
    "fp8_1x128_by_bf16": (FP8_1X128, BF16),
    "fp8_128x128_by_transposed_bf16": (FP8_128X128, BF16.but(layout="transposed_padded")),
    "fp8_1x128_by_f16": (FP8_1X128.but(scale_layout="transposed"), F16),
    "fp8_128x128_by_f16": (FP8_128X128, F16),
    "f16_by_transposed": (F16, F16.but(layout="transposed_padded")),
    "bf16_by_transposed": (BF16, BF16.but(layout="transposed_padded")),
    "bf16_both_transposed": (BF16.but(layout="transposed_padded"),) * 2,
    "nvfp4": (NVFP4, NVFP4),
    "nvfp4_8x4_by_shuffled": (NVFP4.but(scale_layout="8x4"), NVFP4.but(shuffled=True)),
    "mxfp4": (MXFP4, MXFP4),
    "mxfp8": (MXFP8, MXFP8),
    "mxfp8_e5m2_linear": (MXFP8.but(type=Type.E5M2, scale_layout="packed"),) * 2,
    "mxfp8_by_e5m2": (MXFP8, MXFP8.but(type=Type.E5M2)),
    "mxfp8_by_mxfp4": (MXFP8, MXFP4),
    "e2m1_with_e8m0_per_16": (MXFP4.but(block_k=16),) * 2,
    "bf16_by_nvfp4": (BF16, NVFP4.but(scale_layout="packed", global_scale=GlobalScale.MULTIPLIES)),
    "f16_by_nvfp4": (F16, NVFP4),
    "bf16_by_mxfp4": (BF16, MXFP4.but(scale_layout="packed")),
    "f16_by_mxfp4": (F16, MXFP4),
    "bf16_by_mxfp8": (BF16, MXFP8),
    "bf16_by_fp8_row": (BF16, FP8_ROW),
    "bf16_by_fp8_128x128": (BF16, FP8_128X128),
    "f16_by_fp8_1x128": (F16, FP8_1X128),
    "f16_by_fp8_row": (F16, FP8_ROW),
    "f16_by_mxfp8": (F16, MXFP8),
    "fp8_row_by_mxfp4": (FP8_ROW, MXFP4),
    "fp8_1x128_by_nvfp4": (FP8_1X128, NVFP4),
    "fp8_1x128_by_mxfp4": (FP8_1X128.but(scale_layout="transposed"), MXFP4.but(scale_layout="packed")),
    "fp8_1x128_by_mxfp8": (FP8_1X128, MXFP8),
    "cast_given_by_fp8_row": (cast_to(FP8_TENSOR, ScaleRule.GIVEN, Type.F16), FP8_ROW),
    "cast_rows_by_fp8_row": (cast_to(FP8_ROW), FP8_ROW),
    "cast_given_by_nvfp4": (cast_to(FP8_ROW, ScaleRule.GIVEN), NVFP4),
    "cast_groupwise_by_mxfp4": (cast_to(FP8_1X128, ScaleRule.POW2, Type.F16), MXFP4),
    "cast_groupwise_by_mxfp8": (cast_to(FP8_1X128), MXFP8),
    "cast_groupwise": (cast_to(FP8_1X128), FP8_128X128),
    "cast_both": (cast_to(FP8_TENSOR, ScaleRule.GIVEN), cast_to(FP8_TENSOR, source=Type.F16).but(layout="transposed")),
    "bf16_by_int4": (BF16, INT4_1X128),
    "f16_by_int4_awq": (F16, INT4_AWQ),
    "bf16_by_int4_1x32_awq": (BF16, INT4_AWQ.but(block_k=32)),
    "f16_by_int4_1x64_transposed_scales": (F16, INT4_AWQ.but(block_k=64, scale_layout="transposed", zero_points="odd")),
    "bf16_by_int4_1x16": (BF16, INT4_1X128.but(block_k=16, scale_type=Type.F32)),
    "bf16_by_int4_1x256": (BF16, INT4_1X128.but(block_k=256, scale_layout="odd")),
    "f16_by_int4_row": (F16, INT4_AWQ.but(block_k=0)),
    "f16_by_int4_1x96": (F16, INT4_1X128.but(block_k=96, scale_type=Type.F32)),
    "bf16_by_int8_1x128": (BF16, INT4_1X128.but(type=Type.I8)),
    "f16_by_int8_row": (F16, INT8_ROW),
    "bf16_by_int8_row": (BF16, INT8_ROW),
    "f16_by_int8_1x32_awq": (F16, INT4_AWQ.but(type=Type.I8, block_k=32)),
    "int8_row": (INT8_ROW, INT8_ROW),
    "int8_tensor": (INT8_ROW.but(block_rows=0),) * 2,
    "cast_int8_row": (cast_to(INT8_ROW), INT8_ROW),
    "cast_int8_row_by_int4": (cast_to(INT8_ROW, source=Type.F16), INT4_1X128),
    "cast_given_by_int4": (cast_to(FP8_ROW, ScaleRule.GIVEN), INT4_AWQ),
    "cast_given_by_int4_1x32": (cast_to(FP8_TENSOR, ScaleRule.GIVEN, Type.F16), INT4_1X128.but(block_k=32)),
    "fp8_row_by_int4": (FP8_ROW, INT4_1X128),
    "bf16_by_packed_nvfp4": (BF16, prepacked(NVFP4)),
    "f16_by_packed_nvfp4": (F16, prepacked(NVFP4, scale_layout="packed")),
    "nvfp4_by_packed_nvfp4": (NVFP4, prepacked(NVFP4)),
    "bf16_by_packed_mxfp4": (BF16, prepacked(MXFP4)),
    "f16_by_packed_mxfp4": (F16, prepacked(MXFP4, layout="padded")),
    "fp8_row_by_packed_mxfp4": (FP8_ROW, prepacked(MXFP4)),
    "fp8_1x128_by_packed_mxfp4": (FP8_1X128, prepacked(MXFP4, scale_layout="packed")),
    "cast_rows_by_packed_mxfp4": (cast_to(FP8_ROW), prepacked(MXFP4)),
    "cast_groupwise_by_packed_mxfp4": (cast_to(FP8_1X128, ScaleRule.POW2, Type.F16), prepacked(MXFP4)),
    "cast_given_by_packed_mxfp4": (cast_to(FP8_TENSOR, ScaleRule.GIVEN), prepacked(MXFP4)),
    "bf16_by_packed_int4": (BF16, prepacked(INT4_1X128)),
    "f16_by_packed_int4_awq": (F16, prepacked(INT4_AWQ)),
    "bf16_by_packed_int4_1x256_awq": (BF16, prepacked(INT4_AWQ, block_k=256, scale_layout="transposed")),
    "bf16_by_packed_int4_1x32": (BF16, prepacked(INT4_1X128, block_k=32)),
    "f16_by_packed_int4_1x32": (F16, prepacked(INT4_1X128, block_k=32)),
    "f16_by_packed_int4_1x32_awq": (F16, prepacked(INT4_AWQ, block_k=32, zero_points="odd")),
}

# No portable kernel but the general one applies a scale of A for each 128 of K to integer weights.
FP8_BLOCKS_BY_INTEGERS = {
    "fp8_1x128_by_int4_awq": (FP8_1X128, INT4_AWQ),
    "fp8_128x128_by_int4_1x64": (FP8_128X128, INT4_1X128.but(block_k=64)),
    "fp8_1x128_by_int4_1x32_awq": (FP8_1X128.but(scale_layout="transposed"), INT4_AWQ.but(block_k=32)),
    "fp8_1x128_by_int4_1x16_awq": (FP8_1X128, INT4_AWQ.but(block_k=16)),
    "fp8_1x128_by_int8_row": (FP8_1X128, INT8_ROW),
    "fp8_128x128_by_int8_1x128": (FP8_128X128, INT4_1X128.but(type=Type.I8)),
    "fp8_1x128_by_int8_1x32_awq": (FP8_1X128, INT4_AWQ.but(type=Type.I8, block_k=32)),
    "fp8_1x128_by_int8_1x16": (FP8_1X128, INT4_1X128.but(type=Type.I8, block_k=16)),
    "fp8_1x128_by_packed_int4_awq": (FP8_1X128, prepacked(INT4_AWQ)),
    "fp8_1x128_by_packed_int4_1x32": (FP8_1X128, prepacked(INT4_1X128, block_k=32)),
}
FAMILIES |= FP8_BLOCKS_BY_INTEGERS

BIAS = Spread(Type.BF16, "n")
EPILOGUES = {
    "bf16": {"d_type": Type.BF16},
    "f16": {"d_type": Type.F16},
    "e4m3": {"d_type": Type.E4M3, "output_scale": 4.0},
    "e5m2": {"d_type": Type.E5M2},
    "alpha": {"alpha": Spread(Type.F32, ""), "d_type": Type.BF16},
    "alpha_per_row": {"alpha": Spread(Type.F32, "m"), "bias": Spread(Type.F32, "mn")},
    "alpha_per_column": {"alpha": Spread(Type.F16, "n"), "output_scale": 0.3},
    "bias_relu": {"bias": BIAS, "activation": Activation.RELU, "d_type": Type.BF16},
    "accumulate": {"c_type": Type.F32, "c_layout": "in_place"},
    "add_c": {"c_type": Type.BF16, "c_layout": "odd", "d_type": Type.F16},
    "gelu": {"activation": Activation.GELU, "d_type": Type.F16},
    "gelu_tanh": {"activation": Activation.GELU_TANH, "bias": Spread(Type.F16, "n")},
    "silu": {"activation": Activation.SILU, "d_type": Type.BF16},
    "swiglu": {"activation": Activation.SWIGLU, "bias": BIAS, "d_type": Type.BF16},
    "swiglu_oss": {"activation": Activation.SWIGLU_OSS, "bias": BIAS, "c_type": Type.F16},
    "relu2": {"activation": Activation.RELU2, "d_type": Type.BF16},
    "geglu": {"activation": Activation.GEGLU, "d_type": Type.BF16},
    "geglu_tanh": {"activation": Activation.GEGLU_TANH, "bias": BIAS, "gate_limit": 20.0},
    "swiglu_clamped": {"activation": Activation.SWIGLU, "gate_limit": 1.5, "d_type": Type.BF16},
    "padded_output": {"d_type": Type.BF16, "d_layout": "padded"},
    "odd_output": {"d_type": Type.BF16, "d_layout": "odd"},
    "transposed_output": {"d_type": Type.F16, "d_layout": "transposed"},
}


def case_of(family, m, n, k, **options):
    """A case in a family, with n and k raised to the next that the formats allow."""
    a, b = FAMILIES[family]
    n += -n % 32 if b.shuffled else 0
    k += k % 2 if a.type in NIBBLES or b.type in NIBBLES else 0
    k += -k % (128 if b.block_k % 128 == 0 else 64) if b.prepacked else 0
    return Case(m, n, k, a, b, **options)
