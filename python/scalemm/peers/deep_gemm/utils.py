"""DeepGEMM's casts to FP8 and its helpers for the layout of scales."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from scalemm._arrays import New, Tensor, dtype_name, framework_of, strides_of
from scalemm._checks import ceil_div, check_blocks, check_choice, check_count, check_rank, round_up
from scalemm._forms import F32, FP8, REAL, Operand, Quantize, ScaleRule
from scalemm._tracing import traceable
from scalemm.peers.deep_gemm._settings import (
    get_k_alignment_for_contiguous_layout,
    get_m_alignment_for_contiguous_layout,
    get_mk_alignment_for_contiguous_layout,
    get_theoretical_mk_alignment_for_contiguous_layout,
    set_mk_alignment_for_contiguous_layout,
)

__all__ = [
    "align",
    "ceil_div",
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_token_cast_to_fp8",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]

align = round_up


@cache
def _cast_form(block_rows: int, block_k: int, use_ue8m0: bool) -> Quantize:
    rule = ScaleRule.POW2 if use_ue8m0 else ScaleRule.AMAX
    quantized = Operand("the elements", FP8, "the scales", F32, block_rows, block_k, scale_rule=rule)
    return Quantize(Operand("x", REAL), quantized, floors_amax=True)


def _cast(x: Tensor, use_ue8m0: bool, gran_k: int, block_rows: int, block_k: int) -> tuple[Tensor, Tensor]:
    framework = framework_of(x, "x")
    check_rank("x", x, 2)
    check_blocks("gran_k", (gran_k,), 1)
    data = New(x.shape, "float8_e4m3fn")
    scales = New((ceil_div(x.shape[0], block_rows), ceil_div(x.shape[1], block_k)), "float32")
    _, data, scales = framework.call(_cast_form(block_rows, block_k, use_ue8m0), x, (x, data, scales))
    return data, scales


@traceable
def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """e4m3 elements and an f32 scale for each 1 x `gran_k` block; `use_ue8m0` raises scales to powers of two."""
    if use_packed_ue8m0 and not use_ue8m0:
        raise ValueError("use_packed_ue8m0 is True but needs use_ue8m0")
    data, scales = _cast(x, use_ue8m0, gran_k, 1, gran_k)
    return data, _pack_exponents(scales) if use_packed_ue8m0 else scales


@traceable
def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """As `per_token_cast_to_fp8`, for `gran_k` x `gran_k` blocks."""
    return _cast(x, use_ue8m0, gran_k, gran_k, gran_k)


@traceable
def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """As `per_token_cast_to_fp8`, for `gran_k` x 1 blocks."""
    return _cast(x, use_ue8m0, gran_k, gran_k, 1)


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """The least count of elements, not below `x`, that fills a multiple of 16 bytes."""
    check_choice("element_size", element_size, (1, 2, 4, 8, 16))
    return round_up(x, 16 // element_size)


def _check_scales(sf: Tensor) -> None:
    framework_of(sf, "sf")
    check_rank("sf", sf, 2, 3)
    check_choice("the dtype of sf", dtype_name(sf.dtype), ("float32",))


def _mn_major(words: Tensor) -> Tensor:
    *stack, rows, columns = words.shape
    pitch = get_tma_aligned_size(rows, words.itemsize)
    if strides_of(words) == (columns * pitch, 1, pitch)[-words.ndim :]:
        return words
    result = framework_of(words, "sf").empty(words, (*stack, columns, pitch), words.dtype)[..., :rows].mT
    result[...] = words
    return result


def _pack_exponents(sf: Tensor) -> Tensor:
    framework = framework_of(sf, "sf")
    blocks = sf.shape[-1]
    exponents = framework.full(sf, (*sf.shape[:-1], round_up(blocks, 4)), 0, "uint8")
    exponents[..., :blocks] = framework.view(sf, "int32") >> 23
    return framework.view(exponents, "int32")


@traceable
def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The same f32 scales ([G,] rows, blocks), with rows contiguous and each column a multiple of 16 bytes."""
    _check_scales(sf)
    return _mn_major(sf)


@traceable
def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Tensor, psum_layout: Tensor | None = None) -> Tensor:
    """The exponents of f32 scales, four to an int32, laid out as by `get_mn_major_tma_aligned_tensor`.

    Every row is packed, so `psum_layout`, which names rows that may be skipped, is only a hint.
    """
    _check_scales(sf)
    return _mn_major(_pack_exponents(sf))


@traceable
def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """Checks f32 scales against `recipe`, and gives them DeepGEMM's Hopper layout. The GEMMs here take any strides."""
    _check_scales(sf)
    check_blocks("recipe", tuple(recipe), 2 if len(recipe) == 2 else 3)
    check_count("mn", mn, 0)
    block_rows = recipe[0] if is_sfa or len(recipe) == 2 else recipe[1]
    shape = (*(() if num_groups is None else (num_groups,)), ceil_div(mn, block_rows), ceil_div(k, recipe[-1]))
    if tuple(sf.shape) != shape:
        raise ValueError(f"sf has shape {tuple(sf.shape)} but must have shape {shape} for recipe {tuple(recipe)}")
    return _mn_major(sf) if block_rows == 1 else sf
