"""Stands in for `flashinfer.gemm.routergemm`."""

from scalemm.peers._flashinfer.bf16 import *
