"""FlashInfer's whole layer of experts: its arguments, and the quantisation scheme that they name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from math import prod
from typing import Any, NamedTuple

from scalemm._arrays import DType, Tensor, dtype_name, framework_of
from scalemm._checks import ceil_div, check_choice, check_rank, choose
from scalemm._formats import FORMATS
from scalemm._forms import F32, FP4, FP8, HALVES, Gemm, Grouping, Operand, ScaleLayout, ScaleRule, Type
from scalemm._scale_notes import check_layout
from scalemm._tracing import traceable
from scalemm.peers._flashinfer.blockscaled import MX_SCALES, NV_SCALES, tiled
from scalemm.peers._flashinfer.calls import as_f32, refuse
from scalemm.peers._flashinfer.layouts import block_scale_deinterleave, block_scale_interleave
from scalemm.peers._flashinfer.moe_call import is_one_call, run_in_one_call
from scalemm.peers._flashinfer.moe_steps import ACTIVATIONS, ActivationType, Projection, run_in_steps
from scalemm.peers._flashinfer.quantizers import fp4_quantize, mxfp8_quantize
from scalemm.peers._flashinfer.recipes import FROM_ENVIRONMENT, NVFP44Over6Config, Recipe, recipe_of
from scalemm.peers._flashinfer.tiles import checked_tiles

__all__ = [
    "ActivationType",
    "cutlass_fused_moe",
    "cutlass_fused_moe_workspace_size",
    "interleave_moe_scales_for_sm90_mixed_gemm",
    "interleave_moe_weights_for_sm90_mixed_gemm",
]


_Encoder = Callable[..., tuple[Tensor, Tensor | None]]


def _to_fp8(rows: Tensor, recipe: Any) -> tuple[Tensor, None]:
    return rows.clamp(-448, 448).to(import_module("torch").float8_e4m3fn), None


def _to_mxfp8(rows: Tensor, recipe: Any) -> tuple[Tensor, Tensor]:
    data, scales = mxfp8_quantize(rows, False)
    return data, scales.view(len(rows), rows.shape[-1] // 32)


def _to_nvfp4(rows: Tensor, recipe: Any) -> tuple[Tensor, Tensor]:
    return fp4_quantize(rows, is_sf_swizzled_layout=False, nvfp4_4over6=recipe)


class _Mode(NamedTuple):
    rows: str | None
    weights: str | None
    quant_scales: str = ""
    """Which field of which `Projection` each of `quant_scales` is."""


_MODES = {
    "16-bit": _Mode(None, None),
    "16-bit by MXFP4": _Mode(None, "mxfp4", "scales1 scales2"),
    "FP8": _Mode("fp8", "fp8", "alpha1 factor2 alpha2 unused"),
    "block-scaled FP8": _Mode("fp8_1x128", "fp8_128x128", "scales1 scales2"),
    "MXFP8": _Mode("mxfp8", "mxfp8", "scales1 alpha1 scales2 alpha2"),
    "MXFP8 by MXFP4": _Mode("mxfp8", "mxfp4", "scales1 alpha1 scales2 alpha2"),
    "FP8 by MXFP4": _Mode("fp8", "mxfp4", "scales1 alpha1 factor2 scales2 alpha2"),
    "NVFP4": _Mode("nvfp4", "nvfp4", "factor1 scales1 alpha1 factor2 scales2 alpha2"),
}
_ENCODERS: dict[str | None, _Encoder] = {"fp8": _to_fp8, "mxfp8": _to_mxfp8, "nvfp4": _to_nvfp4}
_OPERANDS = {
    None: Operand("", HALVES),
    "fp8": Operand("", FP8),
    "fp8_1x128": Operand("", HALVES, block_rows=1, block_k=128, cast_type=Type.E4M3, scale_rule=ScaleRule.AMAX),
    "fp8_128x128": Operand("", FP8, "", F32, 128, 128),
    "mxfp8": tiled("", FP8, "", MX_SCALES, 32),
    "mxfp4": tiled("", FP4, "", MX_SCALES, 32),
    "nvfp4": tiled("", FP4, "", NV_SCALES, 16),
}


def _mode_of(input: Tensor, weights: Tensor, has_blocks: bool, has_mx_rows: bool, is_weight_only: bool) -> str:
    if is_weight_only:
        return "16-bit by MXFP4"
    if dtype_name(weights.dtype) in ("int64", "uint8", "float4_e2m1fn_x2"):
        if has_mx_rows:
            return "MXFP8 by MXFP4"
        return "FP8 by MXFP4" if dtype_name(input.dtype) == "float8_e4m3fn" else "NVFP4"
    if weights.itemsize > 1:
        return "16-bit"
    return "block-scaled FP8" if has_blocks else "MXFP8" if has_mx_rows else "FP8"


@cache
def _form(mode: str, number: int) -> Gemm:
    rows, weights = (_OPERANDS[format] for format in _MODES[mode][:2])
    return Gemm(
        replace(rows, name="input", scale_name="input_sf", scale_layout=ScaleLayout.STRIDED),
        replace(weights, name=f"fc{number}_expert_weights", scale_name=f"fc{number}'s quant_scales"),
        Grouping.OFFSETS,
    )


def _projection(
    mode: str, number: int, weights: Tensor, bias: Tensor | None, quant_scales: Sequence[Tensor]
) -> Projection:
    form, format = _form(mode, number), _MODES[mode].weights
    framework, name = framework_of(weights, form.b.name), form.b.scale_name
    roles = zip(_MODES[mode].quant_scales.split(), quant_scales, strict=True)
    parts = {role[:-1]: tensor for role, tensor in roles if role[-1] == str(number)}
    for role in parts.keys() - {"scales"}:
        framework_of(parts[role], f"the {role} among {name}")
        parts[role] = as_f32(name, parts[role].reshape(-1).contiguous(), weights)
        check_choice(f"the size of the {role} among {name}", len(parts[role]), (1, len(weights)))
    if mode == "16-bit by MXFP4" and getattr(parts["scales"], "ndim", 0) != _INTERLEAVED_RANK:
        raise ValueError(
            f"with use_w4_group_scaling, {name} and {form.b.name} must come from scalemm's own "
            "interleave_moe_scales_for_sm90_mixed_gemm and interleave_moe_weights_for_sm90_mixed_gemm"
        )
    if form.b.types == FP4:
        weights = framework.view(weights, "uint8")
    if format is not None and (spec := FORMATS[format]).has_tiled_scales:
        experts, rows, columns = weights.shape
        shape = experts, *spec.stored_scales_shape(rows, columns * spec.elements_per_byte)
        tiles = checked_tiles(form.b, weights, framework.view(parts["scales"], "uint8")).reshape(-1)
        if len(tiles) < prod(shape):
            raise ValueError(f"{name} holds {len(tiles)} bytes of scales but the 128x4 layout needs {prod(shape)}")
        parts["scales"] = tiles[: prod(shape)].view(shape)
    elif format == "fp8_128x128":
        framework_of(parts["scales"], name)
        grid = (len(weights), *FORMATS[format].scale_grid(*weights.shape[1:]))
        check_choice(f"the shape of {name}", tuple(parts["scales"].shape), (grid,))
    return Projection(form, format, weights, bias, **parts)


def _input_scales(rows: Operand, input: Tensor, input_sf: Tensor | None, is_tiled: bool, wants_tiles: bool) -> Tensor:
    if (input_sf is None) == (input.itemsize == 1 and rows.scale_types.allowed != 0):
        raise ValueError("input_sf must be given for an NVFP4 or MXFP8 input, and for no other")
    if input_sf is None:
        return None
    shape = len(input), input.shape[1] * (2 if rows.types == FP4 else 1) // rows.block_k
    scales = framework_of(input_sf, "input_sf").view(input_sf, "uint8")
    if is_tiled:
        tiles = checked_tiles(replace(rows, scale_layout=ScaleLayout.TILED_128X4), input, scales)
        return tiles if wants_tiles else block_scale_deinterleave(tiles, shape)
    check_layout("input_sf", scales, "linear")
    check_choice("the size of input_sf", scales.numel(), (prod(shape),))
    return block_scale_interleave(scales.reshape(shape)) if wants_tiles else scales.reshape(shape)


_LEFT_OUT = dict.fromkeys(("use_packed_weights", "use_wfp4afp8_humming", "min_latency_mode"), False)
_INTERLEAVED_RANK = 6
"""No scales of FlashInfer's have it, so weights in its layout, which the shape does not show, are never taken."""


