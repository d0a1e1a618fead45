"""FlashInfer's older import paths for its masked grouped GEMM. Nothing here needs CuTe."""

from scalemm.peers.cute_dsl import blockscaled_gemm as blockscaled_gemm
from scalemm.peers.cute_dsl import utils as utils
from scalemm.peers.cute_dsl.blockscaled_gemm import *
from scalemm.peers.cute_dsl.utils import *
