"""Stands in for `flashinfer.cute_dsl.blockscaled_gemm`."""

from scalemm.peers._flashinfer.masked import *
