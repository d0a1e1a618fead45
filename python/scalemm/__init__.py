"""Scaled low-precision matrix products. Importing the package loads no library and does not start CUDA."""

from importlib import import_module
from typing import Any

from scalemm import cute_dsl, deep_gemm, gemm, grouped_mm, testing, tvm
from scalemm._gemm_blockscaled import (
    bmm_mxfp8,
    group_gemm_mxfp4_nt_groupwise,
    group_gemm_mxfp8_mxfp4_nt_groupwise,
    group_gemm_nvfp4_nt_groupwise,
    grouped_gemm_nt_masked,
    mm_fp4,
    mm_mxfp8,
)
from scalemm._gemm_fp8 import (
    batch_deepgemm_fp8_nt_groupwise,
    bmm_fp8,
    fp8_blockscale_gemm_sm90,
    gemm_fp8_nt_blockscaled,
    gemm_fp8_nt_groupwise,
    group_deepgemm_fp8_nt_groupwise,
    group_gemm_fp8_nt_groupwise,
    grouped_mm_fp8,
)
from scalemm._layouts import (
    block_scale_deinterleave,
    block_scale_interleave,
    nvfp4_block_scale_interleave,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
    unshuffle_matrix_a,
)
from scalemm._linear import grouped_linear, linear
from scalemm._matmul import bmm_bf16, grouped_mm_bf16, matmul, matmul_fp8, mm_bf16, pad_tensor_for_matmul, scaled_mm
from scalemm._options import Kernel, Plan, autotune, explain, kernels, options
from scalemm._quantized import Quantized, dequantize, pack_weight, quantize
from scalemm._quantizers import (
    SfLayout,
    fp4_quantize,
    mxfp4_dequantize,
    mxfp4_quantize,
    mxfp8_dequantize,
    mxfp8_quantize,
    nvfp4_dequantize,
    nvfp4_quantize,
    scaled_fp4_grouped_quantize,
)

__all__ = [
    "Kernel",
    "Plan",
    "Quantized",
    "SfLayout",
    "autotune",
    "batch_deepgemm_fp8_nt_groupwise",
    "block_scale_deinterleave",
    "block_scale_interleave",
    "bmm_bf16",
    "bmm_fp8",
    "bmm_mxfp8",
    "cute_dsl",
    "deep_gemm",
    "dequantize",
    "explain",
    "fp4_quantize",
    "fp8_blockscale_gemm_sm90",
    "gemm",
    "gemm_fp8_nt_blockscaled",
    "gemm_fp8_nt_groupwise",
    "group_deepgemm_fp8_nt_groupwise",
    "group_gemm_fp8_nt_groupwise",
    "group_gemm_mxfp4_nt_groupwise",
    "group_gemm_mxfp8_mxfp4_nt_groupwise",
    "group_gemm_nvfp4_nt_groupwise",
    "grouped_gemm_nt_masked",
    "grouped_linear",
    "grouped_mm",
    "grouped_mm_bf16",
    "grouped_mm_fp8",
    "kernels",
    "linear",
    "matmul",
    "matmul_fp8",
    "mm_bf16",
    "mm_fp4",
    "mm_mxfp8",
    "mxfp4_dequantize",
    "mxfp4_quantize",
    "mxfp8_dequantize",
    "mxfp8_quantize",
    "nvfp4_block_scale_interleave",
    "nvfp4_dequantize",
    "nvfp4_quantize",
    "options",
    "pack_weight",
    "pad_tensor_for_matmul",
    "quantize",
    "scaled_fp4_grouped_quantize",
    "scaled_mm",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
    "testing",
    "tvm",
    "unshuffle_matrix_a",
]


def __getattr__(name: str) -> Any:
    """What cannot be had without importing PyTorch or loading the library."""
    if name == "benchmark":
        return import_module("scalemm.benchmark")
    if name == "__version__":
        return str(import_module("scalemm._library").library().version())
    raise AttributeError(f"module 'scalemm' has no attribute {name!r}")
