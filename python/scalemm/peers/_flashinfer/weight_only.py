"""FlashInfer's product of 16-bit inputs and NVFP4 weights, which are packed once where the device gains by it.

Callers keep a prepared weight in parameters and buffers, so it must be plain tensors. A packed one is its bytes, scales
included, and a label in place of the scales: a tensor with no elements, whose shape says what the bytes do not. The
host can read a shape without waiting for the device, and every copy, trace and file keeps it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from scalemm._arrays import DType, Tensor, as_tensor, framework_of, half_dtype_of
from scalemm._checks import check_choice, check_rank
from scalemm._forms import FP4, HALVES, Gemm, Operand, Packed, Type
from scalemm._library import library
from scalemm._prepacked import packed, purpose_of
from scalemm._quantized import Quantized
from scalemm.peers._flashinfer.blockscaled import NV_SCALES, tiled
from scalemm.peers._flashinfer.calls import product
from scalemm.peers._flashinfer.tiles import checked_tiles
from scalemm.peers._fp4 import with_k_fastest

__all__ = ["mm_bf16_fp4", "prepare_bf16_fp4_weights"]

_PLAIN = Gemm(Operand("a", HALVES), tiled("b", FP4, "b_descale", NV_SCALES, 16))


@cache
def _release() -> int:
    """The library's version as one number. A layout holds within a release."""
    major, minor, patch = map(int, str(library().version()).split("."))
    return (major * 100 + minor) * 100 + patch


def _is_label(b_descale: Tensor) -> bool:
    return getattr(b_descale, "ndim", 0) == 5 and b_descale.shape[1] == 0


@cache
def _packed_form(code: int, _: int, release: int, n: int, k: int) -> Gemm:
    """It takes the shape of a label."""
    if release != _release():
        raise ValueError(
            "b and b_descale were prepared by another version of scalemm, in a layout that is private to it: "
            "call prepare_bf16_fp4_weights again on the quantised weights, and store only those"
        )
    return replace(_PLAIN, b=replace(_PLAIN.b, packing=Packed(code, n, k, Type.E4M3)))


def prepare_bf16_fp4_weights(
    b: Tensor, b_descale: Tensor, alpha: Tensor | None = None, *, backend: str = "auto", block_size: int = 16
) -> tuple[Tensor, Tensor, Tensor | None]:
    """What `mm_bf16_fp4` multiplies fastest, for the results of `nvfp4_quantize`. It waits for the device.

    The layout is private to this version of scalemm, so store the arguments and not the result. With
    `backend="cute-dsl-native"` they are the same, as in FlashInfer.
    """
    check_choice("block_size", block_size, (16,))
    framework = framework_of(b, "b")
    if _is_label(b_descale):
        raise ValueError("b and b_descale are already prepared, but must be as nvfp4_quantize gives them")
    check_rank("b", b, 2)
    b = with_k_fastest(b, -1)
    can_pack = hasattr(b, "new_empty") and framework.has_values(b) and not framework.is_capturing(b)
    if can_pack and backend != "cute-dsl-native":
        weight = packed(Quantized("nvfp4", b, checked_tiles(_PLAIN.b, b, b_descale)), purpose_of(None, None))
        if weight is not None and weight._packing is not None:
            return weight._memory, weight._memory.new_empty(weight._packing[0], 0, _release(), *weight.shape), alpha
    return b, b_descale, alpha


@product
def mm_bf16_fp4(
    a: Tensor,
    b: Tensor,
    b_descale: Tensor,
    alpha: Tensor | float | None = None,
    *,
    backend: str = "auto",
    out_dtype: DType | None = None,
    out: Tensor | None = None,
    block_size: int = 16,
    enable_pdl: bool = True,
    skip_check: bool = False,
) -> Tensor:
    """`alpha * a @ b.T` for 16-bit `a` (M, K), by default in `a`'s dtype.

    `b` and `b_descale` come from `prepare_bf16_fp4_weights`, or are NVFP4 elements (N, K/2) and their 128x4 scales.
    """
    check_choice("block_size", block_size, (16,))
    if out is None and out_dtype is None:
        out_dtype = half_dtype_of(a)
    if _is_label(b_descale):
        return _packed_form(*map(int, b_descale.shape)).run(out, out_dtype, a, b, None, None, None, as_tensor(alpha, a))
    if getattr(b, "ndim", 2) == 1:
        raise ValueError("b is packed, so b_descale must be the one that prepare_bf16_fp4_weights returned with it")
    scales = checked_tiles(_PLAIN.b, b, b_descale)
    return _PLAIN.run(out, out_dtype, a, with_k_fastest(b, -1), None, scales, None, as_tensor(alpha, a))
