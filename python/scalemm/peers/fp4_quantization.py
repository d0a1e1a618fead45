"""Stands in for `flashinfer.fp4_quantization`."""

from scalemm.peers.quantization.fp4_quantization import *
from scalemm.peers.quantization.fp4_quantization import _pad_scale_factors as _pad_scale_factors
