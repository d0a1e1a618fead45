"""FlashInfer's masked grouped GEMM, whose tensors have their group axis last. Nothing here needs CuTe."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from scalemm._arrays import DType, Tensor, as_tensor, dtype_name
from scalemm._checks import ceil_div, check_choice, check_count, unpack_pair
from scalemm._forms import TYPE_NAMES, Axes, Gemm, Grouping, Type, Types, type_named
from scalemm.peers._flashinfer.blockscaled import run_tiled, tiled
from scalemm.peers._flashinfer.calls import product, refuse
from scalemm.peers._flashinfer.layouts import block_scale_interleave, six_axis_view

__all__ = ["Sm100BlockScaledPersistentDenseGemmKernel", "create_scale_factor_tensor", "grouped_gemm_nt_masked"]

CUTLASS_NAMES = {name: name.replace("_", "").upper().replace("FLOAT", "Float") for name in TYPE_NAMES.values()}
"""The class of CuTe's for each dtype."""

_BLOCKS = {
    (Type.E2M1, Type.E4M3): (16,),
    (Type.E2M1, Type.E8M0): (16, 32),
    (Type.E4M3, Type.E8M0): (32,),
    (Type.E5M2, Type.E8M0): (32,),
}
_FUSED_STEPS = {
    **dict.fromkeys(("topk_weights", "idx_src_info", "rank_src_info", "out_ptrs", "dst_signals")),
    **dict.fromkeys(("barrier_flag_local", "barrier_flag_multicast", "activation_type", "alpha_up")),
    **dict.fromkeys(("a_per_token_scale", "out_scale", "out_global_scale")),
    "num_ranks": 0,
    "is_combine_fusion": False,
    "is_swap_ab": False,
}
# Hints, and settings that only a fused step reads.
_IDLE_KEYWORDS = ("mma_tiler_mn", "cluster_shape_mn", "swiglu_alpha", "swiglu_beta", "swiglu_limit", "nvfp4_4over6")


def _type_of(name: str, dtype: DType, *choices: Type) -> Type:
    spelled = dtype_name(dtype)
    return type_named(name, next((ours for ours, cute in CUTLASS_NAMES.items() if cute == spelled), dtype), *choices)


@cache
def _form(ab_dtype: DType, sf_dtype: DType, c_dtype: DType, sf_vec_size: int, sm_count: int | None) -> Gemm:
    element = _type_of("ab_dtype", ab_dtype, Type.E2M1, Type.E4M3, Type.E5M2)
    scale = _type_of("sf_dtype", sf_dtype, Type.E4M3, Type.E8M0)
    output = _type_of("c_dtype", c_dtype, Type.F16, Type.BF16, Type.F32, Type.E4M3, Type.E5M2)
    if sf_vec_size not in _BLOCKS.get((element, scale), ()):
        raise ValueError(
            f"ab_dtype {ab_dtype!r}, sf_dtype {sf_dtype!r} and sf_vec_size {sf_vec_size!r} do not go together: FP4 "
            "takes e4m3 scales for 16 elements or e8m0 scales for 16 or 32, and FP8 takes e8m0 scales for 32"
        )
    if sm_count is not None:
        check_count("sm_count", sm_count)
    types, scale_types = Types.or_bytes(element, recast=True), Types.or_bytes(scale, recast=True)
    a, b = (
        replace(tiled(f"{side}[0]", types, f"{side}[1]", scale_types, sf_vec_size), axes=Axes.GROUPS_LAST)
        for side in ("lhs", "rhs")
    )
    out_types = Types.or_bytes(output, recast=True) if output in (Type.E4M3, Type.E5M2) else Types.of(output)
    return Gemm(a, b, Grouping.MASKED, "masked_m", "out", out_types, Axes.GROUPS_LAST, sm_limit=sm_count or 0)


