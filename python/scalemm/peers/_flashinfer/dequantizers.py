"""The inverses of FlashInfer's quantisers. Those that it has give their result on the CPU, as it does."""

from __future__ import annotations

from importlib import import_module
from math import prod

from scalemm._arrays import DType, New, Tensor, framework_of
from scalemm._checks import choose
from scalemm._forms import TYPE_NAMES, GlobalScale, Type, type_named
from scalemm._tracing import traceable
from scalemm.peers._flashinfer.calls import as_f32
from scalemm.peers._flashinfer.schemes import Scheme, SfLayout, form_of, layout_of
from scalemm.peers._flashinfer.tiles import checked_tiles

__all__ = [
    "e2m1_and_ufp8sf_scale_to_float",
    "mxfp4_dequantize",
    "mxfp4_dequantize_host",
    "mxfp8_dequantize",
    "mxfp8_dequantize_host",
    "nvfp4_dequantize",
]


def _dequantize(
    scheme: Scheme,
    names: tuple[str, str, str],
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor | None = None,
    dtype: DType = "float32",
) -> Tensor:
    framework = framework_of(data, names[0])
    kind = type_named("dtype", dtype, Type.F32, Type.F16, Type.BF16)
    *leading, k = data.shape
    k *= 2 if scheme.element == Type.E2M1 else 1
    shape = scheme.scales_shape(prod(leading), k)
    if scheme.layout == SfLayout.layout_linear and prod(getattr(scales, "shape", (-1,))) == prod(shape):
        scales = scales.reshape(shape)
    form = form_of(scheme, ("the result", *names), inverse=True)
    operand = data, checked_tiles(form.quantized, data, scales), as_f32(names[2], global_scale, data)
    return framework.call(form, data, (New((*leading, k), TYPE_NAMES[kind]), *operand))[0]


def _on_the_host(values: Tensor) -> Tensor:
    """A CUDA graph cannot hold the copy, so while one is captured the values stay where they are."""
    if getattr(values, "is_cuda", False) and not import_module("torch").cuda.is_current_stream_capturing():
        return values.cpu()
    return values


@traceable
def nvfp4_dequantize(
    a_fp4: Tensor,
    a_sf: Tensor,
    a_global_sf: Tensor | None,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    *,
    dtype: DType = "float32",
) -> Tensor:
    """The inverse of `nvfp4_quantize`."""
    scheme = Scheme(Type.E2M1, Type.E4M3, 16, sfLayout, do_shuffle)
    return _dequantize(scheme, ("a_fp4", "a_sf", "a_global_sf"), a_fp4, a_sf, a_global_sf, dtype)


@traceable
def mxfp4_dequantize(
    a_fp4: Tensor,
    a_sf: Tensor,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    *,
    dtype: DType = "float32",
    to_host: bool = True,
) -> Tensor:
    """The inverse of `mxfp4_quantize`. The result is on the CPU, unless `to_host` is False."""
    values = _dequantize(Scheme(Type.E2M1, Type.E8M0, 32, sfLayout), ("a_fp4", "a_sf", ""), a_fp4, a_sf, None, dtype)
    return _on_the_host(values) if to_host else values


@traceable
def mxfp8_dequantize(
    input: Tensor,
    scale_tensor: Tensor,
    is_sf_swizzled_layout: bool = True,
    sf_swizzle_layout: SfLayout | None = None,
    *,
    dtype: DType = "float32",
) -> Tensor:
    """The inverse of `mxfp8_quantize`."""
    scheme = Scheme(Type.E4M3, Type.E8M0, 32, layout_of(is_sf_swizzled_layout, False, sf_swizzle_layout))
    return _dequantize(scheme, ("input", "scale_tensor", ""), input, scale_tensor, None, dtype)


@traceable
def e2m1_and_ufp8sf_scale_to_float(
    e2m1_tensor: Tensor,
    ufp8_scale_tensor: Tensor,
    global_scale_tensor: Tensor | None = None,
    sf_vec_size: int = 16,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
) -> Tensor:
    """FP4 values as f32. `ufp8_type` is 1 for e4m3 scales, which the global scale multiplies, and 0 for e8m0."""
    scale = choose("ufp8_type", ufp8_type, {0: Type.E8M0, 1: Type.E4M3})
    layout = layout_of(is_sf_swizzled_layout, is_sf_8x4_layout)
    scheme = Scheme(Type.E2M1, scale, sf_vec_size, layout, global_scale=GlobalScale.MULTIPLIES)
    names = "e2m1_tensor", "ufp8_scale_tensor", "global_scale_tensor"
    global_scale = global_scale_tensor if scale == Type.E4M3 else None
    return _on_the_host(_dequantize(scheme, names, e2m1_tensor, ufp8_scale_tensor, global_scale))


@traceable
def mxfp4_dequantize_host(weight: Tensor, scale: Tensor, group_size: int = 32) -> Tensor:
    """MXFP4 values as f32, from linear scales."""
    scheme = Scheme(Type.E2M1, Type.E8M0, group_size, SfLayout.layout_linear)
    return _on_the_host(_dequantize(scheme, ("weight", "scale", ""), weight, scale))


@traceable
def mxfp8_dequantize_host(
    input: Tensor, scale_tensor: Tensor, is_sf_swizzled_layout: bool = True, sf_swizzle_layout: SfLayout | None = None
) -> Tensor:
    """`mxfp8_dequantize` of e4m3 elements, which may be held as uint8."""
    framework = framework_of(input, "input")
    elements = framework.view(input, "float8_e4m3fn") if "int8" in str(input.dtype) else input
    return _on_the_host(mxfp8_dequantize(elements, scale_tensor, is_sf_swizzled_layout, sf_swizzle_layout))
