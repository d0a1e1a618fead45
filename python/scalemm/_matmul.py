"""Products of unquantised operands, and PyTorch's scaled product, in any shape and layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any

from scalemm._arrays import DType, Tensor, as_tensor, dtype_name, framework_of, half_dtype_of, is_contiguous
from scalemm._checks import ceil_div, check_choice, check_rank, round_up
from scalemm._forms import (
    F32,
    FP8,
    FP8_OR_FP4,
    HALVES,
    NOTHING,
    REAL,
    Axes,
    Gemm,
    Grouping,
    Operand,
    ScaleLayout,
    ScaleOrder,
    ScaleRule,
    Type,
    Types,
    activation_settings,
    type_named,
)
from scalemm._scale_notes import check_layout
from scalemm._tracing import traceable


def _product(a: Operand, b: Operand, batched: bool, activation: str | None) -> Gemm:
    grouping = Grouping.BATCHED if batched else Grouping.DENSE
    b = replace(b, axes=Axes.COLUMNS_FIRST)
    return Gemm(a, b, grouping, out_types=REAL, **activation_settings(activation))


def _rank(a: Tensor, b: Tensor) -> int:
    a_rank, b_rank = getattr(a, "ndim", 2), getattr(b, "ndim", 2)
    return a_rank if a_rank > b_rank else b_rank


def _over_batch_axes(product: Callable[..., Tensor], a: Tensor, b: Tensor, out: Tensor | None, **rest: Any) -> Tensor:
    """Folds several batch axes into one, copying an operand only if its strides do not allow that."""
    framework_of(a, "a")
    framework_of(b, "b")
    batches = {tuple(each.shape[:-2]) for each in (a, b) if each.ndim > 2}
    if len(batches) > 1:
        raise ValueError(
            f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}, but their batch axes must agree"
        )
    (batch,) = batches
    a, b = (each.reshape(prod(batch), *each.shape[-2:]) if each.ndim > 2 else each for each in (a, b))
    if out is None:
        result = product(a, b, **rest)
        return result.reshape(*batch, *result.shape[1:])
    if tuple(out.shape[:-2]) != batch or not is_contiguous(out):
        raise ValueError(f"out has shape {tuple(out.shape)} but must be contiguous, with the batch axes {batch}")
    product(a, b, out=out.reshape(prod(batch), *out.shape[-2:]), **rest)
    return out


def _operands_and_dtype(a: Tensor, b: Tensor, out: Tensor | None, out_dtype: DType | None) -> tuple[Any, Any, Any]:
    """Applies autocast, which as in PyTorch leaves a call with `out` alone, and the default of `out_dtype`."""
    if out is not None:
        return a, b, out_dtype
    framework = framework_of(a, "a")
    if dtype := framework.autocast_dtype(a):
        a, b = framework.autocast(a, dtype), framework.autocast(b, dtype)
    return a, b, (dtype or half_dtype_of(a)) if out_dtype is None else out_dtype


@cache
def _matmul(batched: bool, activation: str | None) -> Gemm:
    return _product(Operand("a", HALVES), Operand("b", HALVES), batched, activation)


@traceable
def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """`activation(a @ b + bias)` for float16 or bfloat16 `a` (M, K) and `b` (K, N), with any sizes and strides.

    Either operand may have leading batch axes. `bias` is (N,) or (batch, N). `activation` is "relu", "relu2",
    "gelu", "gelu_tanh" or "silu", or one of the gated "swiglu", "swiglu_oss", "geglu" and "geglu_tanh", which halve N
    and may have a limit, as in "swiglu:10". The result is rounded once, by default to the dtype of `a`.
    """
    if (rank := _rank(a, b)) > 3:
        return _over_batch_axes(matmul, a, b, out, bias=bias, activation=activation, out_dtype=out_dtype)
    form = _matmul(rank == 3, activation)
    a, b, out_dtype = _operands_and_dtype(a, b, out, out_dtype)
    return form.run(out, out_dtype, a, b, None, None, None, None, bias)


def _cast_operand(name: str, is_fp8: bool, has_scale: bool, cast_type: Type) -> Operand:
    operand = Operand(name, FP8 if is_fp8 else HALVES, f"scale_{name}", F32 if has_scale else NOTHING)
    if is_fp8:
        return operand
    return replace(operand, cast_type=cast_type, scale_rule=ScaleRule.GIVEN if has_scale else ScaleRule.AMAX)


@cache
def _matmul_fp8(
    a: tuple[bool, bool], b: tuple[bool, bool], fp8_dtype: DType, batched: bool, activation: str | None
) -> Gemm:
    cast_type = type_named("fp8_dtype", fp8_dtype, Type.E4M3, Type.E5M2)
    return _product(_cast_operand("a", *a, cast_type), _cast_operand("b", *b, cast_type), batched, activation)


@traceable
def matmul_fp8(
    a: Tensor,
    b: Tensor,
    *,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | float | None = None,
    fp8_dtype: DType = "float8_e4m3fn",
    bias: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """`matmul` in FP8: a 16-bit operand is cast to `fp8_dtype` inside the call, and an FP8 one is used as it is.

    Each operand has one scale, with `real = fp8 * scale`. None takes it from the largest magnitude of each matrix, or
    means 1 for an operand that is already FP8. The result has the dtype of a 16-bit `a`, and otherwise bfloat16.
    """
    if (rank := _rank(a, b)) > 3:
        product = partial(matmul_fp8, scale_a=scale_a, scale_b=scale_b, fp8_dtype=fp8_dtype)
        return _over_batch_axes(product, a, b, out, bias=bias, activation=activation, out_dtype=out_dtype)
    form = _matmul_fp8(
        (getattr(a, "itemsize", 0) == 1, scale_a is not None),
        (getattr(b, "itemsize", 0) == 1, scale_b is not None),
        fp8_dtype,
        rank == 3,
        activation,
    )
    a, b, out_dtype = _operands_and_dtype(a, b, out, out_dtype)
    return form.run(out, out_dtype, a, b, as_tensor(scale_a, a), as_tensor(scale_b, a), None, None, bias)


_TILED_SCALES = {"float8_e4m3fn": (Type.E4M3, 16), "float8_e8m0fnu": (Type.E8M0, 32)}


def _scale_blocks(operand: Tensor, scales: Tensor, row_axis: int) -> tuple[int, int]:
    """The block that f32 scales of this shape must be meant for. `row_axis` is 0 for A and -1 for B."""
    shape = scales.shape
    if prod(shape) == 1:
        return 0, 0
    row_blocks, rows = shape[row_axis], operand.shape[row_axis]
    return 128 if row_blocks != rows and row_blocks == ceil_div(rows, 128) else 1, 0 if shape[~row_axis] == 1 else 128


def _scaled_operand(name: str, scale_name: str, scale_dtype: DType, blocks: tuple[int, int]) -> Operand:
    if tiled := _TILED_SCALES.get(dtype_name(scale_dtype)):
        return Operand(name, FP8_OR_FP4, scale_name, Types.of(tiled[0]), 1, tiled[1], ScaleLayout.TILED_128X4)
    return Operand(name, FP8, scale_name, F32, *blocks, scale_order=ScaleOrder.MN if name == "mat2" else ScaleOrder.K)


@cache
def _scaled_mm(a_dtype: DType, a_blocks: tuple[int, int], b_dtype: DType, b_blocks: tuple[int, int]) -> Gemm:
    a = _scaled_operand("input", "scale_a", a_dtype, a_blocks)
    a = replace(a, scale_may_be_per_row=a.scale_types == F32 and a_blocks == (0, 0))
    return _product(a, _scaled_operand("mat2", "scale_b", b_dtype, b_blocks), False, None)


@traceable
def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: DType | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`torch._scaled_mm` with no limits on sizes, strides or the mix of FP8 types.

    As there, the shapes and dtypes of the scales choose the scaling, `out_dtype` defaults to the dtype of `input`, and
    `scale_result` divides an FP8 result only. Sums are always accurate, so `use_fast_accum` is only a hint.
    """
    try:
        a_blocks, b_blocks = _scale_blocks(input, scale_a, 0), _scale_blocks(mat2, scale_b, -1)
    except (AttributeError, IndexError):
        raise ValueError("input and mat2 must be matrices, and scale_a and scale_b must be tensors") from None
    if a_blocks == (128, 0) and dtype_name(scale_a.dtype) == "float32":
        # Up to 128 rows would have one scale, which is read as a scale for each row. All batches must round alike.
        ones = framework_of(scale_a, "scale_a").full(scale_a, (scale_a.shape[0], 128), 1, "float32")
        scale_a, a_blocks = (scale_a * ones).reshape(-1, 1)[: input.shape[0]], (1, 0)
    if out_dtype is None:
        out_dtype = (input if out is None else out).dtype
    divides = scale_result is not None and dtype_name(out_dtype).startswith("float8")
    output_scale = 1 / as_tensor(scale_result, input) if divides else None  # type: ignore[operator]
    form = _scaled_mm(scale_a.dtype, a_blocks, scale_b.dtype, b_blocks)
    if form.a.scale_layout or form.b.scale_layout:
        check_layout("scale_a", scale_a, "128x4")
        check_layout("scale_b", scale_b, "128x4")
    return form.run(out, out_dtype, input, mat2, scale_a, scale_b, None, None, bias, None, None, None, output_scale)


@traceable
def pad_tensor_for_matmul(tensor: Tensor, dims: int | Iterable[int]) -> Tensor:
    """Appends zeros so that each axis in `dims` is a multiple of 16, as torchao does. No call here needs it."""
    framework = framework_of(tensor, "tensor")
    check_rank("tensor", tensor, 2)
    axes = tuple(dims) if isinstance(dims, Iterable) else (dims,)
    for axis in axes:
        check_choice("an axis in dims", axis, (0, 1, -2, -1))
    shape = [round_up(size, 16) if axis - 2 in axes or axis in axes else size for axis, size in enumerate(tensor.shape)]
    padded = framework.full(tensor, shape, 0, tensor.dtype)
    padded[: tensor.shape[0], : tensor.shape[1]] = tensor
    return padded
