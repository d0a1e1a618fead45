"""DeepGEMM's helpers for the layout of scales."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from scalemm._arrays import Tensor, dtype_name, framework_of, strides_of
from scalemm._checks import ceil_div, check_blocks, check_choice, check_count, check_rank, round_up
from scalemm._tracing import traceable
from scalemm.peers.deep_gemm._settings import (
    get_k_alignment_for_contiguous_layout,
    get_m_alignment_for_contiguous_layout,
    get_mk_alignment_for_contiguous_layout,
    get_theoretical_mk_alignment_for_contiguous_layout,
    set_mk_alignment_for_contiguous_layout,
)
from scalemm.peers.deep_gemm.utils.math import pack_ue8m0_to_int

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]


def get_tma_aligned_size(mn: int, element_size: int) -> int:
    """The least count of elements, not below `mn`, that fills a multiple of 16 bytes."""
    check_choice("element_size", element_size, (1, 2, 4, 8, 16))
    return round_up(mn, 16 // element_size)


def _check_scales(sf: Tensor, *other_dtypes: str) -> None:
    framework_of(sf, "sf")
    check_rank("sf", sf, 2, 3)
    check_choice("the dtype of sf", dtype_name(sf.dtype), ("float32", *other_dtypes))


def _mn_major(words: Tensor) -> Tensor:
    *stack, rows, columns = words.shape
    pitch = get_tma_aligned_size(rows, words.itemsize)
    if strides_of(words) == (columns * pitch, 1, pitch)[-words.ndim :]:
        return words
    result = framework_of(words, "sf").empty(words, (*stack, columns, pitch), words.dtype)[..., :rows].mT
    result[...] = words
    return result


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
    return _mn_major(pack_ue8m0_to_int(sf))


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor,
    grouped_layout: Tensor,
    ks_cpu: Sequence[int] | None = None,
    gran_k: int = 128,
    k_alignment: int | None = None,
    use_psum_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
) -> Tensor:
    """The exponents of f32 scales (K blocks, rows), four blocks to an int32, where each group begins a new word.

    Without `ks_cpu`, it waits for the device to read `grouped_layout`.
    """
    _check_scales(sf)
    check_rank("sf", sf, 2)
    ks_cpu, k_alignment = ks_cpu or ks, k_alignment or get_mk_alignment_for_contiguous_layout()
    if not ks_cpu:
        ks_cpu = grouped_layout.tolist()
        if use_psum_layout:
            ks_cpu = [end - start for start, end in pairwise(round_up(end, k_alignment) for end in (0, *ks_cpu))]
    counts = [ceil_div(k, gran_k) for k in ks_cpu]
    check_choice("the count of K blocks in sf", sf.shape[0], (sum(counts),))
    words = framework_of(sf, "sf").empty(sf, (sum(ceil_div(count, 4) for count in counts), sf.shape[1]), "int32")
    block = word = 0
    for count in filter(None, counts):
        words[word : word + ceil_div(count, 4)] = pack_ue8m0_to_int(sf[block : block + count].T).T
        block, word = block + count, word + ceil_div(count, 4)
    return words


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
    """Checks scales against `recipe`, and gives them DeepGEMM's Hopper layout. The GEMMs here take any strides."""
    _check_scales(sf, "int32")
    check_blocks("recipe", tuple(recipe), 2 if len(recipe) == 2 else 3)
    check_count("mn", mn, 0)
    block_rows = recipe[0] if is_sfa or len(recipe) == 2 else recipe[1]
    block_rows, block_k = (1, 4 * recipe[-1]) if dtype_name(sf.dtype) == "int32" else (block_rows, recipe[-1])
    shape = (*(() if num_groups is None else (num_groups,)), ceil_div(mn, block_rows), ceil_div(k, block_k))
    if tuple(sf.shape) != shape:
        raise ValueError(f"sf has shape {tuple(sf.shape)} but must have shape {shape} for recipe {tuple(recipe)}")
    return _mn_major(sf) if block_rows == 1 else sf
