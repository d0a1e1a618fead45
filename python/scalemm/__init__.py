"""Scaled low-precision matrix products. Importing the package loads no library and does not start CUDA."""

from importlib import import_module
from typing import Any

from scalemm._formats import FORMATS as FORMATS
from scalemm._formats import Format as Format
from scalemm._forms import is_gated as is_gated
from scalemm._linear import grouped_linear as grouped_linear
from scalemm._linear import linear as linear
from scalemm._matmul import matmul as matmul
from scalemm._matmul import matmul_fp8 as matmul_fp8
from scalemm._matmul import pad_tensor_for_matmul as pad_tensor_for_matmul
from scalemm._matmul import scaled_mm as scaled_mm
from scalemm._moe import moe as moe
from scalemm._moe import moe_workspace_bytes as moe_workspace_bytes
from scalemm._options import Kernel as Kernel
from scalemm._options import Plan as Plan
from scalemm._options import explain as explain
from scalemm._options import kernels as kernels
from scalemm._options import options as options
from scalemm._prepacked import Prepacked as Prepacked
from scalemm._prepacked import prepack as prepack
from scalemm._quantized import Quantized as Quantized
from scalemm._quantized import dequantize as dequantize
from scalemm._quantized import pack_weight as pack_weight
from scalemm._quantized import quantize as quantize
from scalemm.peers import *  # noqa: F403 - the calls of FlashInfer, DeepGEMM and TVM.


def __getattr__(name: str) -> Any:
    """What cannot be had without importing PyTorch or loading the library."""
    if name in ("benchmark", "nn"):
        return import_module(f"scalemm.{name}")
    if name == "__version__":
        return str(import_module("scalemm._library").library().version())
    raise AttributeError(f"module 'scalemm' has no attribute {name!r}")
