"""The peers' import paths and probes, and the tool that compares signatures with a wheel."""

import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch

import scalemm
from scalemm import utils

ROOT = Path(__file__).parents[2]
PATHS = {
    "gemm": "mm_fp4",
    "gemm.gemm_base": "bmm_fp8",
    "grouped_mm": "grouped_mm_fp4",
    "fp4_quantization": "nvfp4_quantize",
    "fp8_quantization": "mxfp8_quantize",
    "quantization.fp4_quantization": "block_scale_interleave",
    "cute_dsl.blockscaled_gemm": "grouped_gemm_nt_masked",
    "fused_moe.core": "cutlass_fused_moe",
    "tllm_enums": "SfLayout",
    "autotuner": "autotune",
}


@pytest.mark.parametrize(("path", "name"), PATHS.items())
def test_a_path_has_what_the_package_has(path, name):
    assert getattr(import_module(f"scalemm.{path}"), name) is getattr(scalemm, name)


def test_paths_work_under_the_peers_own_names():
    script = f"""
import importlib, sys
sys.path[:] = {sys.path!r}
import scalemm
sys.modules.update(flashinfer=scalemm, deep_gemm=scalemm.deep_gemm)
for path, name in {PATHS}.items():
    getattr(importlib.import_module("flashinfer." + path), name)
from deep_gemm.utils.math import per_token_cast_to_fp8
from deep_gemm.testing.numeric import calc_diff
"""
    assert subprocess.run([sys.executable, "-B", "-c", script], check=False).returncode == 0


def test_probes(device):
    assert scalemm.mm_fp4.is_backend_supported("cutlass", 90)
    assert not scalemm.bmm_fp8.is_compute_capability_supported(75)
    assert utils.is_sm90a_supported(torch.device(device)) == (
        device == "cuda" and torch.cuda.get_device_capability()[0] == 9
    )
    assert utils.version_at_least("12.10", "12.8")
    assert not utils.version_at_least("12", "12.0.1")
    x = torch.arange(64)[:, None]
    assert torch.equal(x[utils.get_shuffle_matrix_a_row_indices(x, 128)], scalemm.shuffle_matrix_a(x, 128))


def test_the_comparison_names_each_kind_of_difference(tmp_path, capsys):
    with ZipFile(tmp_path / "peer.whl", "w") as wheel:
        wheel.writestr("flashinfer/__init__.py", "")
        wheel.writestr("flashinfer/gemm/__init__.py", "try:\n    from .base import *\nexcept ImportError:\n    pass")
        functions = [
            "mm_fp4(a, b, b_descale, a_descale, *, novel=1, block_size=32, backend='new')",
            "bmm_fp8(A, B, A_scale, B_scale, dtype=None)",
            "mm_mxfp8(a, b, a_descale, b_descale, out=None)",
            "mm_tf32(a, b)",
            "mm_novel()",
        ]
        wheel.writestr("flashinfer/gemm/base.py", "".join(f"def {each}: ...\n" for each in functions))
    main = runpy.run_path(str(ROOT / "tools" / "peers" / "compare.py"))["main"]
    assert main([str(tmp_path / "peer.whl")]) == 1
    assert [line.removeprefix("flashinfer.gemm.") for line in capsys.readouterr().out.splitlines()[:-1]] == [
        "bmm_fp8: dtype has no default",
        "mm_fp4: b_descale is not argument 3",
        "mm_fp4: a_descale is not argument 4",
        "mm_fp4: novel is missing",
        "mm_fp4: block_size defaults to 16, not 32",
        "mm_novel is missing",
    ]
