"""A whole mixture-of-experts layer in one call."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from scalemm._arrays import (
    DType,
    Tensor,
    as_tensor,
    dtype_name,
    framework_of,
    is_contiguous,
    known_framework,
    strides_of,
)
from scalemm._checks import choose
from scalemm._formats import FORMATS, cast_operand, check_given_scale
from scalemm._forms import (
    HALVES,
    TYPE_NAMES,
    Activation,
    Axes,
    Operand,
    Type,
    activation_settings,
    is_gated,
    type_named,
)
from scalemm._library import Form, Question, bind
from scalemm._prepacked import Prepacked
from scalemm._product import result_dtype, stored_operand
from scalemm._quantized import Kind, Quantized, operand_of
from scalemm._tracing import is_compiling, traceable

_WIDE = (Type.F32, Type.F16, Type.BF16)


@dataclass(frozen=True)
class _Moe(Form):
    """It mirrors the struct in src/ffi/moe.c, which also lists a call's arguments."""

    entry = "moe"
    takes_parameters = False

    x: Operand
    hidden: Operand
    gate_up: Operand
    up: Operand
    down: Operand
    x_computes_global_scale: bool
    hidden_computes_global_scale: bool
    hidden_type: Type
    weights_on_input: bool
    activation: Activation
    gate_limit_bits: int


def takes_counts(tokens: int, top_k: int, experts: int) -> bool:
    """Whether they are within the limits of scalemm.h."""
    return 1 <= top_k <= 32 and experts <= 1024 and tokens <= 2**20


def _input(name: str, format: str | None, has_scale: bool, is_f16: bool) -> tuple[Operand, bool]:
    """How a product takes real values, and whether it finds a global scale for them."""
    if format is None:
        return Operand(name, HALVES), False
    has_global_scale = choose("input_format", format, FORMATS).has_global_scale
    cast = replace(
        cast_operand(format, has_scale, is_f16), name=name, scale_name="input_scales", global_name="input_scales"
    )
    if has_scale and not has_global_scale:
        cast = replace(cast, block_rows=0)
    return cast, has_global_scale and not has_scale


@cache
def moe_form(
    x_format: str | None,
    has_pooled_scale: bool,
    hidden_dtype: DType,
    input_formats: tuple[str | None, str | None],
    has_scales: tuple[bool, bool],
    weight_kinds: tuple[Kind | None, ...],
    has_up: bool,
    activation: str | None,
    weights_on_input: bool,
) -> _Moe:
    if has_up and not is_gated(activation):
        raise ValueError(f"activation is {activation!r} but must be a gated one, such as 'swiglu', when up is given")
    is_f16 = hidden_dtype == "float16"
    x, x_finds = _input("x", input_formats[0], has_scales[0], is_f16)
    if x_format is not None:
        if input_formats[0] not in (None, x_format) or has_scales[0]:
            raise ValueError(f"x is already in {x_format}, so its input_format must be that or None, with no scale")
        x, x_finds = replace(stored_operand("x", (x_format, False, None)), has_pooled_scale=has_pooled_scale), False
    hidden, hidden_finds = _input("hidden", input_formats[1], has_scales[1], is_f16)
    hidden_type = type_named("the dtype of x", hidden_dtype, *_WIDE)
    if hidden_type == Type.F32 and input_formats[1] is None:
        hidden_type = Type.BF16
    gate_up, up, down = map(stored_operand, ("gate_up", "up", "down"), weight_kinds)
    x = replace(x, axes=Axes.FOLDED)
    settings = activation_settings(activation)
    return _Moe(x, hidden, gate_up, up, down, x_finds, hidden_finds, hidden_type, weights_on_input, **settings)


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise ValueError(f"{name} must be a pair: one for x, and one for the hidden values")
    return value[0], value[1]


def _formats(input_format: Any) -> tuple[Any, Any]:
    is_one = input_format is None or isinstance(input_format, str)
    return (input_format, input_format) if is_one else _pair("input_format, if it is not a name,", input_format)


def _parts(operand: Any) -> tuple[Any, ...]:
    if isinstance(operand, Quantized):
        return operand.data, operand.stored_scales, operand.global_scale
    return operand, None, None


def _products(weights: tuple[Any, ...], biases: tuple[Any, ...]) -> tuple[tuple[Kind | None, ...], list[Any]]:
    """The kind of each weight, and the arguments of all."""
    kinds = []
    args: list[Any] = []
    for weight, bias in zip(weights, biases, strict=True):
        kind, data, scales, global_scale, zero_points, k_order = operand_of(weight)
        if k_order is not None:
            raise ValueError("a weight has a k_order, which moe cannot follow: use nn.Experts or grouped_linear")
        kinds.append(kind)
        args += data, scales, global_scale, bias, zero_points
    return tuple(kinds), args


def _format(operand: Any) -> str | None:
    return operand.format if isinstance(operand, Quantized) else None


def _given_scale(scale: Any, format: str | None, like: Tensor) -> tuple[Any, Any]:
    """As a scale, or else as a global scale."""
    if scale is None:
        return None, None
    is_global = check_given_scale("input_scales", scale, format).has_global_scale
    return (None, as_tensor(scale, like)) if is_global else (as_tensor(scale, like), None)


def _contiguous(tensor: Tensor) -> Tensor:
    if is_contiguous(tensor):
        return tensor
    return tensor.contiguous() if hasattr(tensor, "contiguous") else tensor.copy()


def _as_rows(x: Tensor) -> Tensor:
    """A matrix may have gaps between its rows. Anything else that has gaps is copied."""
    return x if is_contiguous(x) or (x.ndim == 2 and strides_of(x)[-1] == 1) else _contiguous(x)


