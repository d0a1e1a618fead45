"""FlashInfer's whole layer of experts, as `scalemm.moe` or as grouped products among PyTorch's operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cache, partial
from importlib import import_module
from math import inf
from typing import Any, NamedTuple

from scalemm._arrays import DType, Tensor, dtype_name, framework_of
from scalemm._checks import check_choice, check_rank, choose
from scalemm._forms import F32, FP4, FP8, HALVES, Gemm, Grouping, Operand, ScaleLayout, ScaleRule, Type
from scalemm._moe import moe, takes_counts
from scalemm._quantized import Quantized
from scalemm._scale_notes import check_layout
from scalemm._tracing import traceable
from scalemm.peers._flashinfer.blockscaled import MX_SCALES, NV_SCALES, tiled
from scalemm.peers._flashinfer.calls import refuse
from scalemm.peers._flashinfer.layouts import block_scale_deinterleave
from scalemm.peers._flashinfer.quantizers import fp4_quantize, mxfp8_quantize
from scalemm.peers._flashinfer.recipes import FROM_ENVIRONMENT, NVFP44Over6Config
from scalemm.peers._flashinfer.tiles import checked_tiles

__all__ = ["ActivationType", "cutlass_fused_moe"]


class ActivationType(IntEnum):
    Gelu = 0
    Relu = 1
    Silu = 2
    Swiglu = 3
    Geglu = 4
    SwigluBias = 5
    Relu2 = 6
    SwigluStep = 7
    GegluTanh = 8
    Identity = 9
    Situ = 10
    ClampedRelu2 = 12


def _silu(x: Tensor) -> Tensor:
    return import_module("torch").nn.functional.silu(x)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return import_module("torch").nn.functional.gelu(x, approximate=approximate)


def _swiglu(up: Tensor, gate: Tensor, swiglu_alpha: Any = 1, swiglu_beta: Any = 0, swiglu_limit: Any = inf) -> Tensor:
    gate = gate.clamp(max=swiglu_limit)
    return gate * (gate * swiglu_alpha).sigmoid() * (up.clamp(-swiglu_limit, swiglu_limit) + swiglu_beta)


def _swiglu_step(up: Tensor, gate: Tensor, swiglu_limit: Any = 7) -> Tensor:
    return _silu(gate).clamp(max=swiglu_limit) * up.clamp(-swiglu_limit, swiglu_limit)


def _situ(up: Tensor, gate: Tensor, situ_beta: Any = 4, situ_linear_beta: Any = 25) -> Tensor:
    return situ_beta * (gate / situ_beta).tanh() * gate.sigmoid() * situ_linear_beta * (up / situ_linear_beta).tanh()


def _clamped_relu2(x: Tensor, clamped_relu2_limit: Tensor = None) -> Tensor:
    if clamped_relu2_limit is None:
        raise ValueError("clamped_relu2_limit is None but ClampedRelu2 needs it")
    return (clamped_relu2_limit * (x.relu() / clamped_relu2_limit).tanh()).square()


_SWIGLU_SETTINGS = ("swiglu_alpha", "swiglu_beta", "swiglu_limit")
# The function, the parts of a row that it takes (two are up, then gate), and its settings.
_ACTIVATIONS: dict[ActivationType, tuple[Callable[..., Tensor], int, tuple[str, ...]]] = {
    ActivationType.Gelu: (_gelu, 1, ()),
    ActivationType.Relu: (lambda x: x.relu(), 1, ()),
    ActivationType.Silu: (_silu, 1, ()),
    ActivationType.Relu2: (lambda x: x.relu().square(), 1, ()),
    ActivationType.Identity: (lambda x: x, 1, ()),
    ActivationType.ClampedRelu2: (_clamped_relu2, 1, ("clamped_relu2_limit",)),
    ActivationType.Swiglu: (lambda up, gate: _silu(gate) * up, 2, ()),
    ActivationType.Geglu: (lambda up, gate: _gelu(gate) * up, 2, ()),
    ActivationType.GegluTanh: (lambda up, gate: _gelu(gate, "tanh") * up, 2, ()),
    ActivationType.SwigluBias: (_swiglu, 2, _SWIGLU_SETTINGS),
    ActivationType.SwigluStep: (_swiglu_step, 2, ("swiglu_limit",)),
    ActivationType.Situ: (_situ, 2, ("situ_beta", "situ_linear_beta")),
}

_FUSED_ACTIVATIONS = {
    ActivationType.Gelu: "gelu",
    ActivationType.Relu: "relu",
    ActivationType.Silu: "silu",
    ActivationType.Relu2: "relu2",
    ActivationType.Identity: None,
    ActivationType.Swiglu: "swiglu",
    ActivationType.Geglu: "geglu",
    ActivationType.GegluTanh: "geglu_tanh",
}

_Encoder = Callable[..., tuple[Tensor, Tensor | None]]


def _to_fp8(rows: Tensor, recipe: Any) -> tuple[Tensor, None]:
    return rows.clamp(-448, 448).to(import_module("torch").float8_e4m3fn), None


def _to_mxfp8(rows: Tensor, recipe: Any) -> tuple[Tensor, Tensor]:
    data, scales = mxfp8_quantize(rows, False)
    return data, scales.view(len(rows), rows.shape[-1] // 32)


def _to_nvfp4(rows: Tensor, recipe: Any) -> tuple[Tensor, Tensor]:
    return fp4_quantize(rows, is_sf_swizzled_layout=False, nvfp4_4over6=recipe)


class _Mode(NamedTuple):
    rows: Operand
    weights: Operand
    quant_scales: str = ""
    """What each of `quant_scales` is, and for which product. A factor multiplies rows before they are encoded."""
    encode: _Encoder | None = None


_FP8, _BLOCKS = Operand("input", FP8), Operand("", FP8, "", F32, 128, 128)
_CAST = Operand("input", HALVES, block_rows=1, block_k=128, cast_type=Type.E4M3, scale_rule=ScaleRule.AMAX)
_MXFP8, _MXFP4, _NVFP4 = (
    tiled("", FP8, "", MX_SCALES, 32),
    tiled("", FP4, "", MX_SCALES, 32),
    tiled("", FP4, "", NV_SCALES, 16),
)
_MXFP8_ROWS, _NVFP4_ROWS = (
    replace(each, name="input", scale_name="input_sf", scale_layout=ScaleLayout.STRIDED) for each in (_MXFP8, _NVFP4)
)
_MODES = {
    "16-bit": _Mode(Operand("input", HALVES), Operand("", HALVES)),
    "FP8": _Mode(_FP8, _FP8, "alpha1 factor2 alpha2 unused1", _to_fp8),
    "block-scaled FP8": _Mode(_CAST, _BLOCKS, "scales1 scales2"),
    "MXFP8": _Mode(_MXFP8_ROWS, _MXFP8, "scales1 alpha1 scales2 alpha2", _to_mxfp8),
    "MXFP8 by MXFP4": _Mode(_MXFP8_ROWS, _MXFP4, "scales1 alpha1 scales2 alpha2", _to_mxfp8),
    "FP8 by MXFP4": _Mode(_FP8, _MXFP4, "scales1 alpha1 factor2 scales2 alpha2", _to_fp8),
    "NVFP4": _Mode(_NVFP4_ROWS, _NVFP4, "factor1 scales1 alpha1 factor2 scales2 alpha2", _to_nvfp4),
}


def _mode_of(input: Tensor, weights: Tensor, has_blocks: bool, has_mx_rows: bool) -> str:
    if dtype_name(weights.dtype) in ("int64", "uint8", "float4_e2m1fn_x2"):
        if has_mx_rows:
            return "MXFP8 by MXFP4"
        return "FP8 by MXFP4" if dtype_name(input.dtype) == "float8_e4m3fn" else "NVFP4"
    if weights.itemsize > 1:
        return "16-bit"
    return "block-scaled FP8" if has_blocks else "MXFP8" if has_mx_rows else "FP8"


@cache
def _form(mode: str, number: int) -> Gemm:
    weights = replace(_MODES[mode].weights, name=f"fc{number}_expert_weights", scale_name=f"fc{number}'s quant_scales")
    return Gemm(_MODES[mode].rows, weights, Grouping.OFFSETS)


class _Projection(NamedTuple):
    form: Gemm
    weights: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    alpha: Tensor | None = None
    factor: Tensor | None = None
    unused: Tensor | None = None


def _projection(
    mode: str, number: int, weights: Tensor, bias: Tensor | None, quant_scales: Sequence[Tensor]
) -> _Projection:
    form, framework = _form(mode, number), framework_of(weights, f"fc{number}_expert_weights")
    roles = zip(_MODES[mode].quant_scales.split(), quant_scales, strict=True)
    parts = {role[:-1]: tensor for role, tensor in roles if role[-1] == str(number)}
    if form.b.types == FP4:
        weights = framework.view(weights, "uint8")
    if form.b.scale_layout == ScaleLayout.TILED_128X4:
        parts["scales"] = checked_tiles(form.b, weights, framework.view(parts["scales"], "uint8"))
    return _Projection(form, weights, bias, **parts)


def _run_experts(
    tokens: tuple[Tensor, Tensor | None],
    indices: Tensor,
    weights: Tensor | None,
    projections: Sequence[_Projection],
    activation: Callable[..., Tensor],
    settings: dict[str, Tensor],
    encode: Callable[[Tensor], tuple[Tensor, Tensor | None]] | None,
    dtype: DType,
) -> Tensor:
    """The layer itself, in f32, for tokens with linear scales or none. An index that names no expert adds nothing."""
    torch = import_module("torch")
    experts = len(projections[0].weights)
    is_routed = (indices >= 0) & (indices < experts)
    chosen, order = indices.where(is_routed, experts).flatten().sort(stable=True)
    m_indptr = torch.searchsorted(chosen, torch.arange(experts + 1, device=chosen.device), out_int32=True)

    def of_each_row(name: str, values: Tensor) -> Tensor:
        check_choice(f"the size of {name}", values.numel(), (1, experts))
        return values.reshape(-1).expand(experts)[chosen.clamp(max=experts - 1), None]

    def gathered(part: Tensor) -> Tensor:
        plain = part.view(torch.uint8) if part.itemsize == 1 else part
        return plain.index_select(0, order // indices.shape[1]).view(part.dtype)

    def project(by: _Projection, rows: Tensor, scales: Tensor | None = None) -> Tensor:
        if encode is not None and rows.itemsize > 1:
            rows, scales = encode(rows if by.factor is None else rows * of_each_row("a quant scale", by.factor))
        return by.form.run(None, dtype, rows, by.weights, scales, by.scales, m_indptr, by.alpha, by.bias)

    hidden = project(projections[0], *(gathered(part) for part in tokens if part is not None)).float()
    hidden = activation(hidden, **{name: of_each_row(name, values) for name, values in settings.items()})
    by_expert = project(projections[1], hidden.to(dtype))
    # Unlike a scattered addition, this sums each token's terms in a fixed order.
    terms = torch.empty_like(by_expert).index_copy_(0, order, by_expert).unflatten(0, indices.shape)
    return (terms * (is_routed if weights is None else weights.where(is_routed, 0)).float()[..., None]).sum(1)


def _is_one_call(mode: str, first: _Projection, second: _Projection, parts: int) -> bool:
    if mode == "block-scaled FP8":
        return parts == 1 or first.weights.shape[1] % (2 * 128) == 0
    return mode == "16-bit" or (mode == "FP8" and second.factor is not None and second.factor.numel() == 1)


def _run_in_one_call(
    mode: str, x: Tensor, indices: Tensor, weights: Tensor | None, projections: Any, kind: ActivationType, out: Tensor
) -> Tensor:
    first, second = projections
    settings: dict[str, Any] = {"activation": _FUSED_ACTIVATIONS[kind], "down_bias": second.bias, "out": out}
    first_scales, second_scales, format = first.scales, second.scales, None
    if mode == "FP8":
        # The second alpha undoes the factor, which the scale of the hidden values now does.
        factor = second.factor.reshape(1)
        first_scales, second_scales, format = first.alpha.reshape(-1), second.alpha.reshape(-1) * factor, "fp8"
        x = Quantized(format, x, factor.new_ones(1), None, dtype_name(out.dtype))
        settings |= {"input_format": format, "input_scales": (None, factor.reciprocal())}
    elif mode == "block-scaled FP8":
        format, settings["input_format"] = "fp8_128x128", "fp8_1x128"

    def operand(data: Tensor, scales: Tensor) -> Any:
        return data if format is None else Quantized(format, data, scales)

    gate, settings["gate_up_bias"] = operand(first.weights, first_scales), first.bias
    if _ACTIVATIONS[kind][1] == 2:  # The up rows come first, so the halves are two products.
        scales = first_scales.tensor_split(2, 1) if format == "fp8_128x128" else (first_scales, first_scales)
        settings["up"], gate = map(operand, first.weights.tensor_split(2, 1), scales)
        if first.bias is not None:
            settings["up_bias"], settings["gate_up_bias"] = first.bias.tensor_split(2, -1)
    factors = indices.new_ones(indices.shape, dtype=out.dtype) if weights is None else weights.float()
    return moe(x, gate, operand(second.weights, second_scales), indices, factors, **settings)


def _linear_scales(rows: Operand, input: Tensor, input_sf: Tensor | None, is_swizzled: bool) -> Tensor | None:
    if (input_sf is None) == (input.itemsize == 1 and rows.scale_types.allowed != 0):
        raise ValueError("input_sf must be given for an NVFP4 or MXFP8 input, and for no other")
    if input_sf is None:
        return None
    shape = len(input), input.shape[1] * (2 if rows.types == FP4 else 1) // rows.block_k
    if is_swizzled:
        tiles = checked_tiles(replace(rows, scale_layout=ScaleLayout.TILED_128X4), input, input_sf)
        return block_scale_deinterleave(tiles, shape)
    check_layout("input_sf", input_sf, "linear")
    check_choice("the size of input_sf", input_sf.numel(), (shape[0] * shape[1],))
    return input_sf.reshape(shape)


_LEFT_OUT = dict.fromkeys(
    ("use_w4_group_scaling", "use_packed_weights", "use_wfp4afp8_humming", "min_latency_mode"), False
)


@traceable
def cutlass_fused_moe(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor | None,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output_dtype: DType,
    quant_scales: Sequence[Tensor] | None,
    fc1_expert_biases: Tensor | None = None,
    fc2_expert_biases: Tensor | None = None,
    input_sf: Tensor | None = None,
    swiglu_alpha: Tensor | None = None,
    swiglu_beta: Tensor | None = None,
    swiglu_limit: Tensor | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Tensor | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: ActivationType = ActivationType.Swiglu,
    swizzled_input_sf: bool = True,
    use_fused_finalize: bool | None = None,
    profile_ids: Sequence[int] | None = None,
    workspace_buffer: Tensor | None = None,
    *,
    clamped_relu2_limit: Tensor | None = None,
    situ_beta: Tensor | None = None,
    situ_linear_beta: Tensor | None = None,
    backend: str = "cutlass",
    nvfp4_4over6: NVFP44Over6Config | None = FROM_ENVIRONMENT,
) -> list[Tensor]:
    """Sends each row of `input` (T, H) through its experts, and returns a list that holds the weighted sums (T, H).

    `fc1_expert_weights` is (E, 2 I, H), with the up rows before the gate rows, or (E, I, H) with no gate.
    `fc2_expert_weights` is (E, H, I). They are experts `ep_rank * E` onwards, and other experts add nothing. The
    second bias is added where `tp_rank` is 0. The weights' dtype and the `use_` flags say what `quant_scales` holds.
    """
    arguments = dict(locals())
    refuse("scalemm has no such layout of experts", arguments, _LEFT_OUT | {"cluster_size": 1})
    if backend == "cake":
        raise NotImplementedError('backend must not be "cake", whose weights have a layout of their own')
    for name, rank in (
        ("input", 2),
        ("token_selected_experts", 2),
        ("fc1_expert_weights", 3),
        ("fc2_expert_weights", 3),
    ):
        framework_of(arguments[name], name)
        check_rank(name, arguments[name], rank)
    check_choice("ep_rank", ep_rank, range(ep_size))
    check_choice("output_dtype", dtype_name(output_dtype), ("float16", "bfloat16"))
    check_choice("the dtype of token_selected_experts", dtype_name(token_selected_experts.dtype), ("int32", "int64"))
    routing = len(input), token_selected_experts.shape[1]
    for name in ("token_selected_experts", "token_final_scales"):
        if arguments[name] is not None and tuple(arguments[name].shape) != routing:
            raise ValueError(f"{name} has shape {tuple(arguments[name].shape)} but must have shape {routing}")

    mode = _mode_of(input, fc1_expert_weights, use_deepseek_fp8_block_scale, use_mxfp8_act_scaling)
    rows, _, roles, encode = _MODES[mode]
    if len(quant_scales := quant_scales or ()) != len(roles.split()):
        raise ValueError(f"quant_scales holds {len(quant_scales)} tensors but {mode} experts need {len(roles.split())}")
    if encode is _to_fp8:
        check_choice("the dtype of input", dtype_name(input.dtype), ("float8_e4m3fn",))
    projections = (
        _projection(mode, 1, fc1_expert_weights, fc1_expert_biases, quant_scales),
        _projection(mode, 2, fc2_expert_weights, None if tp_rank else fc2_expert_biases, quant_scales),
    )

    settings = {
        name: arguments[name] for *_, names in _ACTIVATIONS.values() for name in names if arguments[name] is not None
    }
    if activation_type == ActivationType.Swiglu and settings:
        activation_type = ActivationType.SwigluBias
    function, parts, known_settings = choose("activation_type", activation_type, _ACTIVATIONS)
    if spare := settings.keys() - known_settings:
        raise ValueError(f"{min(spare)} is given but {ActivationType(activation_type).name} has no such setting")

    shape, experts = (len(input), fc2_expert_weights.shape[1]), len(fc1_expert_weights)
    if output is None:
        output = framework_of(input, "input").empty(input, shape, output_dtype)
    elif output.shape != shape or dtype_name(output.dtype) != dtype_name(output_dtype):
        raise ValueError(f"output is {output.dtype} {tuple(output.shape)} but must be {output_dtype} {shape}")
    scales = _linear_scales(rows, input, input_sf, swizzled_input_sf)
    indices = token_selected_experts.long() - ep_rank * experts if ep_rank else token_selected_experts
    is_fused = activation_type in _FUSED_ACTIVATIONS and takes_counts(*routing, experts)
    if is_fused and _is_one_call(mode, *projections, parts):
        return [_run_in_one_call(mode, input, indices, token_final_scales, projections, activation_type, output)]
    result = _run_experts(
        (input, scales),
        indices.long(),
        token_final_scales,
        projections,
        lambda hidden, **values: function(*hidden.chunk(parts, -1), **values),
        settings,
        encode and partial(encode, recipe=nvfp4_4over6),
        output_dtype,
    )
    return [output.copy_(result)]
