"""Stands in for `flashinfer.fused_moe`."""

from scalemm.peers._flashinfer.moe import *
