"""Stands in for `flashinfer.grouped_mm`."""

from scalemm.peers.gemm.gemm_base import *
