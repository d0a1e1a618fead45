"""FlashInfer's older import paths for its masked grouped GEMM. Nothing here needs CuTe."""

from scalemm.cute_dsl import blockscaled_gemm as blockscaled_gemm
from scalemm.cute_dsl import utils as utils
from scalemm.cute_dsl.blockscaled_gemm import *  # noqa: F403
from scalemm.cute_dsl.utils import *  # noqa: F403
