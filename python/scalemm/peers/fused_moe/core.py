"""Stands in for `flashinfer.fused_moe.core`."""

from scalemm.peers._flashinfer.moe import *
