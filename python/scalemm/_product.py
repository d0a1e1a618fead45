"""The product behind `linear` and `grouped_linear`, whose operands and result may each be quantised."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from scalemm._arrays import DType, New, Tensor, as_tensor, dtype_name, framework_of, half_dtype_of
from scalemm._checks import check_rank, choose
from scalemm._formats import FORMATS, cast_operand, check_given_scale, operand_in
from scalemm._forms import (
    HALVES,
    REAL,
    Axes,
    Gemm,
    Grouping,
    Operand,
    Packed,
    Type,
    Types,
    activation_settings,
    is_gated,
)
from scalemm._k_order import in_stored_order
from scalemm._quantized import Kind, Quantized, Weight, operand_of

_OUT_FORMATS = {
    name: spec for name, spec in FORMATS.items() if (spec.scale, spec.block_rows, spec.block_k) == (Type.F32, 1, 128)
}


def stored_operand(name: str, kind: Kind | None) -> Operand:
    if kind is None:
        return Operand(name, HALVES)
    format, is_constant, packing = kind
    operand = operand_in(FORMATS[format], name, f"{name}.scales")
    return replace(operand, is_constant=is_constant, packing=Packed(*packing or ()))


@cache
def form_of(
    x_format: str | None,
    has_pooled_scale: bool,
    input_format: str | None,
    has_input_scale: bool,
    casts_f16: bool,
    weight_kind: Kind | None,
    grouped: bool,
    folded: bool,
    activation: str | None,
    out_format: str | None,
) -> Gemm:
    has_global_scale = input_format is not None and choose("input_format", input_format, FORMATS).has_global_scale
    axes = Axes.FOLDED if folded else Axes.ROWS_FIRST
    x = (
        stored_operand("x", (x_format, False, None) if x_format else None)
        if input_format is None
        else cast_operand(input_format, has_input_scale, casts_f16)
    )
    form = Gemm(
        replace(x, axes=axes, has_pooled_scale=has_pooled_scale),
        stored_operand("weight", weight_kind),
        Grouping.OFFSETS if grouped else Grouping.DENSE,
        out_types=REAL,
        out_axes=axes,
        computes_global_scale=has_global_scale and not has_input_scale,
        **activation_settings(activation),
    )
    if out_format is None:
        return form
    spec = choose("out_format", out_format, _OUT_FORMATS)
    out_types = Types.or_bytes(spec.element)
    return replace(form, out_types=out_types, out_scale_block=spec.block_k, out_scale_rule=spec.scale_rule)


@cache
def result_dtype(x_dtype: DType | None) -> str:
    name = dtype_name(x_dtype)
    return name if name in ("float32", "float16") else "bfloat16"


def product(
    x: Tensor | Quantized,
    weight: Tensor | Weight,
    m_indptr: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    input_format: str | None = None,
    input_scale: Tensor | float | None = None,
    out_dtype: DType | None = None,
    out: Tensor | Quantized | None = None,
    out_format: str | None = None,
) -> Any:
    """Dense if `m_indptr` is None. A quantised result comes back as its data and scales."""
    if isinstance(out, Quantized):
        if out_format not in (None, out.format) or out.global_scale is not None:
            raise ValueError(f"out is {out} but must be in out_format ({out_format!r}), with no global scale")
        out_format = out.format
    elif out_format is not None and out is not None:
        raise ValueError(f"out is a {type(out).__name__} but must be a Quantized when out_format is given")
    if out_dtype is None and out is None:
        out_dtype = result_dtype(getattr(x, "dtype", None))

    if isinstance(x, Quantized):
        if input_format not in (None, x.format) or input_scale is not None:
            raise ValueError(f"x is already in {x.format}, so input_format must be that or None, and input_scale None")
        if x.zero_points is not None or x.k_order is not None or getattr(weight, "k_order", None) is not None:
            raise ValueError("x is quantised, so it must have no zero points, and neither it nor the weight a k_order")
        if x.data.ndim == 3 and m_indptr is None:
            return _product_of_stack(x, weight, bias, activation, out_dtype, out, out_format)
        x_format, has_pooled_scale, input_format = x.format, x.has_pooled_scale, None
        a, a_scales, a_global = x.data, x.stored_scales, x.global_scale
    else:
        x_format, has_pooled_scale, a, a_scales, a_global = None, False, x, None, None
    if input_scale is not None:
        if check_given_scale("input_scale", input_scale, input_format).has_global_scale:
            a_global = as_tensor(input_scale, a)
        else:
            a_scales = as_tensor(input_scale, a)
    elif input_format is not None and m_indptr is not None:
        a = _without_rows_of_no_group(a, m_indptr, input_format)
    weight_kind, b, b_scales, b_global, zero_points, k_order = operand_of(weight)
    if k_order is not None:
        a = in_stored_order(a, k_order, m_indptr)

    form = form_of(
        x_format,
        has_pooled_scale,
        input_format,
        input_scale is not None,
        input_format is not None and half_dtype_of(a) == "float16",
        weight_kind,
        m_indptr is not None,
        m_indptr is None and getattr(a, "ndim", 2) != 2,
        activation,
        out_format,
    )
    args = a, b, a_scales, b_scales, m_indptr, None, bias, None, a_global, b_global
    if out_format is not None:
        return _quantized_product(form, args, zero_points, out, out_format)
    if zero_points is None:
        return form.run(out, out_dtype, *args)
    return form.run(out, out_dtype, *args, None, None, None, zero_points)


def _without_rows_of_no_group(x: Tensor, m_indptr: Tensor, input_format: str) -> Tensor:
    """They may hold anything, and must not set a scale that other rows use."""
    if not choose("input_format", input_format, FORMATS).pools_rows:
        return x
    framework_of(m_indptr, "m_indptr")
    check_rank("x", x, 2)
    is_vector = m_indptr.ndim == 1 and m_indptr.shape[0] > 0
    if not is_vector or dtype_name(m_indptr.dtype) != "int32" or m_indptr.device != x.device:
        return x  # The library will say what is wrong with it.
    return framework_of(x, "x").keep_rows(x, m_indptr[0], m_indptr.max())


def _new_parts(format: str, shape: tuple[int, ...]) -> tuple[New, New]:
    spec = choose("out_format", format, _OUT_FORMATS)
    scales_shape = (*shape[:-2], *spec.scale_grid(*shape[-2:]))
    return New(shape, spec.data_dtype, pitched=True), New(scales_shape, spec.scale_dtype)


def _quantized_product(form: Gemm, args: tuple[Any, ...], zero_points: Any, out: Quantized | None, format: str) -> Any:
    a, b = args[:2]
    framework = framework_of(a, "x")
    framework_of(b, "weight")
    check_rank("x, with a quantised result,", a, 2, 3)
    if not form.b.packing.code:
        check_rank("weight", b, 2, 3)
    data, scales = (
        _new_parts(format, form.out_shape(a.shape, b.shape)) if out is None else (out.data, out.stored_scales)
    )
    args = (out is None, data, *args, None, None, scales, zero_points)
    _, data, *_, scales, _ = framework.call(form, a, args, () if out is None else (1, len(args) - 2))
    return data, scales


def _product_of_stack(
    x: Quantized, weight: Any, bias: Any, activation: str | None, dtype: DType, out: Any, out_format: str | None
) -> Any:
    """Each matrix of a stack has its own tiles and global scale, so they cannot be read as one matrix."""
    framework = framework_of(x.data, "x")
    shape = (*x.shape[:2], weight.shape[0] // (2 if is_gated(activation) else 1))

    def multiply(index: int, out: Any = None) -> Any:
        return product(x.matrices(index), weight, None, bias, activation, None, None, dtype, out, out_format)

    if out is None and not framework.mutable and shape[0]:
        stack, results = x.data.__array_namespace__().stack, [multiply(i) for i in range(shape[0])]
        return stack(results) if out_format is None else tuple(map(stack, zip(*results, strict=True)))
    if out is None and out_format is not None:
        data, scales = (framework.allocate(x.data, new) for new in _new_parts(out_format, shape))
        out = Quantized(out_format, data, scales)
    elif out is None:
        out = framework.empty(x.data, shape, dtype)
    elif tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)} but must have shape {shape}")
    for i in range(shape[0]):
        multiply(i, out[i] if out_format is None else out.matrices(i))
    return out if out_format is None else (out.data, out.stored_scales)
