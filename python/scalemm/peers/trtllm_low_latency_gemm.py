"""Stands in for `flashinfer.trtllm_low_latency_gemm`."""

from scalemm.peers._flashinfer.fp8 import *
