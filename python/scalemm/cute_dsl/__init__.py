"""FlashInfer's older import paths for its masked grouped GEMM. Nothing here needs CuTe."""

from scalemm.cute_dsl import blockscaled_gemm, utils

__all__ = ["blockscaled_gemm", "utils"]
