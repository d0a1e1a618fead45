"""Other libraries' calls: FlashInfer's, DeepGEMM's and TVM's.

Each public module here is also importable as `scalemm.<name>`, and each public name is also one of `scalemm`, so that
a program changes only the name of the package that it imports. `tools/peers/compare.py` holds them to the peers' own.
"""

import pkgutil as _pkgutil
import sys as _sys
from importlib import import_module as _import_module

from scalemm.peers import cute_dsl as cute_dsl
from scalemm.peers import deep_gemm as deep_gemm
from scalemm.peers import gemm as gemm
from scalemm.peers import grouped_mm as grouped_mm
from scalemm.peers import testing as testing
from scalemm.peers import tvm as tvm
from scalemm.peers.autotuner import *
from scalemm.peers.fused_moe import *
from scalemm.peers.gemm import *

_path = _sys.modules[__name__].__path__
for _found in _pkgutil.walk_packages(_path, f"{__name__}."):
    if "._" not in _found.name:
        _sys.modules[_found.name.replace(".peers", "", 1)] = _import_module(_found.name)
# A program that sets sys.modules["flashinfer"] to scalemm looks for submodules on this path instead.
_sys.modules["scalemm"].__path__.extend(_path)
