"""examples/language_model.py, on a downloaded model and the start of its text."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import scalemm

from .models import F32, FORMATS, normal

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("format", FORMATS)
def test_the_simulation_rounds_as_the_library_does(device, format):
    rounded = runpy.run_path(str(EXAMPLES / "simulation.py"))["rounded"]
    matrix = normal(device, 200, 328) * normal(device, 200, 1)
    expected = scalemm.dequantize(scalemm.quantize(matrix, format), F32)
    torch.testing.assert_close(rounded(matrix, format), expected, rtol=2**-22, atol=0)


@pytest.fixture(scope="module")
def model_folder():
    pytest.importorskip("transformers", minversion="5")
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


@pytest.mark.parametrize("format", ["bf16", "fp8_row", "mxfp8", "nvfp4", "mxfp4"])
def test_it_counts_and_has_the_perplexity_of_its_simulation(device, format, model_folder, monkeypatch, capsys):
    # Over a text this short, the roundings of a bfloat16 model would add too much noise of their own.
    settings = ["--tokens", "256", "--dtype", "float32", "--new-tokens", "1", "--prompt", "one, two, three,"]
    monkeypatch.setattr(sys, "argv", ["", model_folder, *settings, "--device", device, "--recipes", format])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "language_model.py"), run_name="__main__")
    (row,) = re.findall(rf"^{format} +bf16 +([\d.]+) +([\d.]+) .*%  (.*)$", capsys.readouterr().out, re.MULTILINE)
    measured, simulated, continuation = row
    assert float(measured) == pytest.approx(float(simulated), rel=0.005)
    assert continuation == "' four'"
