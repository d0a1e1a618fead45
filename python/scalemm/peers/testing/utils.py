"""FlashInfer's test utilities, under the path `flashinfer.testing.utils`."""

from scalemm.peers._flashinfer.masked import create_scale_factor_tensor as create_scale_factor_tensor
from scalemm.peers.testing._fp8 import *
from scalemm.peers.testing._timing import *
