"""FlashInfer's gated activations, alone and before a quantiser.

Alone they are made of PyTorch's operations. Before a quantiser they are part of its kernel, where that takes them.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

from scalemm._arrays import Tensor, dtype_name, framework_of
from scalemm._forms import Activation, Type
from scalemm._tracing import traceable
from scalemm.peers._flashinfer.quantizers import (
    fp4_quantize,
    mxfp8_grouped_quantize,
    quantize_masked,
    quantize_to,
    scaled_fp4_grouped_quantize,
)
from scalemm.peers._flashinfer.recipes import FROM_ENVIRONMENT, NVFP44Over6Config, Recipe, recipe_of
from scalemm.peers._flashinfer.schemes import Scheme, layout_of

__all__ = [
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "silu_and_mul",
    "silu_and_mul_mxfp8_experts_quantize",
    "silu_and_mul_nvfp4_quantize",
    "silu_and_mul_scaled_nvfp4_experts_quantize",
]


def _gated(name: str, function: str, **settings: str) -> Callable[..., Tensor]:
    def activation(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
        framework_of(input, "input")
        if input.ndim == 0 or input.shape[-1] % 2:
            raise ValueError(f"input has shape {tuple(input.shape)} but its last axis must be the gate, then as many")
        torch = import_module("torch")
        gate, up = input.chunk(2, -1)
        if out is None:
            out = input.new_empty(gate.shape)
        elif out.shape != gate.shape:
            raise ValueError(f"out has shape {tuple(out.shape)} but must have shape {tuple(gate.shape)}")
        return out.copy_(getattr(torch.nn.functional, function)(gate.float(), **settings) * up)

    activation.__name__ = activation.__qualname__ = f"{name}_and_mul"
    activation.__doc__ = f"`{name}` of the first half of the last axis, times the second half, rounded once."
    return traceable(activation)


silu_and_mul = _gated("silu", "silu")
gelu_and_mul = _gated("gelu", "gelu")
gelu_tanh_and_mul = _gated("gelu_tanh", "gelu", approximate="tanh")


def _is_fused(name: str, x: Tensor, k_step: int, nvfp4_4over6: NVFP44Over6Config | None = None) -> bool:
    """Whether the quantiser can apply the activation. It needs 16-bit halves that are multiples of `k_step` wide."""
    framework_of(x, name)
    has_whole_steps = x.ndim > 0 and x.shape[-1] % (2 * k_step) == 0
    return has_whole_steps and dtype_name(x.dtype) in ("bfloat16", "float16") and recipe_of(nvfp4_4over6) == Recipe()


@traceable
def silu_and_mul_nvfp4_quantize(
    input: Tensor,
    global_scale: Tensor,
    sf_vec_size: int = 16,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    enable_pdl: bool | None = None,
    nvfp4_4over6: NVFP44Over6Config | None = FROM_ENVIRONMENT,
) -> tuple[Tensor, Tensor]:
    """`fp4_quantize` of `silu_and_mul(input)`."""
    layout = is_sf_swizzled_layout, is_sf_8x4_layout
    if _is_fused("input", input, 16, nvfp4_4over6):
        scheme = Scheme(Type.E2M1, Type.E4M3, sf_vec_size, layout_of(*layout), activation=Activation.SWIGLU)
        return quantize_to(scheme, ("input", "global_scale"), input, global_scale)
    return fp4_quantize(silu_and_mul(input), global_scale, sf_vec_size, False, *layout, nvfp4_4over6=nvfp4_4over6)


@traceable
def silu_and_mul_scaled_nvfp4_experts_quantize(
    a: Tensor, mask: Tensor, a_global_sf: Tensor, nvfp4_4over6: NVFP44Over6Config | None = FROM_ENVIRONMENT
) -> tuple[Tensor, Tensor]:
    """`scaled_fp4_grouped_quantize` of `silu_and_mul(a)`."""
    if _is_fused("a", a, 16, nvfp4_4over6):
        return quantize_masked(Scheme(Type.E2M1, Type.E4M3, 16, activation=Activation.SWIGLU), a, mask, a_global_sf)
    return scaled_fp4_grouped_quantize(silu_and_mul(a), mask, a_global_sf, nvfp4_4over6)


@traceable
def silu_and_mul_mxfp8_experts_quantize(
    a: Tensor, mask: Tensor, *, enable_pdl: bool | None = None
) -> tuple[Tensor, Tensor]:
    """`mxfp8_grouped_quantize` of `silu_and_mul(a)`."""
    if _is_fused("a", a, 128):  # Any other K is padded to that.
        return quantize_masked(Scheme(Type.E4M3, Type.E8M0, 32, activation=Activation.SWIGLU), a, mask)
    return mxfp8_grouped_quantize(silu_and_mul(a), mask)
