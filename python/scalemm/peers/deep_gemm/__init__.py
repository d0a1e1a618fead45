"""DeepGEMM's interface: `import scalemm.deep_gemm as deep_gemm`."""

from scalemm.peers.deep_gemm import testing as testing
from scalemm.peers.deep_gemm import utils as utils
from scalemm.peers.deep_gemm._einsum import *
from scalemm.peers.deep_gemm._gemm import *
from scalemm.peers.deep_gemm._k_grouped import *
from scalemm.peers.deep_gemm._settings import *
from scalemm.peers.deep_gemm.utils import *
