"""FlashInfer's grouped GEMMs, under the path `flashinfer.grouped_mm`."""

from scalemm.peers._flashinfer.bf16 import grouped_mm_bf16
from scalemm.peers._flashinfer.fp8 import grouped_mm_fp8

__all__ = ["grouped_mm_bf16", "grouped_mm_fp8"]
