"""Stands in for `flashinfer.quantization`."""

from scalemm.peers.quantization.fp4_quantization import *
from scalemm.peers.quantization.fp8_quantization import *
