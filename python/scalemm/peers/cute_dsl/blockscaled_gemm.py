"""Stands in for `flashinfer.cute_dsl.blockscaled_gemm`."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from scalemm._arrays import DType, Tensor, dtype_name
from scalemm._checks import ceil_div, check_choice
from scalemm._forms import TYPE_NAMES, Type, type_named
from scalemm.peers._flashinfer.blockscaled import grouped_gemm_nt_masked, masked_form, six_axis_view
from scalemm.peers._flashinfer.layouts import block_scale_interleave

__all__ = ["Sm100BlockScaledPersistentDenseGemmKernel", "create_scale_factor_tensor", "grouped_gemm_nt_masked"]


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
            masked_form(ab_dtype, sf_dtype, c_dtype, sf_vec_size, None, tuple(mma_tiler_mn), tuple(cluster_shape_mn))
        except ValueError:
            return False
        if dtype_name(ab_dtype) == "float4_e2m1fn" and (a_major != "k" or b_major != "k" or k % 2):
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
    scale_dtype = getattr(torch, TYPE_NAMES[type_named("dtype", dtype, Type.E4M3, Type.E8M0)])
    check_choice("sf_vec_size", sf_vec_size, (16, 32))
    blocks = ceil_div(k, sf_vec_size)
    values = torch.randint(1, 3, (l, mn, blocks), device=device).float()
    scales = six_axis_view(block_scale_interleave(values.to(scale_dtype)), l, mn, blocks)
    return values.repeat_interleave(sf_vec_size, 2)[..., :k].permute(1, 2, 0), scales, scales