def moe(
    x: Tensor | Quantized,
    gate_up: Tensor | Quantized | Prepacked,
    down: Tensor | Quantized | Prepacked,
    indices: Tensor,
    weights: Tensor,
    *,
    up: Tensor | Quantized | Prepacked | None = None,
    gate_up_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | None = "swiglu",
    input_format: str | tuple[str | None, str | None] | None = None,
    input_scales: tuple[Tensor | float | None, Tensor | float | None] | None = None,
    expert_map: Tensor | None = None,
    weights_on_input: bool = False,
    out: Tensor | None = None,
    out_dtype: DType | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Sends each token of `x` (..., H) through the experts that `indices` names, and sums their weighted results.

    It never waits for the device, gives the same bits each time, and has no gradients.

    Args:
        gate_up: (E, 2 I, H) for a gated activation, and otherwise (E, I, H); 16-bit or `Quantized`.
        down: (E, H, I).
        indices: (..., top_k), in int32 or int64. One that names no expert adds nothing.
        weights: (..., top_k), in float32, float16 or bfloat16.
        up: (E, I, H), where the gate's partner cannot share its scales. `gate_up` is then the gate alone.
        gate_up_bias: It and the other biases have a row for each expert, or one for all.
        activation: As for `matmul`.
        input_format: Quantises `x` and the hidden values. A pair gives each its own format.
        input_scales: Calibrated multipliers for `x` and for the hidden values, each one number or None.
        expert_map: int32. An index then names an entry of this, which names an expert held here, or none.
        weights_on_input: Weighs each token as it enters an expert, in place of the result.
        out: Receives the result. It may be `x` itself.
        out_dtype: By default the dtype of `x`.
        workspace: Scratch memory of `moe_workspace_bytes`. By default each call takes what it needs from the framework.
    """
    biases, routing = (gate_up_bias, up_bias, down_bias), (indices, weights, expert_map, workspace)
    settings: tuple[Any, Any, Any, Any] = activation, input_format, input_scales, weights_on_input
    if out is None and out_dtype is None and not is_compiling() and (framework := known_framework(type(x))):
        operands = operand_of(gate_up), operand_of(up), operand_of(down)
        if (result := framework.layer_shortcut(x, operands, biases, routing, settings)) is not None:
            return result
    return _moe(x, gate_up, up, down, *biases, *routing, *settings, out, out_dtype)


@traceable
def _moe(
    x: Any,
    gate_up: Any,
    up: Any,
    down: Any,
    gate_up_bias: Any,
    up_bias: Any,
    down_bias: Any,
    indices: Any,
    weights: Any,
    expert_map: Any,
    workspace: Any,
    activation: str | None,
    input_format: Any,
    input_scales: Any,
    weights_on_input: bool,
    out: Any,
    out_dtype: DType | None,
) -> Tensor:
    elements, x_scales, x_global = _parts(x)
    framework = framework_of(elements, "x")
    if isinstance(x, Quantized) and (x.zero_points is not None or x.k_order is not None):
        raise ValueError("x is quantised, so it must have no zero points and no k_order")
    if out is None and (dtype := framework.autocast_dtype(elements)):
        x, gate_up, up, down = (framework.autocast(operand, dtype) for operand in (x, gate_up, up, down))
        elements, out_dtype = _parts(x)[0], dtype if out_dtype is None else out_dtype
    formats = _formats(input_format)
    x_scale, hidden_scale = (None, None) if input_scales is None else _pair("input_scales", input_scales)
    if x_scale is not None:
        x_scales, x_global = _given_scale(x_scale, formats[0], elements)
    kinds, products = _products((gate_up, up, down), (gate_up_bias, up_bias, down_bias))
    form = moe_form(
        _format(x),
        isinstance(x, Quantized) and x.has_pooled_scale,
        result_dtype(x.dtype),
        formats,
        (x_scale is not None, hidden_scale is not None),
        kinds,
        up is not None,
        activation,
        bool(weights_on_input),
    )
    shape: tuple[int, ...] = ()
    new_dtype = ""
    if out is None:
        # If the shapes are wrong, the library will say how.
        shape = (*elements.shape[:-1], *getattr(down, "shape", ())[1:2])
        new_dtype = _result_name(result_dtype(x.dtype) if out_dtype is None else out_dtype)
    elif out_dtype is not None and dtype_name(getattr(out, "dtype", out_dtype)) != dtype_name(out_dtype):
        raise ValueError(f"out has dtype {out.dtype} but must have the dtype asked for, {out_dtype}")
    args = (
        *(_as_rows(elements), x_scales, x_global, *_given_scale(hidden_scale, formats[1], elements)),
        *(_contiguous(indices), _contiguous(weights), expert_map, workspace),
        *products,
    )
    return framework.multiply(form, out, shape, new_dtype, args)


@cache
def _result_name(dtype: DType) -> str:
    return TYPE_NAMES[type_named("out_dtype", dtype, *_WIDE)]


def moe_workspace_bytes(
    max_tokens: int,
    top_k: int,
    gate_up: Tensor | Quantized | Prepacked,
    down: Tensor | Quantized | Prepacked,
    *,
    up: Tensor | Quantized | Prepacked | None = None,
    activation: str | None = "swiglu",
    input_format: str | tuple[str | None, str | None] | None = None,
) -> int:
    """A size of `workspace` that serves `moe` for any count of tokens up to `max_tokens`, under the present `options`.

    It holds for an `x` that is 16-bit or already in `input_format`.
    """
    kinds, products = _products((gate_up, up, down), (None, None, None))
    form = moe_form(
        None, False, "bfloat16", _formats(input_format), (False, False), kinds, up is not None, activation, False
    )
    question = Question(bind("moe_workspace", form.text))
    framework_of(products[0], "gate_up").call(question, products[0], (max_tokens, top_k, *products))
    return question.answer
