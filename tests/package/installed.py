"""The main job, run on an installed package in an environment that has NumPy but no PyTorch."""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import scalemm

assert Path(scalemm.__file__).is_relative_to(sys.prefix), scalemm.__file__
assert importlib.util.find_spec("torch") is None

files = importlib.metadata.files("scalemm")
assert "LICENSE" in [file.name for file in files]
holders = [file.name for file in files if b"cpu_plain" in file.read_binary()]
assert holders == ["libscalemm.so"], f"the kernels must be installed once, but are in {holders}"

random = np.random.default_rng(0)
x = random.standard_normal((33, 512)).astype(ml_dtypes.bfloat16)
weight = random.standard_normal((256, 512)).astype(ml_dtypes.bfloat16)
result = scalemm.linear(scalemm.quantize(x, "fp8_1x128"), scalemm.quantize(weight, "fp8_128x128"))

exact = x.astype(np.float64) @ weight.astype(np.float64).T
error = np.linalg.norm(result.astype(np.float64) - exact) / np.linalg.norm(exact)
assert error < 0.05, error
print(f"scalemm in {sys.prefix} multiplies in FP8 with a quantisation error of {error:.1%}")
