"""FlashInfer's FP8 GEMMs with f32 scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from scalemm._arrays import DType, Tensor, as_tensor, framework_of, half_dtype_of, strides_of
from scalemm._checks import ceil_div, check_blocks, check_rank, choose, round_up
from scalemm._forms import (
    F32,
    FP8,
    HALVES,
    NOTHING,
    Axes,
    Gemm,
    Grouping,
    Operand,
    RowOrder,
    ScaleOrder,
    ScaleRule,
    Type,
)
from scalemm.peers._flashinfer.calls import batch_invariant_form, product
from scalemm.peers._flashinfer.layouts import shuffle_matrix_a

__all__ = [
    "batch_deepgemm_fp8_nt_groupwise",
    "bmm_fp8",
    "fp8_blockscale_gemm",
    "fp8_blockscale_gemm_sm90",
    "gemm_fp8_nt_blockscaled",
    "gemm_fp8_nt_groupwise",
    "group_deepgemm_fp8_nt_groupwise",
    "group_gemm_fp8_nt_groupwise",
    "group_gemm_fp8_nt_groupwise_contiguous",
    "grouped_mm_fp8",
    "mm_fp8",
    "prepare_low_latency_gemm_weights",
]

# Without a mode the shape decides, and a square one is refused.
_MODES = {"K": ScaleOrder.K, "MN": ScaleOrder.MN, None: ScaleOrder.SQUARE_REFUSED}


def _block_operands(granularity: tuple[int, ...], order: ScaleOrder) -> tuple[Operand, Operand]:
    check_blocks("scale_granularity_mnk", granularity, 3)
    block_m, block_n, block_k = granularity
    return (
        Operand("a", FP8, "a_scale", F32, block_m, block_k, scale_order=order),
        Operand("b", FP8, "b_scale", F32, block_n, block_k, scale_order=order),
    )


@cache
def _groupwise(
    grouping: Grouping, mode: str | None, granularity: tuple[int, ...], batch_invariant: bool = False
) -> Gemm:
    order = choose("scale_major_mode", mode, _MODES)
    return Gemm(*_block_operands(granularity, order), grouping, batch_invariant=batch_invariant)


def _run_in_mode(form: Gemm, mode: str | None, out: Tensor | None, dtype: DType, a: Tensor, *rest: Tensor) -> Tensor:
    if getattr(a, "ndim", 0) == 2 and a.shape[1] <= form.a.block_k:  # Both modes then have the same bytes.
        form = _groupwise(
            form.grouping, None, (form.a.block_rows, form.b.block_rows, form.a.block_k), form.batch_invariant
        )
    try:
        return form.run(out, dtype, a, *rest)
    except ValueError as error:
        if "_scale has shape" in str(error):
            error.add_note(f"scale_major_mode is {mode!r}: 'K' has the K blocks last, and 'MN' has the rows last.")
        raise


def _grid(operand: Operand, data: Tensor) -> tuple[int, int]:
    framework_of(data, operand.name)
    check_rank(operand.name, data, 2)
    return ceil_div(data.shape[0], operand.block_rows), ceil_div(data.shape[1], operand.block_k)


def _by_memory_order(operand: Operand, data: Tensor, scales: Tensor, fast_axis: int) -> Tensor:
    """Scales of either shape as (row blocks, K blocks), where `fast_axis` of those is the faster one in memory."""
    grid = _grid(operand, data)
    for view in (scales, scales.T) if getattr(scales, "ndim", 0) == 2 else ():
        strides = strides_of(view)
        if tuple(view.shape) == grid and (min(grid) <= 1 or strides[fast_axis] <= strides[1 - fast_axis]):
            return view
    raise ValueError(
        f"{operand.scale_name} must hold {grid[0]} x {grid[1]} scales with {('rows', 'K')[fast_axis]} fastest in "
        'memory, as backend="trtllm" reads them: for another order, leave that back end out'
    )


@product
def gemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_major_mode: str | None = None,
    mma_sm: int = 1,
    scale_granularity_mnk: Sequence[int] = (1, 128, 128),
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    backend: str = "cutlass",
    *,
    batch_invariant: bool = False,
    skip_check: bool = False,
) -> Tensor:
    """`a @ b.T` for FP8 `a` (M, K) and `b` (N, K), each with an f32 scale for every block.

    Scales have shape (row blocks, K blocks) in mode "K" and (K blocks, row blocks) in mode "MN". With no mode the
    shape decides, and a square one is refused. `backend="trtllm"` reads `a_scale` with M fastest in memory and
    `b_scale` with K fastest, unless the mode is "K". A given `out` overrides `out_dtype`, which defaults to bfloat16.
    """
    by_memory_order = backend == "trtllm" and scale_major_mode in ("MN", None)
    mode = "K" if by_memory_order or (backend == "cutile" and scale_major_mode is None) else scale_major_mode
    form = _groupwise(Grouping.DENSE, mode, tuple(scale_granularity_mnk), batch_invariant)
    if by_memory_order:
        a_scale, b_scale = _by_memory_order(form.a, a, a_scale, 0), _by_memory_order(form.b, b, b_scale, 1)
    return _run_in_mode(form, mode, out, out_dtype if out is None else None, a, b, a_scale, b_scale)


@product
def gemm_fp8_nt_blockscaled(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    scale_major_mode: str | None = "MN",
    mma_sm: int = 1,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    *,
    skip_check: bool = False,
) -> Tensor:
    """`gemm_fp8_nt_groupwise` with 128 x 128 blocks in both operands."""
    return gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, scale_major_mode, mma_sm, (128, 128, 128), out, out_dtype)


@product
def group_gemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indptr: Tensor,
    scale_granularity_mnk: Sequence[int] = (1, 128, 128),
    scale_major_mode: str = "MN",
    mma_sm: int = 1,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    backend: str = "trtllm",
    segment_alignment: int = 1,
    *,
    skip_check: bool = False,
) -> Tensor:
    """Multiplies rows `m_indptr[g]` to `m_indptr[g + 1]` of `a` (T, K) by `b[g].T`, for FP8 `b` (G, N, K).

    Groups may have any size. Rows of no group are left alone in a given `out`, and are zero in a new one.
    """
    form = _groupwise(Grouping.OFFSETS, scale_major_mode, tuple(scale_granularity_mnk))
    return _run_in_mode(form, scale_major_mode, out, out_dtype, a, b, a_scale, b_scale, m_indptr)


@cache
def _deepgemm(grouping: Grouping, counts_name: str, granularity: tuple[int, ...]) -> Gemm:
    return Gemm(*_block_operands(granularity, ScaleOrder.K), grouping, counts_name)


@product
def group_deepgemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indices: Tensor,
    scale_granularity_mnk: Sequence[int] = (1, 128, 128),
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    *,
    skip_check: bool = False,
) -> Tensor:
    """Multiplies row `i` of `a` (M, K) by `b[m_indices[i]].T`. Rows whose index is -1 are not written."""
    form = _deepgemm(Grouping.ROW_INDEX, "m_indices", tuple(scale_granularity_mnk))
    return form.run(out, out_dtype, a, b, a_scale, b_scale, m_indices)


@product
def group_gemm_fp8_nt_groupwise_contiguous(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    m_indices: Tensor,
    scale_granularity_mnk: Sequence[int] = (1, 128, 128),
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    validate_indices: bool = False,
    *,
    skip_check: bool = False,
) -> Tensor:
    """`group_deepgemm_fp8_nt_groupwise`, where `out` overrides `out_dtype`. Indices may come in any order."""
    out_dtype = out_dtype if out is None else None
    return group_deepgemm_fp8_nt_groupwise(a, b, a_scale, b_scale, m_indices, scale_granularity_mnk, out, out_dtype)


@product
def batch_deepgemm_fp8_nt_groupwise(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    masked_m: Tensor,
    expected_m: int,
    scale_granularity_mnk: Sequence[int] = (1, 128, 128),
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    backend: str = "deepgemm",
    *,
    skip_check: bool = False,
) -> Tensor:
    """Multiplies the first `masked_m[g]` rows of `a[g]` by `b[g].T`. The other rows are not written."""
    form = _deepgemm(Grouping.MASKED, "masked_m", tuple(scale_granularity_mnk))
    return form.run(out, out_dtype, a, b, a_scale, b_scale, masked_m, None, None, None, None, None, None, expected_m)


_BMM = Gemm(
    Operand("A", FP8, "A_scale", F32), Operand("B", FP8, "B_scale", F32, axes=Axes.COLUMNS_FIRST), Grouping.BATCHED
)
_GROUPED_MM = Gemm(Operand("a", FP8), Operand("b", FP8), Grouping.OFFSETS)
_MM, _SHUFFLED_MM = (Gemm(Operand("a", FP8), Operand("b", FP8, row_order=order)) for order in RowOrder)


def prepare_low_latency_gemm_weights(w: Tensor, permutation_indices_cache: object) -> Tensor:
    """FP8 `w` (N, K) with its rows shuffled, as (K / 128, N, 128). It is a view, which `mm_fp8` reads in place."""
    shuffled = shuffle_matrix_a(w, 128)
    if w.shape[1] % 128:
        raise ValueError(f"w has shape {tuple(w.shape)} but K must be a multiple of 128")
    return shuffled.reshape(w.shape[0], w.shape[1] // 128, 128).swapaxes(0, 1)


@product
def mm_fp8(
    a: Tensor,
    b: Tensor,
    alpha: Tensor | float | None = None,
    out_dtype: DType | None = None,
    out: Tensor | None = None,
    backend: str = "trtllm_low_latency",
    *,
    skip_check: bool = False,
) -> Tensor:
    """`alpha * a @ b.T` for FP8 `a` (M, K). `b` is (N, K), or comes from `prepare_low_latency_gemm_weights`."""
    form = _MM
    if getattr(b, "ndim", 2) == 3:
        form, b = _SHUFFLED_MM, b.swapaxes(0, 1).reshape(b.shape[1], b.shape[0] * b.shape[2])
    return form.run(out, out_dtype, a, b, None, None, None, as_tensor(alpha, a))


@product
def bmm_fp8(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    dtype: DType,
    out: Tensor | None = None,
    backend: str = "cublas",
    *,
    batch_invariant: bool = False,
    bias: Tensor | None = None,
    skip_check: bool = False,
) -> Tensor:
    """`A @ B + bias` for FP8 `A` (batch, M, K) and `B` (batch, K, N), with one f32 scale, or one for each matrix."""
    form = batch_invariant_form(_BMM) if batch_invariant else _BMM
    return form.run(out, dtype, A, B, A_scale, B_scale, None, None, bias)


@product
def grouped_mm_fp8(
    a: Tensor,
    b: Tensor,
    m_indptr: Tensor,
    alpha: Tensor | float | None = None,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    *,
    backend: str = "cudnn",
    tactic: object = -1,
    skip_check: bool = False,
) -> Tensor:
    """`alpha * a[m_indptr[g]:m_indptr[g + 1]] @ b[g].T` for FP8 `a` (T, K) and `b` (G, N, K)."""
    return _GROUPED_MM.run(out, out_dtype, a, b, None, None, m_indptr, as_tensor(alpha, a))


def _sm90_operand(name: str, is_fp8: bool, block_rows: int) -> Operand:
    given = Operand(name, FP8, f"{name}_scale", F32, block_rows, 128)
    if is_fp8:
        return given
    return replace(given, types=HALVES, scale_types=NOTHING, cast_type=Type.E4M3, scale_rule=ScaleRule.AMAX)


@cache
def _sm90(input_is_fp8: bool, weight_is_fp8: bool, weight_block_rows: int) -> Gemm:
    return Gemm(
        _sm90_operand("input", input_is_fp8, 1),
        _sm90_operand("weight", weight_is_fp8, weight_block_rows),
    )


def _sm90_input_scales(operand: Operand, data: Tensor, scales: Tensor) -> Tensor:
    """As (M, K blocks). A square one shows its order only by its strides, so those of other shapes must not mislead."""
    grid = _grid(operand, data)
    shape = tuple(getattr(scales, "shape", ()))
    if shape not in (grid, grid[::-1]):
        return scales
    pitch, step = strides_of(scales)
    is_row_major = pitch > step
    is_padded = pitch == round_up(shape[1], 4) and shape[1] % 4 != 0
    if min(grid) <= 1:
        return scales if shape == grid else scales.T
    if shape == grid and not (is_row_major and (is_padded or shape == grid[::-1])):
        return scales
    if shape == grid[::-1] and is_row_major and (is_padded or shape != grid):
        return scales.T
    raise ValueError(
        f"input_scale has shape {shape} and strides {(pitch, step)}, which would fit both layouts when M is K / 128: "
        f"pass shape {grid} with M along the faster axis, as deep_gemm.get_mn_major_tma_aligned_tensor makes it"
    )


@product
def fp8_blockscale_gemm_sm90(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    *,
    backend: str = "auto",
    skip_check: bool = False,
) -> Tensor:
    """`input @ weight.T` in FP8. A 16-bit operand comes without scales and is quantised inside the call.

    `input_scale` is (M, K blocks) or a row-major (K blocks, M); a contiguous square one could be either, and is
    refused. `weight_scale` is (N blocks, K blocks) or (N, K blocks).
    """
    for name, tensor in (("input", input), ("weight", weight)):
        framework_of(tensor, name)
        check_rank(name, tensor, 2)
    per_row = getattr(weight_scale, "shape", ())[:1] == weight.shape[:1]
    form = _sm90(input.itemsize == 1, weight.itemsize == 1, 1 if per_row else 128)
    input_scale = _sm90_input_scales(form.a, input, input_scale)
    if out is None and out_dtype is None:
        out_dtype = half_dtype_of(input)
    return form.run(out, out_dtype, input, weight, input_scale, weight_scale)


fp8_blockscale_gemm = fp8_blockscale_gemm_sm90
