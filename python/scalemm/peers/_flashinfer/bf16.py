"""FlashInfer's GEMMs on 16-bit operands."""

from __future__ import annotations

from functools import cache

from scalemm._arrays import DType, Tensor
from scalemm._checks import check_choice
from scalemm._forms import HALVES, Axes, Gemm, Grouping, Operand
from scalemm._tracing import traceable

_BF16_BACKENDS = ("cudnn", "cutlass", "cublaslt", "tgv", "tinygemm", "cutile", "auto")


@cache
def _flashinfer(a_name: str, b_name: str, grouping: Grouping, backend: str) -> Gemm:
    check_choice("backend", backend, _BF16_BACKENDS)
    b_axes = Axes.ROWS_FIRST if grouping == Grouping.OFFSETS else Axes.COLUMNS_FIRST
    return Gemm(Operand(a_name, HALVES), Operand(b_name, HALVES, axes=b_axes), grouping)


@traceable
def mm_bf16(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    pdl: bool = False,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    backend: str = "cudnn",
    *,
    skip_check: bool = False,
) -> Tensor:
    """`a @ b + bias` for `a` (M, K) and `b` (K, N). `out_dtype` defaults to bfloat16."""
    return _flashinfer("a", "b", Grouping.DENSE, backend).run(out, out_dtype, a, b, None, None, None, None, bias)


@traceable
def bmm_bf16(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    backend: str = "cudnn",
    *,
    skip_check: bool = False,
) -> Tensor:
    """`A @ B` for `A` (batch, M, K) and `B` (batch, K, N). `out_dtype` defaults to bfloat16."""
    return _flashinfer("A", "B", Grouping.BATCHED, backend).run(out, out_dtype, A, B)


@traceable
def grouped_mm_bf16(
    a: Tensor,
    b: Tensor,
    m_indptr: Tensor,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    *,
    backend: str = "cudnn",
    tactic: int = -1,
    skip_check: bool = False,
) -> Tensor:
    """`a[m_indptr[g]:m_indptr[g + 1]] @ b[g].T` for `a` (T, K) and `b` (G, N, K)."""
    return _flashinfer("a", "b", Grouping.OFFSETS, backend).run(out, out_dtype, a, b, None, None, m_indptr)
