"""Other libraries' calls: FlashInfer's, DeepGEMM's and TVM's. Nothing in scalemm's own API is named after them.

Each public module here is also importable as `scalemm.<name>`, and each public name is also one of `scalemm`, so
that a program changes only the name of the package that it imports.
"""

import sys as _sys

from scalemm.peers import autotuner as autotuner
from scalemm.peers import cute_dsl as cute_dsl
from scalemm.peers import deep_gemm as deep_gemm
from scalemm.peers import gemm as gemm
from scalemm.peers import grouped_mm as grouped_mm
from scalemm.peers import testing as testing
from scalemm.peers import tvm as tvm
from scalemm.peers.autotuner import autotune as autotune
from scalemm.peers.gemm import *  # noqa: F403

for _name, _module in list(_sys.modules.items()):
    if _name.startswith(f"{__name__}.") and "._" not in _name:
        _sys.modules[_name.replace(".peers", "", 1)] = _module
# A program that sets sys.modules["flashinfer"] to scalemm looks for submodules on this path instead.
_sys.modules["scalemm"].__path__.extend(_sys.modules[__name__].__path__)
