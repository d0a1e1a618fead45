"""DeepGEMM's casts to FP8 and FP4, and their inverses."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod

from scalemm._arrays import New, Tensor, dtype_name, framework_of
from scalemm._checks import check_blocks, check_choice, check_rank, round_up
from scalemm._forms import F32, FP4, FP8, REAL, Operand, Quantize, ScaleRule
from scalemm._tracing import traceable
from scalemm.peers._fp4 import transpose_packed_fp4

__all__ = [
    "align",
    "cast_back_from_fp4",
    "cast_back_from_fp8",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
]

_MANTISSA_BITS = 23


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def align(x: int, y: int) -> int:
    return round_up(x, y)


@traceable
def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Each magnitude raised to a power of two from 2^-126 to 2^127, as f32."""
    framework = framework_of(x, "x")
    bits = framework.view(framework.convert(abs(x), "float32"), "int32").clip(1, 254 << _MANTISSA_BITS)
    return framework.view((bits - 1 >> _MANTISSA_BITS) + 1 << _MANTISSA_BITS, "float32")


@traceable
def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """The exponents of f32 scales, four to an int32 along the last axis. Spare bytes are zero."""
    framework = framework_of(x, "x")
    check_choice("the dtype of x", dtype_name(x.dtype), ("float32",))
    blocks = x.shape[-1]
    exponents = framework.full(x, (*x.shape[:-1], round_up(blocks, 4)), 0, "uint8")
    exponents[..., :blocks] = framework.view(x, "int32") >> _MANTISSA_BITS
    return framework.view(exponents, "int32")


def exponents_of(packed_sf: Tensor) -> Tensor:
    """The bytes of int32 words with any strides, as contiguous uint8."""
    framework = framework_of(packed_sf, "packed_sf")
    check_choice("the dtype of packed_sf", dtype_name(packed_sf.dtype), ("int32",))
    words = framework.empty(packed_sf, packed_sf.shape, "int32")
    words[...] = packed_sf
    return framework.view(words, "uint8")


def powers_of_two(exponents: Tensor) -> Tensor:
    framework = framework_of(exponents, "the exponents")
    return framework.view(framework.convert(exponents, "int32") << _MANTISSA_BITS, "float32")


@traceable
def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    """The inverse of `pack_ue8m0_to_int`."""
    return powers_of_two(exponents_of(packed_sf))


@cache
def _form(is_fp4: bool, block_rows: int, block_k: int, use_ue8m0: bool = False, inverse: bool = False) -> Quantize:
    rule = ScaleRule.POW2 if use_ue8m0 else ScaleRule.AMAX
    quantized = Operand("the elements", FP4 if is_fp4 else FP8, "sf", F32, block_rows, block_k, scale_rule=rule)
    return Quantize(Operand("x", REAL), quantized, floors_amax=True, inverse=inverse)


def _cast(x: Tensor, use_ue8m0: bool, block_rows: int, block_k: int, is_fp4: bool = False) -> tuple[Tensor, Tensor]:
    """A `block_k` of 0 is the whole row."""
    framework = framework_of(x, "x")
    check_rank("x", x, 2)
    rows, k = x.shape
    if is_fp4 and k % 2:
        raise ValueError(f"x has shape {tuple(x.shape)} but FP4 needs an even K")
    data = New((rows, k // 2), "uint8") if is_fp4 else New(x.shape, "float8_e4m3fn")
    scales = New((ceil_div(rows, block_rows), ceil_div(k, block_k) if block_k else 1), "float32")
    _, data, scales = framework.call(_form(is_fp4, block_rows, block_k, use_ue8m0), x, (x, data, scales))
    return data, scales


def _gran(gran_k: int) -> int:
    check_blocks("gran_k", (gran_k,), 1)
    return gran_k


def _cast_tokens(x: Tensor, use_ue8m0: bool, gran_k: int, is_packed: bool, is_fp4: bool) -> tuple[Tensor, Tensor]:
    if is_packed and not use_ue8m0:
        raise ValueError("use_packed_ue8m0 is True but needs use_ue8m0")
    data, scales = _cast(x, use_ue8m0, 1, _gran(gran_k), is_fp4)
    return data, pack_ue8m0_to_int(scales) if is_packed else scales


@traceable
def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """e4m3 elements and an f32 scale for each 1 x `gran_k` block; `use_ue8m0` raises scales to powers of two."""
    return _cast_tokens(x, use_ue8m0, gran_k, use_packed_ue8m0, False)


@traceable
def per_token_cast_to_fp4(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """As `per_token_cast_to_fp8`, with two e2m1 elements to an int8, none of which is -0."""
    data, scales = _cast_tokens(x, use_ue8m0, gran_k, use_packed_ue8m0, True)
    signs_of_nonzeros = (data & 0x77) + 0x77 & 0x88
    return framework_of(x, "x").view(data & (signs_of_nonzeros | 0x77), "int8"), scales


@traceable
def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """As `per_token_cast_to_fp8`, for `gran_k` x `gran_k` blocks."""
    return _cast(x, use_ue8m0, _gran(gran_k), gran_k)


@traceable
def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """As `per_token_cast_to_fp8`, for `gran_k` x 1 blocks."""
    return _cast(x, use_ue8m0, _gran(gran_k), 1)


def permuted(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.permute(*axes) if hasattr(x, "permute") else x.transpose(*axes)


@traceable
def per_custom_dims_cast_to_fp8(x: Tensor, dims: Sequence[int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """e4m3 elements, and an f32 scale for each index along the axes in `dims`. Its axes of size 1 are dropped."""
    framework = framework_of(x, "x")
    for axis in dims:
        check_choice("an axis in dims", axis, range(x.ndim))
    order = sorted(range(x.ndim), key=lambda axis: axis not in dims)
    moved, kept = permuted(x, order), len(set(dims))
    data, scales = _cast(moved.reshape(prod(moved.shape[:kept]), prod(moved.shape[kept:])), use_ue8m0, 1, 0)
    result = framework.empty(x, x.shape, "uint8")
    permuted(result, order)[...] = framework.view(data, "uint8").reshape(moved.shape)
    return framework.view(result, data.dtype), scales.reshape(moved.shape[:kept]).squeeze()


def _cast_back(data: Tensor, sf: Tensor, gran_k: int, is_packed: bool, is_fp4: bool) -> Tensor:
    framework = framework_of(data, "the elements")
    check_rank("the elements", data, 2)
    rows, k = data.shape[0], data.shape[1] * (2 if is_fp4 else 1)
    scales = unpack_ue8m0_from_int(sf)[..., : ceil_div(k, _gran(gran_k))] if is_packed else sf
    form = _form(is_fp4, 1, _gran(gran_k), inverse=True)
    return framework.call(form, data, (New((rows, k), "float32"), data, scales))[0]


@traceable
def cast_back_from_fp4(packed: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Tensor:
    """The f32 values of what `per_token_cast_to_fp4` returned."""
    return _cast_back(packed, sf, gran_k, use_packed_ue8m0, True)


@traceable
def cast_back_from_fp8(x_fp8: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Tensor:
    """The f32 values of what `per_token_cast_to_fp8` returned."""
    return _cast_back(x_fp8, sf, gran_k, use_packed_ue8m0, False)