@product
def grouped_gemm_nt_masked(
    lhs: Sequence[Tensor],
    rhs: Sequence[Tensor],
    out: Tensor,
    masked_m: Tensor,
    *,
    ab_dtype: str,
    sf_dtype: str,
    c_dtype: str,
    sf_vec_size: int,
    sm_count: int | None = None,
    alpha: Tensor | None = None,
    alpha_dtype: str | None = None,
    **kwargs: object,
) -> Tensor:
    """Sets `out[i, :, g]` to `alpha[g] * A[i, :, g] @ B[:, :, g].T` for each `i < masked_m[g]`, and returns `out`.

    `lhs` is (A, its scales) and `rhs` is (B, its scales). The group axis is last in every shape, and each group's
    scales are one 128x4 buffer. The dtype names say what the bytes of any one-byte tensor mean.
    """
    if kwargs:
        for name in kwargs:
            if name not in _FUSED_STEPS and name not in _IDLE_KEYWORDS:
                raise ValueError(f"{name} is not an argument of grouped_gemm_nt_masked")
        refuse("scalemm fuses no signalling, combining or activation into this call", kwargs, _FUSED_STEPS)
    form = _form(ab_dtype, sf_dtype, c_dtype, sf_vec_size, sm_count)
    (a, a_scales), (b, b_scales) = unpack_pair("lhs", lhs), unpack_pair("rhs", rhs)
    if out is None:
        raise ValueError("out is None but must be a tensor")
    alpha = as_tensor(alpha, a)
    if alpha is not None and alpha_dtype is not None and dtype_name(alpha.dtype) != dtype_name(alpha_dtype):
        raise ValueError(f"alpha_dtype is {alpha_dtype!r} but must be the dtype of alpha, {alpha.dtype}")
    return run_tiled(form, out, None, a, b, a_scales, b_scales, masked_m, alpha)


class Sm100BlockScaledPersistentDenseGemmKernel:
    """The name under which callers ask whether `grouped_gemm_nt_masked` takes a problem."""

    @staticmethod
    def can_implement(
        ab_dtype: DType,
        sf_dtype: DType,
        sf_vec_size: int,
        c_dtype: DType,
        mma_tiler_mn: Sequence[int],
        cluster_shape_mn: Sequence[int],
        m: int,
        n: int,
        k: int,
        l: int,  # noqa: E741 - FlashInfer's name.
        a_major: str,
        b_major: str,
        c_major: str,
    ) -> bool:
        try:
            _form(ab_dtype, sf_dtype, c_dtype, sf_vec_size, None)
        except ValueError:
            return False
        if _type_of("ab_dtype", ab_dtype, *TYPE_NAMES) == Type.E2M1 and (a_major != "k" or b_major != "k" or k % 2):
            return False
        known_majors = a_major in ("k", "m") and b_major in ("k", "n") and c_major in ("m", "n")
        return known_majors and all(0 <= size < 2**31 for size in (m, n, k, l))


def create_scale_factor_tensor(
    l: int,  # noqa: E741 - FlashInfer's name.
    mn: int,
    k: int,
    sf_vec_size: int,
    dtype: DType,
    device: Any = "cuda",
) -> tuple[Tensor, Tensor, Tensor]:
    """Random scales of 1 and 2 for tests of `grouped_gemm_nt_masked`.

    Returns each element's scale as f32 (mn, k, l), then twice the six-axis tensor that the GEMM takes.
    """
    torch = import_module("torch")
    scale_dtype = getattr(torch, TYPE_NAMES[_type_of("dtype", dtype, Type.E4M3, Type.E8M0)])
    check_choice("sf_vec_size", sf_vec_size, (16, 32))
    blocks = ceil_div(k, sf_vec_size)
    values = torch.randint(1, 3, (l, mn, blocks), device=device).float()
    scales = six_axis_view(block_scale_interleave(values.to(scale_dtype)), l, mn, blocks)
    return values.repeat_interleave(sf_vec_size, 2)[..., :k].permute(1, 2, 0), scales, scales
