"""FlashInfer's GEMMs and quantisers, under the path `flashinfer.gemm`."""

from scalemm.peers._flashinfer.bf16 import bmm_bf16, grouped_mm_bf16, mm_bf16
from scalemm.peers._flashinfer.blockscaled import (
    bmm_mxfp8,
    group_gemm_mxfp4_nt_groupwise,
    group_gemm_mxfp8_mxfp4_nt_groupwise,
    group_gemm_nvfp4_nt_groupwise,
    grouped_gemm_nt_masked,
    mm_fp4,
    mm_mxfp8,
)
from scalemm.peers._flashinfer.fp8 import (
    batch_deepgemm_fp8_nt_groupwise,
    bmm_fp8,
    fp8_blockscale_gemm_sm90,
    gemm_fp8_nt_blockscaled,
    gemm_fp8_nt_groupwise,
    group_deepgemm_fp8_nt_groupwise,
    group_gemm_fp8_nt_groupwise,
    grouped_mm_fp8,
)
from scalemm.peers._flashinfer.layouts import (
    block_scale_deinterleave,
    block_scale_interleave,
    nvfp4_block_scale_interleave,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
    unshuffle_matrix_a,
)
from scalemm.peers._flashinfer.quantizers import (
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
from scalemm.peers.cute_dsl.blockscaled_gemm import (
    Sm100BlockScaledPersistentDenseGemmKernel,
    create_scale_factor_tensor,
)

__all__ = [
    "SfLayout",
    "Sm100BlockScaledPersistentDenseGemmKernel",
    "batch_deepgemm_fp8_nt_groupwise",
    "block_scale_deinterleave",
    "block_scale_interleave",
    "bmm_bf16",
    "bmm_fp8",
    "bmm_mxfp8",
    "create_scale_factor_tensor",
    "fp4_quantize",
    "fp8_blockscale_gemm_sm90",
    "gemm_fp8_nt_blockscaled",
    "gemm_fp8_nt_groupwise",
    "group_deepgemm_fp8_nt_groupwise",
    "group_gemm_fp8_nt_groupwise",
    "group_gemm_mxfp4_nt_groupwise",
    "group_gemm_mxfp8_mxfp4_nt_groupwise",
    "group_gemm_nvfp4_nt_groupwise",
    "grouped_gemm_nt_masked",
    "grouped_mm_bf16",
    "grouped_mm_fp8",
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
    "scaled_fp4_grouped_quantize",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
    "unshuffle_matrix_a",
]