def interleave_moe_weights_for_sm90_mixed_gemm(weight: Tensor, quant_type: str = "fp4") -> Tensor:
    """MXFP4 experts (E, N, K/2) for `use_w4_group_scaling`. The kernels read them as they are."""
    framework_of(weight, "weight")
    check_rank("weight", weight, 3)
    if quant_type != "fp4":
        raise NotImplementedError(f'quant_type is {quant_type!r} but must be "fp4": scalemm.moe takes other formats')
    return weight


def interleave_moe_scales_for_sm90_mixed_gemm(scales: Tensor, group_size: int = 32) -> Tensor:
    """The e8m0 scales (E, N, K/32) of such experts, in 128x4 tiles."""
    framework_of(scales, "scales")
    check_rank("scales", scales, 3)
    if group_size != 32 or scales.itemsize != 1:
        raise NotImplementedError("group_size must be 32, and scales one byte each: scalemm.moe takes other formats")
    experts, rows, blocks = scales.shape
    return block_scale_interleave(scales).reshape(experts, ceil_div(rows, 128), ceil_div(blocks, 4), 32, 4, 4)


def cutlass_fused_moe_workspace_size(
    max_num_tokens: int, hidden_size: int, intermediate_size: int, num_experts_total: int, top_k: int, **hints: object
) -> int:
    """The least that FlashInfer aligns a buffer to. `workspace_buffer` is a hint: calls use PyTorch's allocator."""
    return 128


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

    mode = _mode_of(
        input, fc1_expert_weights, use_deepseek_fp8_block_scale, use_mxfp8_act_scaling, use_w4_group_scaling
    )
    format, _, roles = _MODES[mode]
    if len(quant_scales := quant_scales or ()) != len(roles.split()):
        raise ValueError(f"quant_scales holds {len(quant_scales)} tensors but {mode} experts need {len(roles.split())}")
    if format == "fp8":
        check_choice("the dtype of input", dtype_name(input.dtype), ("float8_e4m3fn",))
    first = _projection(mode, 1, fc1_expert_weights, fc1_expert_biases, quant_scales)
    second = _projection(mode, 2, fc2_expert_weights, None if tp_rank else fc2_expert_biases, quant_scales)
    if input.itemsize == 1:
        first = first._replace(factor=None)  # It was applied when the input was quantised.

    settings = {
        name: arguments[name] for *_, names in ACTIVATIONS.values() for name in names if arguments[name] is not None
    }
    if activation_type == ActivationType.Swiglu and settings:
        activation_type = ActivationType.SwigluBias
    function, parts, known_settings = choose("activation_type", activation_type, ACTIVATIONS)
    if spare := settings.keys() - known_settings:
        raise ValueError(f"{min(spare)} is given but {ActivationType(activation_type).name} has no such setting")

    shape, experts = (len(input), fc2_expert_weights.shape[1]), len(fc1_expert_weights)
    if output is None:
        output = framework_of(input, "input").empty(input, shape, output_dtype)
    elif output.shape != shape or dtype_name(output.dtype) != dtype_name(output_dtype):
        raise ValueError(f"output is {output.dtype} {tuple(output.shape)} but must be {output_dtype} {shape}")
    indices = token_selected_experts.long() - ep_rank * experts if ep_rank else token_selected_experts
    is_fused = is_one_call(activation_type, indices, first, second)
    is_fused = is_fused and (format != "nvfp4" or recipe_of(nvfp4_4over6) == Recipe())
    scales = _input_scales(first.form.a, input, input_sf, swizzled_input_sf, is_fused)
    if is_fused:
        weights = output.new_ones(routing) if token_final_scales is None else token_final_scales.float()
        return [run_in_one_call(format, input, scales, indices, weights, first, second, activation_type, output)]
    result = run_in_steps(
        (input, scales),
        indices.long(),
        token_final_scales,
        (first, second),
        lambda hidden, **values: function(*hidden.chunk(parts, -1), **values),
        settings,
        partial(_ENCODERS[format], recipe=nvfp4_4over6) if format in _ENCODERS else None,
        output_dtype,
    )
    return [output.copy_(result)]
