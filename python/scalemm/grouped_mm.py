"""FlashInfer's grouped GEMMs, under the path `flashinfer.grouped_mm`."""

from scalemm._gemm_fp8 import grouped_mm_fp8
from scalemm._matmul import grouped_mm_bf16

__all__ = ["grouped_mm_bf16", "grouped_mm_fp8"]
