"""What happens in a fresh process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import scalemm

EXAMPLE = Path(__file__).parents[2] / "examples" / "quantize_layers.py"
MULTIPLY = """
import os, sys, torch, scalemm

def multiply():
    ones = torch.ones(256, 64, dtype=torch.bfloat16, device=sys.argv[1])
    assert scalemm.matmul(ones, ones.T)[-1, -1].item() == 64

def fork(work):
    if (pid := os.fork()) == 0:
        work()
        os._exit(0)
    return pid

def wait(pid):
    assert os.waitpid(pid, 0)[1] == 0
"""


def python(*args, cwd=None, **variables):
    # The child finds packages wherever this process does, even with another HOME.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | variables
    command = [sys.executable, "-B", *map(str, args)]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=110, check=False)


def run(*args, **settings):
    result = python(*args, **settings)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_loads_neither_torch_nor_the_library():
    script = "import sys, scalemm.testing.utils; print({'torch', 'tvm_ffi'} & set(sys.modules))"
    assert run("-c", script).strip() == "set()"


def test_every_module_can_be_reached_from_the_package():
    script = """
import scalemm as s
s.benchmark.run_benchmark, s.testing.utils.quantize_fp8, s.cute_dsl.grouped_gemm_nt_masked, s.deep_gemm.utils.align
with s.autotune():
    print(s.__version__, hasattr(s, "no_such"))
"""
    assert re.fullmatch(r"\d+\.\d+\.\d+ False\n", run("-c", script))


@pytest.mark.parametrize("module", ["numpy", "jax.numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_other_arrays_need_no_torch(module):
    pytest.importorskip(module)
    script = f"""
import sys
sys.modules["torch"] = None
import {module} as arrays, scalemm
x = arrays.full((2, 32), 3, arrays.float16)
print(scalemm.linear(x, scalemm.quantize(x, "mxfp4")).tolist(), scalemm.matmul(x, x.T).tolist())
"""
    printed = run("-c", script, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert printed.strip() == " ".join([str([[288.0] * 2] * 2)] * 2)


def test_the_first_call_may_be_a_compiled_one():
    script = """
import scalemm, torch
torch._dynamo.config.error_on_recompile = True
layer = torch.compile(lambda x: scalemm.linear(x, scalemm.quantize(x, "mxfp4")), backend="aot_eager", fullgraph=True)
x = torch.full((2, 32), 3, dtype=torch.float16)
layer(x)
import colorsys  # Neither a new module nor a new kind of array may fail a guard.
scalemm.matmul(x.numpy(), x.numpy().T)
print(layer(x).tolist())
"""
    assert run("-W", "error::UserWarning", "-c", script).strip() == str([[288.0] * 2] * 2)


def test_a_missing_library_is_explained(tmp_path):
    result = python("-c", "import scalemm; scalemm.kernels()", SCALEMM_LIBRARY_DIR=str(tmp_path))
    assert f"libscalemm_ffi.so is not in {tmp_path}" in result.stderr


def test_eight_forked_children_make_their_first_call_at_once_and_write_no_file(device, tmp_path):
    script = MULTIPLY + "for pid in [fork(multiply) for _ in range(8)]: wait(pid)"
    folders = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "PATH"), str(tmp_path))
    # The driver itself would make a folder for its cache.
    run("-c", script, device, cwd=tmp_path, CUDA_CACHE_DISABLE="1", **folders)
    assert list(tmp_path.iterdir()) == []


def test_a_child_forked_after_a_cpu_call_does_not_hang():
    script = MULTIPLY + "multiply(); wait(fork(multiply)); print('done')"
    assert run("-c", script, "cpu", OMP_NUM_THREADS="2").strip() == "done"


def test_the_example_reports_each_layer(device, tmp_path):
    weights = {"up.weight": torch.randn(200, 256), "embed.weight": torch.randn(9, 8), "norm.weight": torch.ones(8)}
    pytest.importorskip("safetensors.torch").save_file(weights, tmp_path / "model.safetensors")
    _, row = run(EXAMPLE, tmp_path / "model.safetensors", "--device", device).splitlines()
    name, *_, error, kernel = row.split()
    assert name == "up.weight"
    assert 2 < float(error.rstrip("%")) < 5
    assert kernel in [each.name for each in scalemm.kernels() if each.device == device]
