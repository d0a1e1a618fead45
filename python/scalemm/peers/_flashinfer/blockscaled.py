"""FlashInfer's GEMMs on NVFP4, MXFP4 and MXFP8, whose one-byte scales are tiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from scalemm._arrays import DType, Tensor, as_tensor, dtype_name
from scalemm._checks import ceil_div, check_choice, check_count, unpack_pair
from scalemm._forms import FP4, FP8, Axes, Gemm, Grouping, Operand, RowOrder, ScaleLayout, Type, Types, type_named
from scalemm._tracing import traceable
from scalemm.peers._flashinfer.tiles import checked_group_tiles, checked_tiles

_BACKENDS = ("auto", "cudnn", "cutlass", "trtllm", "cute-dsl", "b12x")
_NV_SCALES = Types.or_bytes(Type.E4M3)
# Some callers hold e8m0 bytes in an e4m3 tensor, the only one-byte float of older PyTorch.
_MX_SCALES = Types.or_bytes(Type.E8M0, recast=True)


def _tiled(name: str, types: Types, scale_name: str, scale_types: Types, block: int) -> Operand:
    return Operand(name, types, scale_name, scale_types, 1, block, ScaleLayout.TILED_128X4)


def _run(
    form: Gemm,
    out: Tensor | None,
    out_dtype: DType | None,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    counts: Tensor | None = None,
    *rest: Tensor | None,
) -> Tensor:
    if form.a.scale_layout == ScaleLayout.TILED_128X4_PER_GROUP:
        a_scales = checked_group_tiles(form.a, a, a_scales, counts)
    else:
        a_scales = checked_tiles(form.a, a, a_scales)
    return form.run(out, out_dtype, a, b, a_scales, checked_tiles(form.b, b, b_scales), counts, *rest)


def _dense(types: Types, scale_types: Types, block: int, a_is_8x4: bool, backend: str) -> Gemm:
    check_choice("backend", backend, _BACKENDS)
    a = _tiled("a", types, "a_descale", scale_types, block)
    b = _tiled("b", types, "b_descale", scale_types, block)
    return Gemm(
        replace(a, scale_layout=ScaleLayout.TILED_8X4) if a_is_8x4 else a,
        replace(b, axes=Axes.COLUMNS_FIRST, row_order=RowOrder(backend == "trtllm")),
    )


@cache
def _mm_fp4(block_size: int, a_is_8x4: bool, backend: str, use_nvfp4: bool) -> Gemm:
    needed = 16 if use_nvfp4 else 32
    if block_size != needed:
        raise ValueError(f"block_size is {block_size!r} but must be {needed} with use_nvfp4={use_nvfp4}")
    return _dense(FP4, _NV_SCALES if use_nvfp4 else _MX_SCALES, block_size, a_is_8x4, backend)


@traceable
def mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor | float | None = None,
    out_dtype: DType | None = None,
    out: Tensor | None = None,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
    use_nvfp4: bool = True,
    enable_pdl: bool = True,
    *,
    skip_check: bool = False,
) -> Tensor:
    """`alpha * a @ b` for NVFP4 or MXFP4 `a` (M, K/2) and column-major `b` (K/2, N).

    Scales are 128x4 buffers of any shape; `use_8x4_sf_layout` applies to `a_descale` alone. With `backend="trtllm"`,
    `b` and its scales are row-shuffled, as `nvfp4_quantize(..., do_shuffle=True)` leaves them.
    """
    form = _mm_fp4(block_size, use_8x4_sf_layout, backend, use_nvfp4)
    return _run(form, out, out_dtype, a, b, a_descale, b_descale, None, as_tensor(alpha, a))


@cache
def _mm_mxfp8(a_is_8x4: bool, backend: str) -> Gemm:
    return _dense(FP8, _MX_SCALES, 32, a_is_8x4, backend)


@traceable
def mm_mxfp8(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
    *,
    skip_check: bool = False,
) -> Tensor:
    """`a @ b` for MXFP8 `a` (M, K) and `b` (K, N), with flat tiled scales. Other arguments are as in `mm_fp4`."""
    for name, scales in (("a_descale", a_descale), ("b_descale", b_descale)):
        # Linear scales can have just as many bytes, and would be misread without a sign.
        if getattr(scales, "ndim", 1) != 1:
            raise ValueError(f"{name} has shape {tuple(scales.shape)} but must be a flat buffer of tiled scales")
    return _run(_mm_mxfp8(use_8x4_sf_layout, backend), out, out_dtype, a, b, a_descale, b_descale)


@cache
def _bmm_mxfp8(backend: str) -> Gemm:
    check_choice("backend", backend, ("auto", "cudnn", "cutlass"))
    b = replace(_tiled("B", FP8, "B_scale", _MX_SCALES, 32), axes=Axes.COLUMNS_FIRST)
    return Gemm(_tiled("A", FP8, "A_scale", _MX_SCALES, 32), b, Grouping.BATCHED)


@traceable
def bmm_mxfp8(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    dtype: DType,
    out: Tensor | None = None,
    backend: str = "auto",
    *,
    skip_check: bool = False,
) -> Tensor:
    """`A @ B` for MXFP8 `A` (batch, M, K) and `B` (batch, K, N).

    Scales are 128x4 tiles: of each matrix by itself, or of the batch as one matrix, as `mxfp8_quantize` makes them.
    """
    return _run(_bmm_mxfp8(backend), out, dtype, A, B, A_scale, B_scale)


@cache
def _offset_grouped(is_nvfp4: bool, mma_sm: int, tile_m: int, tile_n: int, tile_k: int) -> Gemm:
    check_choice("mma_sm", mma_sm, (1, 2))
    for name, size in (("tile_m", tile_m), ("tile_n", tile_n), ("tile_k", tile_k)):
        check_count(name, size)
    a_types, scale_types, block = (FP4, _NV_SCALES, 16) if is_nvfp4 else (FP8, _MX_SCALES, 32)
    a = replace(_tiled("a", a_types, "a_scale", scale_types, block), scale_layout=ScaleLayout.TILED_128X4_PER_GROUP)
    return Gemm(a, _tiled("b", FP4, "b_scale", scale_types, block), Grouping.OFFSETS)


@traceable
def group_gemm_mxfp8_mxfp4_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indptr: Tensor,
    mma_sm: int = 1,
    tile_m: int = 128,
    tile_n: int = 128,
    tile_k: int = 128,
    swap_ab: bool = True,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    *,
    skip_check: bool = False,
) -> Tensor:
    """Multiplies rows `m_indptr[g]` to `m_indptr[g + 1]` of MXFP8 `a` (T, K) by `b[g].T`, for MXFP4 `b` (G, N, K/2).

    Each group's scales are a 128x4 buffer; in `a_scale` it starts at row `(m_indptr[g] + 127 * g) // 128 * 128`.
    """
    return _run(
        _offset_grouped(False, mma_sm, tile_m, tile_n, tile_k), out, out_dtype, a, b, a_scale, b_scale, m_indptr
    )


group_gemm_mxfp4_nt_groupwise = group_gemm_mxfp8_mxfp4_nt_groupwise


@traceable
def group_gemm_nvfp4_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indptr: Tensor,
    alpha: Tensor | None = None,
    tile_m: int = 128,
    tile_n: int = 128,
    tile_k: int = 128,
    swap_ab: bool = True,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    *,
    skip_check: bool = False,
) -> Tensor:
    """As `group_gemm_mxfp8_mxfp4_nt_groupwise`, for two NVFP4 operands and with an `alpha` for each group."""
    form = _offset_grouped(True, 1, tile_m, tile_n, tile_k)
    return _run(form, out, out_dtype, a, b, a_scale, b_scale, m_indptr, as_tensor(alpha, a))


_MASKED_BLOCKS = {
    (Type.E2M1, Type.E4M3): (16,),
    (Type.E2M1, Type.E8M0): (16, 32),
    (Type.E4M3, Type.E8M0): (32,),
    (Type.E5M2, Type.E8M0): (32,),
}


@cache
def masked_form(
    ab_dtype: DType,
    sf_dtype: DType,
    c_dtype: DType,
    sf_vec_size: int,
    sm_count: int | None,
    mma_tiler_mn: tuple[int, ...],
    cluster_shape_mn: tuple[int, ...],
) -> Gemm:
    element = type_named("ab_dtype", ab_dtype, Type.E2M1, Type.E4M3, Type.E5M2)
    scale = type_named("sf_dtype", sf_dtype, Type.E4M3, Type.E8M0)
    output = type_named("c_dtype", c_dtype, Type.F16, Type.BF16, Type.F32, Type.E4M3, Type.E5M2)
    if sf_vec_size not in _MASKED_BLOCKS.get((element, scale), ()):
        raise ValueError(
            f"ab_dtype {ab_dtype!r}, sf_dtype {sf_dtype!r} and sf_vec_size {sf_vec_size!r} do not go together: FP4 "
            "takes e4m3 scales for 16 elements or e8m0 scales for 16 or 32, and FP8 takes e8m0 scales for 32"
        )
    if sm_count is not None:
        check_count("sm_count", sm_count)
    for name, pair in (("mma_tiler_mn", mma_tiler_mn), ("cluster_shape_mn", cluster_shape_mn)):
        if len(pair) != 2 or not all(isinstance(size, int) and size > 0 for size in pair):
            raise ValueError(f"{name} is {pair} but must be two positive integers")
    types, scale_types = Types.or_bytes(element, recast=True), Types.or_bytes(scale, recast=True)
    a, b = (
        replace(_tiled(f"{side}[0]", types, f"{side}[1]", scale_types, sf_vec_size), axes=Axes.GROUPS_LAST)
        for side in ("lhs", "rhs")
    )
    out_types = Types.or_bytes(output, recast=True) if output in (Type.E4M3, Type.E5M2) else Types.of(output)
    return Gemm(a, b, Grouping.MASKED, "masked_m", "out", out_types, Axes.GROUPS_LAST, sm_limit=sm_count or 0)


def groups_last(tensor: Tensor, axes: Sequence[int] = (1, 2, 0)) -> Tensor:
    return tensor.permute(axes) if hasattr(tensor, "permute") else tensor.transpose(axes)


def six_axis_view(tiles: Tensor, groups: int, rows: int, blocks: int) -> Tensor:
    """Each group's 128x4 buffer, in the shape that `grouped_gemm_nt_masked` documents."""
    return groups_last(tiles.reshape(groups, ceil_div(rows, 128), ceil_div(blocks, 4), 32, 4, 4), (3, 4, 1, 5, 2, 0))


