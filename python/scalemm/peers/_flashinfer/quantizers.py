"""FlashInfer's quantisers for NVFP4, MXFP4 and MXFP8, and their inverses."""

from __future__ import annotations

from enum import IntEnum
from functools import cache
from math import prod
from typing import NamedTuple

from scalemm._arrays import DType, New, Tensor, as_tensor, framework_of, strides_of
from scalemm._checks import ceil_div, check_choice, check_count, check_rank, choose, round_up
from scalemm._forms import (
    FP4,
    FP8,
    REAL,
    TYPE_NAMES,
    Axes,
    GlobalScale,
    Grouping,
    Operand,
    Quantize,
    RowOrder,
    ScaleLayout,
    ScaleRule,
    Type,
    Types,
    type_named,
)
from scalemm._scale_notes import Note, with_note
from scalemm._tracing import traceable
from scalemm.peers._flashinfer.blockscaled import groups_last, six_axis_view
from scalemm.peers._flashinfer.tiles import checked_tiles, layout_name


class SfLayout(IntEnum):
    """Where one-byte scales lie: in tiles of 128 or 8 rows by 4 blocks, or in plain rows."""

    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


_LAYOUTS = {
    SfLayout.layout_128x4: (ScaleLayout.TILED_128X4, 128),
    SfLayout.layout_8x4: (ScaleLayout.TILED_8X4, 8),
    SfLayout.layout_linear: (ScaleLayout.STRIDED, 1),
}


class _Scheme(NamedTuple):
    element: Type
    scale: Type
    block: int
    layout: SfLayout
    shuffled: bool = False
    global_scale: GlobalScale = GlobalScale.DIVIDES

    def scales_shape(self, rows: int, k: int) -> tuple[int, int]:
        blocks = ceil_div(k, self.block)
        if self.layout == SfLayout.layout_linear:
            return rows, blocks
        return round_up(rows, choose("the scale layout", self.layout, _LAYOUTS)[1]), round_up(blocks, 4)


@cache
def _form(scheme: _Scheme, names: tuple[str, str, str, str], inverse: bool = False, masked: bool = False) -> Quantize:
    real_name, data_name, scale_name, global_name = names
    if scheme.shuffled and scheme.layout != SfLayout.layout_128x4:
        raise ValueError(f"sfLayout is {scheme.layout!r} but must be layout_128x4 with do_shuffle")
    quantized = Operand(
        data_name,
        FP4 if scheme.element == Type.E2M1 else FP8,
        scale_name,
        Types.or_bytes(scheme.scale),
        1,
        scheme.block,
        choose("the scale layout", scheme.layout, _LAYOUTS)[0],
        axes=Axes.FOLDED,
        row_order=RowOrder(scheme.shuffled),
        global_name=global_name,
        global_scale=scheme.global_scale,
        scale_rule=ScaleRule.AMAX,
    )
    grouping = Grouping.MASKED if masked else Grouping.DENSE
    return Quantize(Operand(real_name, REAL, axes=Axes.FOLDED), quantized, grouping, inverse=inverse)


def _check_blocks(name: str, x: Tensor, block: int) -> None:
    framework_of(x, name)
    if x.ndim == 0 or x.shape[-1] % block:
        raise ValueError(f"{name} has shape {tuple(x.shape)} but K must be a multiple of the block size, {block}")


