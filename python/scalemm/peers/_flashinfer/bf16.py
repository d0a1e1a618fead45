"""FlashInfer's GEMMs on 16-bit operands."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from importlib import import_module

from scalemm._arrays import DType, Tensor, framework_of, half_dtype_of
from scalemm._checks import check_choice, check_rank
from scalemm._forms import FP8, HALVES, Axes, Gemm, Grouping, Operand, Types
from scalemm.peers._flashinfer.calls import batch_invariant_form, product

__all__ = [
    "SegmentGEMMWrapper",
    "bmm_bf16",
    "grouped_mm_bf16",
    "mm_M1_16_K6144_N256",
    "mm_M1_16_K7168_N128",
    "mm_M1_16_K7168_N256",
    "mm_M1_16_K7168_N256_bf16",
    "mm_M1_16_K7168_N384",
    "mm_M1_16_K7168_N384_bf16",
    "mm_M1_16_K7168_N896",
    "mm_M1_16_K7168_N896_bf16",
    "mm_bf16",
    "tinygemm_bf16",
]


@cache
def _form(a_name: str, b_name: str, b_axes: Axes, grouping: Grouping = Grouping.DENSE, types: Types = HALVES) -> Gemm:
    return Gemm(Operand(a_name, types), Operand(b_name, types, axes=b_axes), grouping)


@product
def mm_bf16(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    pdl: bool = False,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    backend: str = "cudnn",
    *,
    batch_invariant: bool = False,
    tactic: object = None,
    skip_check: bool = False,
) -> Tensor:
    """`a @ b + bias` for `a` (M, K) and `b` (K, N). `out_dtype` defaults to bfloat16."""
    form = _form("a", "b", Axes.COLUMNS_FIRST)
    form = batch_invariant_form(form) if batch_invariant else form
    return form.run(out, out_dtype, a, b, None, None, None, None, bias)


@product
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
    return _form("A", "B", Axes.COLUMNS_FIRST, Grouping.BATCHED).run(out, out_dtype, A, B)


@product
def grouped_mm_bf16(
    a: Tensor,
    b: Tensor,
    m_indptr: Tensor,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    *,
    backend: str = "cudnn",
    tactic: object = -1,
    skip_check: bool = False,
) -> Tensor:
    """`a[m_indptr[g]:m_indptr[g + 1]] @ b[g].T` for `a` (T, K) and `b` (G, N, K)."""
    return _form("a", "b", Axes.ROWS_FIRST, Grouping.OFFSETS).run(out, out_dtype, a, b, None, None, m_indptr)


def _required(out: Tensor) -> Tensor:
    framework_of(out, "out")
    return out


@product
def tinygemm_bf16(
    input: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    use_pdl: bool = False,
    *,
    skip_check: bool = False,
) -> None:
    """`out = input @ weight.T + bias` for `input` (M, K) and `weight` (N, K)."""
    _form("input", "weight", Axes.ROWS_FIRST).run(_required(out), None, input, weight, None, None, None, None, bias)


@product
def _router(
    mat_a: Tensor, mat_b: Tensor, out: Tensor, launch_with_pdl: bool = True, *, skip_check: bool = False
) -> None:
    """`out = mat_a @ mat_b`. The sizes in a router GEMM's name bind only FlashInfer's kernels."""
    _form("mat_a", "mat_b", Axes.COLUMNS_FIRST).run(_required(out), None, mat_a, mat_b)


mm_M1_16_K6144_N256 = mm_M1_16_K7168_N128 = mm_M1_16_K7168_N256 = mm_M1_16_K7168_N256_bf16 = _router
mm_M1_16_K7168_N384 = mm_M1_16_K7168_N384_bf16 = mm_M1_16_K7168_N896 = mm_M1_16_K7168_N896_bf16 = _router


class SegmentGEMMWrapper:
    """Multiplies each segment of rows by a matrix of its own. It has no use for the workspaces that it is given."""

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        self.backend = backend

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """A hint."""

    def run(
        self,
        x: Tensor,
        weights: Tensor,
        batch_size: int,
        weight_column_major: bool,
        out: Tensor | None = None,
        seg_lens: Tensor | None = None,
        seg_indptr: Tensor | None = None,
        weight_indices: Tensor | None = None,
    ) -> Tensor:
        """`x[segment i] @ weights[i]`, or `weights[weight_indices[i]]`. Column-major weights are (W, N, K)."""
        if seg_indptr is None and seg_lens is None:
            raise ValueError("seg_lens and seg_indptr are both None, but one must be given")
        return _segment_gemm(x, weights, batch_size, weight_column_major, out, seg_lens, seg_indptr, weight_indices)

    forward = run


@product
def _segment_gemm(
    x: Tensor,
    weights: Tensor,
    segments: int,
    is_column_major: bool,
    out: Tensor | None,
    lengths: Tensor,
    offsets: Tensor | None,
    indices: Tensor | None,
) -> Tensor:
    torch = import_module("torch")
    for name, tensor, rank in (("x", x, 2), ("weights", weights, 3)):
        framework_of(tensor, name)
        check_rank(name, tensor, rank)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)) if offsets is None else offsets
    check_choice("batch_size", segments, (len(offsets) - 1,))
    offsets, axes = offsets.to(x.device, torch.int32), Axes.ROWS_FIRST if is_column_major else Axes.COLUMNS_FIRST
    form = _form("x", "weights", axes, Grouping.OFFSETS, FP8 if x.itemsize == 1 else HALVES)
    if indices is None:
        return form.run(out, half_dtype_of(x) if out is None else None, x, weights[:segments], None, None, offsets)
    check_choice("the length of weight_indices", len(indices), (segments,))
    if out is None:
        shape = len(x), weights.shape[1 if is_column_major else 2]
        out = framework_of(x, "x").full(x, shape, 0, half_dtype_of(x))
    places = torch.searchsorted(offsets, torch.arange(len(x), dtype=torch.int32, device=x.device), right=True)
    row_indices = torch.nn.functional.pad(indices.to(offsets), (1, 1), value=-1)[places]
    form = replace(form, grouping=Grouping.ROW_INDEX, counts_name="weight_indices")
    return form.run(out, None, x, weights, None, None, row_indices)
