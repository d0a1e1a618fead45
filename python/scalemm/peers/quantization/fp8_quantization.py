"""Stands in for `flashinfer.quantization.fp8_quantization`."""

from scalemm.peers._flashinfer.activations import *
from scalemm.peers._flashinfer.dequantizers import *
from scalemm.peers._flashinfer.quantizers import *
from scalemm.peers._flashinfer.token_groups import *
