"""FlashInfer's FP8 GEMMs with f32 scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from scalemm._arrays import DType, Tensor, as_tensor, framework_of, half_dtype_of
from scalemm._checks import check_blocks, check_choice, check_rank, choose
from scalemm._forms import F32, FP8, HALVES, NOTHING, Axes, Gemm, Grouping, Operand, ScaleOrder, ScaleRule, Type
from scalemm._tracing import traceable

_MODES = {"K": ScaleOrder.SQUARE_K, "MN": ScaleOrder.SQUARE_MN}
_ORDERS_WITHOUT_MODE = {
    "cutlass": (ScaleOrder.SQUARE_REFUSED, ScaleOrder.SQUARE_REFUSED),
    "trtllm": (ScaleOrder.SQUARE_ROWS_FASTEST, ScaleOrder.SQUARE_K_FASTEST),
    "cutile": (ScaleOrder.SQUARE_K, ScaleOrder.SQUARE_K),
}


def _block_operands(granularity: tuple[int, ...], a_order: ScaleOrder, b_order: ScaleOrder) -> tuple[Operand, Operand]:
    check_blocks("scale_granularity_mnk", granularity, 3)
    block_m, block_n, block_k = granularity
    return (
        Operand("a", FP8, "a_scale", F32, block_m, block_k, scale_order=a_order),
        Operand("b", FP8, "b_scale", F32, block_n, block_k, scale_order=b_order),
    )


@cache
def _groupwise(grouped: bool, mode: str | None, mma_sm: int, granularity: tuple[int, ...], backend: str) -> Gemm:
    check_choice("mma_sm", mma_sm, (1, 2))
    orders = choose("backend", backend, _ORDERS_WITHOUT_MODE)
    if mode is not None or grouped:
        order = choose("scale_major_mode", mode, _MODES)
        orders = order, order
    return Gemm(*_block_operands(granularity, *orders), Grouping.OFFSETS if grouped else Grouping.DENSE)


@traceable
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
    skip_check: bool = False,
) -> Tensor:
    """`a @ b.T` for FP8 `a` (M, K) and `b` (N, K), each with an f32 scale for every block.

    Scales have shape (row blocks, K blocks) in mode "K" and (K blocks, row blocks) in mode "MN". The shape decides,
    and `scale_major_mode` settles a square one. A given `out` overrides `out_dtype`, which defaults to bfloat16.
    """
    form = _groupwise(False, scale_major_mode, mma_sm, tuple(scale_granularity_mnk), backend)
    return form.run(out, out_dtype if out is None else None, a, b, a_scale, b_scale)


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


@traceable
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
    *,
    skip_check: bool = False,
) -> Tensor:
    """Multiplies rows `m_indptr[g]` to `m_indptr[g + 1]` of `a` (T, K) by `b[g].T`, for FP8 `b` (G, N, K).

    Groups may have any size. Rows of no group are left alone in a given `out`, and are zero in a new one.
    """
    form = _groupwise(True, scale_major_mode, mma_sm, tuple(scale_granularity_mnk), backend)
    return form.run(out, out_dtype, a, b, a_scale, b_scale, m_indptr)


@cache
def _deepgemm(grouping: Grouping, counts_name: str, granularity: tuple[int, ...]) -> Gemm:
    return Gemm(*_block_operands(granularity, ScaleOrder.K, ScaleOrder.K), grouping, counts_name)


@traceable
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


@traceable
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
    *,
    skip_check: bool = False,
) -> Tensor:
    """Multiplies the first `masked_m[g]` rows of `a[g]` by `b[g].T`. The other rows are not written."""
    form = _deepgemm(Grouping.MASKED, "masked_m", tuple(scale_granularity_mnk))
    return form.run(out, out_dtype, a, b, a_scale, b_scale, masked_m, None, None, None, None, None, None, expected_m)


@cache
def _bmm(backend: str) -> Gemm:
    check_choice("backend", backend, ("cublas", "cudnn", "cutlass", "cute-dsl", "auto"))
    b = Operand("B", FP8, "B_scale", F32, axes=Axes.COLUMNS_FIRST)
    return Gemm(Operand("A", FP8, "A_scale", F32), b, Grouping.BATCHED)


@traceable
def bmm_fp8(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    dtype: DType,
    out: Tensor | None = None,
    backend: str = "cublas",
    *,
    skip_check: bool = False,
) -> Tensor:
    """`A @ B` for FP8 `A` (batch, M, K) and `B` (batch, K, N), each with one f32 scale or one for each matrix."""
    return _bmm(backend).run(out, dtype, A, B, A_scale, B_scale)


@cache
def _grouped_mm(backend: str) -> Gemm:
    check_choice("backend", backend, ("cudnn", "auto"))
    return Gemm(Operand("a", FP8), Operand("b", FP8), Grouping.OFFSETS)


@traceable
def grouped_mm_fp8(
    a: Tensor,
    b: Tensor,
    m_indptr: Tensor,
    alpha: Tensor | float | None = None,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    *,
    backend: str = "cudnn",
    tactic: int = -1,
    skip_check: bool = False,
) -> Tensor:
    """`alpha * a[m_indptr[g]:m_indptr[g + 1]] @ b[g].T` for FP8 `a` (T, K) and `b` (G, N, K)."""
    return _grouped_mm(backend).run(out, out_dtype, a, b, None, None, m_indptr, as_tensor(alpha, a))


def _sm90_operand(name: str, is_fp8: bool, block_rows: int, order: ScaleOrder) -> Operand:
    given = Operand(name, FP8, f"{name}_scale", F32, block_rows, 128, scale_order=order)
    if is_fp8:
        return given
    return replace(given, types=HALVES, scale_types=NOTHING, cast_type=Type.E4M3, scale_rule=ScaleRule.AMAX)


@cache
def _sm90(input_is_fp8: bool, weight_is_fp8: bool, weight_block_rows: int) -> Gemm:
    return Gemm(
        _sm90_operand("input", input_is_fp8, 1, ScaleOrder.SQUARE_ROWS_FASTEST),
        _sm90_operand("weight", weight_is_fp8, weight_block_rows, ScaleOrder.K),
    )


@traceable
def fp8_blockscale_gemm_sm90(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    *,
    skip_check: bool = False,
) -> Tensor:
    """`input @ weight.T` in FP8. A 16-bit operand comes without scales and is quantised inside the call.

    `input_scale` is (M, K blocks) or (K blocks, M); a square one is read with M along its faster axis. `weight_scale`
    is (N blocks, K blocks) or (N, K blocks).
    """
    for name, tensor in (("input", input), ("weight", weight)):
        framework_of(tensor, name)
        check_rank(name, tensor, 2)
    per_row = getattr(weight_scale, "shape", ())[:1] == weight.shape[:1]
    form = _sm90(input.itemsize == 1, weight.itemsize == 1, 1 if per_row else 128)
    if out is None and out_dtype is None:
        out_dtype = half_dtype_of(input)
    return form.run(out, out_dtype, input, weight, input_scale, weight_scale)
