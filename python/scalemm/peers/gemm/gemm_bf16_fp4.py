"""Stands in for `flashinfer.gemm.gemm_bf16_fp4`."""

from scalemm.peers._flashinfer.weight_only import *