def _quantize(
    scheme: _Scheme, name: str, x: Tensor, global_name: str = "", global_scale: Tensor | float | None = None
) -> tuple[Tensor, Tensor]:
    _check_blocks(name, x, scheme.block)
    framework = framework_of(x, name)
    *leading, k = x.shape
    rows = prod(leading)
    if scheme.shuffled and rows % 32:
        raise ValueError(f"{name} has {rows} rows but do_shuffle needs a multiple of 32")
    data = New((*leading, k // 2), "uint8") if scheme.element == Type.E2M1 else New(x.shape, TYPE_NAMES[scheme.element])
    scales = New(scheme.scales_shape(rows, k), "uint8")
    form = _form(scheme, (name, "the elements", "the scales", global_name))
    real = x.reshape(rows, k) if x.ndim > 2 else x
    _, data, scales, _ = framework.call(form, x, (real, data, scales, as_tensor(global_scale, x)))
    return data, with_note(scales, Note(layout_name(form.quantized), rows))


def _quantize_fp4(
    scheme: _Scheme, backend: str, name: str, x: Tensor, global_name: str = "", global_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    check_choice("backend", backend, ("cuda", "cute-dsl"))
    check_choice("sf_vec_size", scheme.block, (16,) if scheme.scale == Type.E4M3 else (16, 32))
    framework_of(x, name)
    strides = strides_of(x)
    if x.ndim < 2 or strides[-2] != 1 or strides[-1] == 1:
        return _quantize(scheme, name, x, global_name, global_scale)
    data, scales = _quantize(scheme, name, x.swapaxes(-1, -2), global_name, global_scale)
    return data.swapaxes(-1, -2), scales.T


@traceable
def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
) -> tuple[Tensor, Tensor]:
    """Quantises `input` (..., K) to FP4, and returns uint8 elements (..., K/2) and uint8 scales.

    With e4m3 scales a value is `element * scale / global_scale`; e8m0 scales have no use for a global scale. A
    column-major input is quantised down its columns, and both results come back transposed.
    """
    layout = SfLayout(is_sf_8x4_layout) if is_sf_swizzled_layout else SfLayout.layout_linear
    kind = GlobalScale.MULTIPLIES if is_global_scale_inversed else GlobalScale.DIVIDES
    scheme = _Scheme(Type.E2M1, Type.E8M0 if sf_use_ue8m0 else Type.E4M3, sf_vec_size, layout, global_scale=kind)
    return _quantize_fp4(scheme, backend, "input", input, "global_scale", None if sf_use_ue8m0 else global_scale)


@traceable
def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor | None,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`fp4_quantize` to NVFP4, usually with `a_global_sf = 448 * 6 / amax`.

    `do_shuffle` puts the rows in the order that `mm_fp4(..., backend="trtllm")` reads.
    """
    if per_token_activation or expanded_idx_to_permuted_idx is not None:
        raise NotImplementedError("per_token_activation and expanded_idx_to_permuted_idx must keep their defaults")
    scheme = _Scheme(Type.E2M1, Type.E4M3, sf_vec_size, sfLayout, do_shuffle)
    return _quantize_fp4(scheme, backend, "a", a, "a_global_sf", a_global_sf)


@traceable
def mxfp4_quantize(
    a: Tensor, backend: str = "cuda", enable_pdl: bool | None = None, sfLayout: SfLayout = SfLayout.layout_128x4
) -> tuple[Tensor, Tensor]:
    """`fp4_quantize` to MXFP4: an e8m0 scale for 32 elements, rounded up so that nothing clips."""
    return _quantize_fp4(_Scheme(Type.E2M1, Type.E8M0, 32, sfLayout), backend, "a", a)


def _mxfp8(is_swizzled: bool, layout: SfLayout | None) -> _Scheme:
    if layout is None:
        layout = SfLayout.layout_128x4 if is_swizzled else SfLayout.layout_linear
    return _Scheme(Type.E4M3, Type.E8M0, 32, layout)


@traceable
def mxfp8_quantize(
    input: Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    sf_swizzle_layout: SfLayout | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantises `input` (..., K) to e4m3, with K padded to `alignment` by zeros, and flat uint8 e8m0 scales."""
    check_choice("backend", backend, ("cuda", "cute-dsl"))
    check_count("alignment", alignment)
    _check_blocks("input", input, 32)
    k = input.shape[-1]
    if k % alignment:
        if alignment % 32:
            raise ValueError(f"alignment is {alignment} but must be a multiple of 32")
        padded = framework_of(input, "input").full(input, (*input.shape[:-1], round_up(k, alignment)), 0, input.dtype)
        padded[..., :k] = input
        input = padded
    data, scales = _quantize(_mxfp8(is_sf_swizzled_layout, sf_swizzle_layout), "input", input)
    return data, scales.reshape(-1)


@traceable
def scaled_fp4_grouped_quantize(a: Tensor, mask: Tensor, a_global_sf: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises the first `mask[g]` rows of each `a[g]` to NVFP4, as `grouped_gemm_nt_masked` takes its `lhs`.

    `a` is (G, M, K), and `a_global_sf` has one value or one for each group. Rows past a mask are not written.
    """
    _check_blocks("a", a, 16)
    check_rank("a", a, 3)
    framework = framework_of(a, "a")
    groups, rows, k = a.shape
    data = New((groups, rows, k // 2), "uint8")
    scheme = _Scheme(Type.E2M1, Type.E4M3, 16, SfLayout.layout_128x4)
    scales = New((groups, *scheme.scales_shape(rows, k)), "float8_e4m3fn")
    form = _form(scheme, ("a", "the elements", "the scales", "a_global_sf"), masked=True)
    _, data, scales, *_ = framework.call(form, a, (a, data, scales, as_tensor(a_global_sf, a), mask))
    return groups_last(data), six_axis_view(with_note(scales, Note("128x4", rows)), groups, rows, k // 16)


def _dequantize(
    scheme: _Scheme, names: tuple[str, str], data: Tensor, scales: Tensor, global_scale: Tensor | None, dtype: DType
) -> Tensor:
    framework = framework_of(data, names[0])
    kind = type_named("dtype", dtype, Type.F32, Type.F16, Type.BF16)
    *leading, k = data.shape
    k *= 2 if scheme.element == Type.E2M1 else 1
    shape = scheme.scales_shape(prod(leading), k)
    if scheme.layout == SfLayout.layout_linear and prod(getattr(scales, "shape", (-1,))) == prod(shape):
        scales = scales.reshape(shape)
    real = New((*leading, k), TYPE_NAMES[kind])
    form = _form(scheme, ("the result", *names, "a_global_sf"), inverse=True)
    scales = checked_tiles(form.quantized, data, scales)
    return framework.call(form, data, (real, data, scales, as_tensor(global_scale, data)))[0]


@traceable
def nvfp4_dequantize(
    a_fp4: Tensor,
    a_sf: Tensor,
    a_global_sf: Tensor | None,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    *,
    dtype: DType = "float32",
) -> Tensor:
    """The inverse of `nvfp4_quantize`."""
    scheme = _Scheme(Type.E2M1, Type.E4M3, 16, sfLayout, do_shuffle)
    return _dequantize(scheme, ("a_fp4", "a_sf"), a_fp4, a_sf, a_global_sf, dtype)


@traceable
def mxfp4_dequantize(
    a_fp4: Tensor, a_sf: Tensor, sfLayout: SfLayout = SfLayout.layout_128x4, *, dtype: DType = "float32"
) -> Tensor:
    """The inverse of `mxfp4_quantize`."""
    return _dequantize(_Scheme(Type.E2M1, Type.E8M0, 32, sfLayout), ("a_fp4", "a_sf"), a_fp4, a_sf, None, dtype)


@traceable
def mxfp8_dequantize(
    input: Tensor,
    scale_tensor: Tensor,
    is_sf_swizzled_layout: bool = True,
    sf_swizzle_layout: SfLayout | None = None,
    *,
    dtype: DType = "float32",
) -> Tensor:
    """The inverse of `mxfp8_quantize`."""
    scheme = _mxfp8(is_sf_swizzled_layout, sf_swizzle_layout)
    return _dequantize(scheme, ("input", "scale_tensor"), input, scale_tensor, None, dtype)
