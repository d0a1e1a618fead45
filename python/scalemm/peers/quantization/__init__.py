"""Stands in for `flashinfer.quantization`."""

from scalemm.peers.cute_dsl.utils import is_cute_dsl_available as is_cute_dsl_available
from scalemm.peers.quantization.fp4_quantization import *
from scalemm.peers.quantization.fp8_quantization import *
