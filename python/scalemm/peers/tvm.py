"""The grouped FP8 GEMM as a TVM module, in place of `tvm.relax.backend.cuda.flashinfer.gen_grouped_gemm_module`."""

from __future__ import annotations

from typing import Any, overload

from scalemm._checks import check_choice, choose
from scalemm._forms import Type, type_named
from scalemm._library import library_path, load_module

__all__ = ["gen_grouped_gemm_module", "library_path"]

_PRESETS = {(1, "MN"): "ffi", (1, "K"): "tvm_k", (128, "MN"): "tvm_128_mn", (128, "K"): "tvm_128_k"}


def _with_settings(
    dtype_a: str,
    dtype_b: str,
    dtype_out: str,
    scale_granularity_m: int,
    scale_granularity_n: int,
    scale_granularity_k: int,
    scale_major_mode: str,
    mma_sm: int,
    target: Any = None,
    num_threads: int = 8,
) -> str:
    type_named("dtype_a", dtype_a, Type.E4M3, Type.E5M2)
    type_named("dtype_b", dtype_b, Type.E4M3, Type.E5M2)
    type_named("dtype_out", dtype_out, Type.BF16, Type.F16, Type.F32)
    check_choice("scale_granularity_m", scale_granularity_m, (1, 128))
    check_choice("scale_granularity_n", scale_granularity_n, (128,))
    check_choice("scale_granularity_k", scale_granularity_k, (128,))
    modes = {mode: preset for (rows, mode), preset in _PRESETS.items() if rows == scale_granularity_m}
    return choose("scale_major_mode", scale_major_mode, modes)


def _without_settings(target: Any = None, return_static_libs: bool = False) -> str:
    if return_static_libs:
        raise NotImplementedError("return_static_libs must be False: the module is a shared library, already built")
    return "ffi"


@overload
def gen_grouped_gemm_module(target: Any = None, return_static_libs: bool = False) -> list[Any]: ...


@overload
def gen_grouped_gemm_module(
    dtype_a: str,
    dtype_b: str,
    dtype_out: str,
    scale_granularity_m: int,
    scale_granularity_n: int,
    scale_granularity_k: int,
    scale_major_mode: str,
    mma_sm: int,
    target: Any = None,
    num_threads: int = 8,
) -> list[Any]: ...


def gen_grouped_gemm_module(*args: Any, **kwargs: Any) -> list[Any]:
    """A list of one ready module. Nothing is compiled, so `target` may be None.

    Both of its functions begin `(int_workspace, float_workspace, A, B, SFA, SFB, D, m_indptr, n, k, ...)`:

    - `group_gemm_fp8_nt_groupwise` goes on with the three scale granularities, `scale_major_mode` and `mma_sm`.
    - `grouped_gemm_fp8_run` goes on with a stream, or None. Its scale layout is the one given here.
    """
    has_settings = len(args) > 2 or not kwargs.keys() <= {"target", "return_static_libs"}
    preset = (_with_settings if has_settings else _without_settings)(*args, **kwargs)
    return [load_module(library_path().with_name(f"libscalemm_{preset}.so"))]