_UNSUPPORTED_KEYWORDS = {
    "topk_weights": None,
    "idx_src_info": None,
    "rank_src_info": None,
    "out_ptrs": None,
    "dst_signals": None,
    "barrier_flag_local": None,
    "barrier_flag_multicast": None,
    "num_ranks": 0,
    "is_combine_fusion": False,
    "is_swap_ab": False,
}


def _refuse_keywords(keywords: dict[str, object]) -> None:
    for name, value in keywords.items():
        if name not in _UNSUPPORTED_KEYWORDS:
            raise ValueError(f"{name} is not an argument of grouped_gemm_nt_masked")
        default = _UNSUPPORTED_KEYWORDS[name]
        if value is not default and not (isinstance(value, int) and value == default):
            raise NotImplementedError(f"{name} must be {default}: scalemm has no fused signalling or combine step")


@traceable
def grouped_gemm_nt_masked(
    lhs: Sequence[Tensor],
    rhs: Sequence[Tensor],
    out: Tensor,
    masked_m: Tensor,
    *,
    ab_dtype: str,
    sf_dtype: str,
    c_dtype: str,
    sf_vec_size: int,
    sm_count: int | None = None,
    mma_tiler_mn: Sequence[int] = (128, 128),
    cluster_shape_mn: Sequence[int] = (1, 1),
    alpha: Tensor | None = None,
    alpha_dtype: str | None = None,
    **kwargs: object,
) -> Tensor:
    """Sets `out[i, :, g]` to `alpha[g] * A[i, :, g] @ B[:, :, g].T` for each `i < masked_m[g]`, and returns `out`.

    `lhs` is (A, its scales) and `rhs` is (B, its scales). The group axis is last in every shape, and each group's
    scales are one 128x4 buffer. The dtype names say what the bytes of any one-byte tensor mean.
    """
    if kwargs:
        _refuse_keywords(kwargs)
    form = masked_form(ab_dtype, sf_dtype, c_dtype, sf_vec_size, sm_count, tuple(mma_tiler_mn), tuple(cluster_shape_mn))
    (a, a_scales), (b, b_scales) = unpack_pair("lhs", lhs), unpack_pair("rhs", rhs)
    if out is None:
        raise ValueError("out is None but must be a tensor")
    alpha = as_tensor(alpha, a)
    if alpha is not None and alpha_dtype is not None and dtype_name(alpha.dtype) != dtype_name(alpha_dtype):
        raise ValueError(f"alpha_dtype is {alpha_dtype!r} but must be the dtype of alpha, {alpha.dtype}")
    return _run(form, out, None, a, b, a_scales, b_scales, masked_m, alpha)
