"""Stands in for `flashinfer.gemm`."""

from scalemm.peers._flashinfer.masked import *
from scalemm.peers.cutile import *
from scalemm.peers.gemm.gemm_base import *
from scalemm.peers.quantization import *
