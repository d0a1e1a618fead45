"""Stands in for `flashinfer.gemm.gemm_base`."""

from scalemm.peers._flashinfer.bf16 import *
from scalemm.peers._flashinfer.blockscaled import *
from scalemm.peers._flashinfer.fp8 import *
from scalemm.peers._flashinfer.weight_only import *

# Callers compare an error's text with this, which no call here raises.
CUDNN_FP4_MXFP4_SM120_CUDNN_VERSION_ERROR = "this cuDNN has no MXFP4 product for SM120"
CUDNN_AVAILABLE = True
"""True, because `backend="cudnn"` always works."""
