"""Stands in for `flashinfer.quantization.nvfp4_quantization_utils`."""

from scalemm.peers._flashinfer.recipes import *
