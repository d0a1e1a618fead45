"""What tests written for DeepGEMM use. It takes PyTorch tensors."""

from scalemm.peers.deep_gemm.testing.bench import *
from scalemm.peers.deep_gemm.testing.numeric import *
from scalemm.peers.deep_gemm.testing.utils import *
