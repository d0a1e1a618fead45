"""Stands in for `flashinfer.fp8_quantization`."""

from scalemm.peers.quantization.fp8_quantization import *
