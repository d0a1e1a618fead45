"""DeepGEMM's casts, and its helpers for the layout of scales."""

from scalemm.peers.deep_gemm.utils.layout import *
from scalemm.peers.deep_gemm.utils.math import *
