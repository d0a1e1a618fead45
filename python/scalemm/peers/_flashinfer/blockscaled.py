"""FlashInfer's GEMMs on NVFP4, MXFP4 and MXFP8, whose one-byte scales are tiled."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from math import prod

from scalemm._arrays import DType, Tensor, as_tensor, dtype_name, half_dtype_of
from scalemm._checks import check_choice, choose
from scalemm._forms import FP4, FP8, Axes, Gemm, Grouping, Operand, RowOrder, ScaleLayout, Type, Types
from scalemm.peers._flashinfer.bf16 import mm_bf16
from scalemm.peers._flashinfer.calls import product, refuse
from scalemm.peers._flashinfer.tiles import checked_group_tiles, checked_tiles
from scalemm.peers._fp4 import with_k_fastest

__all__ = [
    "bmm_mxfp8",
    "group_gemm_mxfp4_nt_groupwise",
    "group_gemm_mxfp8_mxfp4_nt_groupwise",
    "group_gemm_nvfp4_nt_groupwise",
    "grouped_mm_fp4",
    "grouped_mm_mxfp8",
    "mm_fp4",
    "mm_mxfp8",
    "mm_mxfp8_mxfp4",
    "tgv_gemm_sm100",
]

NV_SCALES = Types.or_bytes(Type.E4M3)
# Some callers hold e8m0 bytes in an e4m3 tensor, the only one-byte float of older PyTorch.
MX_SCALES = Types.or_bytes(Type.E8M0, recast=True)
_FORMATS = {"nvfp4": (FP4, NV_SCALES, 16), "mxfp4": (FP4, MX_SCALES, 32), "mxfp8": (FP8, MX_SCALES, 32)}
_K_AXES = {Axes.ROWS_FIRST: -1, Axes.COLUMNS_FIRST: -2, Axes.GROUPS_LAST: 1}


def tiled(name: str, types: Types, scale_name: str, scale_types: Types, block: int) -> Operand:
    return Operand(name, types, scale_name, scale_types, 1, block, ScaleLayout.TILED_128X4)


def run_tiled(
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
    """`Gemm.run` for operands whose scales are tiled."""
    if form.a.scale_layout == ScaleLayout.TILED_128X4_PER_GROUP:
        a_scales = checked_group_tiles(form.a, a, a_scales, counts)
    else:  # Among grouped rows, spare scales may be the padding of each group.
        a_scales = checked_tiles(form.a, a, a_scales, form.grouping != Grouping.OFFSETS)
    if form.a.types.allowed == FP4.allowed:
        a = with_k_fastest(a, _K_AXES[form.a.axes])
    if form.b.types.allowed == FP4.allowed:
        b = with_k_fastest(b, _K_AXES[form.b.axes])
    return form.run(out, out_dtype, a, b, a_scales, checked_tiles(form.b, b, b_scales), counts, *rest)


def _operand(name: str, scale_suffix: str, format: str) -> Operand:
    types, scale_types, block = _FORMATS[format]
    return tiled(name, types, f"{name}_{scale_suffix}", scale_types, block)


@cache
def _dense(
    a_format: str, b_format: str, batch_invariant: bool = False, a_is_8x4: bool = False, b_is_shuffled: bool = False
) -> Gemm:
    a, b = _operand("a", "descale", a_format), _operand("b", "descale", b_format)
    return Gemm(
        replace(a, scale_layout=ScaleLayout.TILED_8X4) if a_is_8x4 else a,
        replace(b, axes=Axes.COLUMNS_FIRST, row_order=RowOrder(b_is_shuffled)),
        batch_invariant=batch_invariant,
    )


@product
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
    batch_invariant: bool = False,
    skip_check: bool = False,
) -> Tensor:
    """`alpha * a @ b` for NVFP4 or MXFP4 `a` (M, K/2) and column-major `b` (K/2, N).

    Scales are 128x4 buffers of any shape; `use_8x4_sf_layout` applies to `a_descale` alone. With `backend="trtllm"`,
    `b` and its scales are row-shuffled, as `nvfp4_quantize(..., do_shuffle=True)` leaves them. `alpha` is one value,
    or one for each row.
    """
    format = "nvfp4" if use_nvfp4 else "mxfp4"
    if block_size != _FORMATS[format][2]:
        raise ValueError(f"block_size is {block_size!r} but must be {_FORMATS[format][2]} with use_nvfp4={use_nvfp4}")
    form = _dense(format, format, batch_invariant, use_8x4_sf_layout, backend == "trtllm")
    return run_tiled(form, out, out_dtype, a, b, a_descale, b_descale, None, as_tensor(alpha, a))


@product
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
    batch_invariant: bool = False,
    skip_check: bool = False,
) -> Tensor:
    """`a @ b` for MXFP8 `a` (M, K) and `b` (K, N), with flat tiled scales. Other arguments are as in `mm_fp4`."""
    for name, scales in (("a_descale", a_descale), ("b_descale", b_descale)):
        # Linear scales can have just as many bytes, and would be misread without a sign.
        if getattr(scales, "ndim", 1) != 1:
            raise ValueError(f"{name} has shape {tuple(scales.shape)} but must be a flat buffer of tiled scales")
    form = _dense("mxfp8", "mxfp8", batch_invariant, use_8x4_sf_layout, backend == "trtllm")
    return run_tiled(form, out, out_dtype, a, b, a_descale, b_descale)


@product
def mm_mxfp8_mxfp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor | float | None = None,
    out_dtype: DType | None = None,
    out: Tensor | None = None,
    *,
    batch_invariant: bool = False,
    enable_pdl: bool | None = None,
    skip_check: bool = False,
) -> Tensor:
    """`mm_fp4` for MXFP8 `a` (M, K) and MXFP4 `b` (K/2, N)."""
    form = _dense("mxfp8", "mxfp4", batch_invariant)
    return run_tiled(form, out, out_dtype, a, b, a_descale, b_descale, None, as_tensor(alpha, a))


@product
def tgv_gemm_sm100(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    pdl: bool = False,
    out: Tensor | None = None,
    a_descale: Tensor | None = None,
    b_descale: Tensor | None = None,
    *,
    skip_check: bool = False,
) -> Tensor:
    """`a @ b + bias` for 16-bit operands, or for MX or NVFP4 ones with 128x4 scales. e4m3 scales mean NVFP4."""
    if a_descale is None and b_descale is None:
        return mm_bf16(a, b, bias, out=out, out_dtype=half_dtype_of(a) if out is None else None)
    a_is_fp8, b_is_fp8 = (dtype_name(getattr(each, "dtype", None)).startswith("float8") for each in (a, b))
    scale_dtype = dtype_name(getattr(a_descale, "dtype", None))
    if not (a_is_fp8 or b_is_fp8):  # Bytes would not say which format they scale.
        check_choice("the dtype of a_descale", scale_dtype, ("float8_e4m3fn", "float8_e8m0fnu"))
    fp4 = "mxfp4" if a_is_fp8 or b_is_fp8 or scale_dtype == "float8_e8m0fnu" else "nvfp4"
    form = _dense("mxfp8" if a_is_fp8 else fp4, "mxfp8" if b_is_fp8 else fp4)
    out_dtype = half_dtype_of(bias) if out is None else None
    return run_tiled(form, out, out_dtype, a, b, a_descale, b_descale, None, None, bias)


_BMM_MXFP8 = Gemm(
    _operand("A", "scale", "mxfp8"), replace(_operand("B", "scale", "mxfp8"), axes=Axes.COLUMNS_FIRST), Grouping.BATCHED
)


@product
def bmm_mxfp8(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    dtype: DType,
    out: Tensor | None = None,
    backend: str = "auto",
    out_scale: Tensor | None = None,
    *,
    skip_check: bool = False,
) -> Tensor:
    """`A @ B` for MXFP8 `A` (batch, M, K) and `B` (batch, K, N).

    Scales are 128x4 tiles: of each matrix by itself, or of the batch as one matrix, as `mxfp8_quantize` makes them.
    """
    refuse("quantise a 16-bit result with mxfp8_quantize", {"out_scale": out_scale}, {"out_scale": None})
    return run_tiled(_BMM_MXFP8, out, dtype, A, B, A_scale, B_scale)


@cache
def _grouped(a_format: str, b_format: str, scale_suffix: str, a_layout: ScaleLayout) -> Gemm:
    a = replace(_operand("a", scale_suffix, a_format), scale_layout=a_layout)
    return Gemm(a, _operand("b", scale_suffix, b_format), Grouping.OFFSETS)


@product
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
    form = _grouped("mxfp8", "mxfp4", "scale", ScaleLayout.TILED_128X4_PER_GROUP)
    return run_tiled(form, out, out_dtype, a, b, a_scale, b_scale, m_indptr)


group_gemm_mxfp4_nt_groupwise = group_gemm_mxfp8_mxfp4_nt_groupwise


@product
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
    if prod(getattr(alpha, "shape", ())) == 0:
        alpha = None
    form = _grouped("nvfp4", "nvfp4", "scale", ScaleLayout.TILED_128X4_PER_GROUP)
    return run_tiled(form, out, out_dtype, a, b, a_scale, b_scale, m_indptr, as_tensor(alpha, a))


@product
def grouped_mm_mxfp8(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    m_indptr: Tensor,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    *,
    backend: str = "cudnn",
    tactic: object = -1,
    skip_check: bool = False,
) -> Tensor:
    """`grouped_mm_bf16` for MXFP8. `a_descale` is the 128x4 buffer of the whole of `a`, with no padding for groups."""
    form = _grouped("mxfp8", "mxfp8", "descale", ScaleLayout.TILED_128X4)
    return run_tiled(form, out, out_dtype, a, b, a_descale, b_descale, m_indptr)


@product
def grouped_mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    m_indptr: Tensor,
    alpha: Tensor | float | None = None,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    block_size: int = 16,
    *,
    backend: str = "cudnn",
    tactic: object = -1,
    skip_check: bool = False,
) -> Tensor:
    """As `grouped_mm_mxfp8`, times `alpha`, for NVFP4, or for MXFP4 with a `block_size` of 32."""
    format = choose("block_size", block_size, {16: "nvfp4", 32: "mxfp4"})
    form = _grouped(format, format, "descale", ScaleLayout.TILED_128X4)
    return run_tiled(form, out, out_dtype, a, b, a_descale, b_descale, m_indptr, as_tensor(alpha, a))
