"""What each release stored still opens, and gives the values that the release computed from it."""

import csv
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import scalemm
import scalemm.ops
from scalemm import nn, plot

from .write import CHECKPOINTS, FORMATS, LAYERS, PROGRAMS, K, arguments, new_layer, new_model, observe

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/values.safetensors"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture
def values(release, device):
    with torch.no_grad():
        yield load_file(release / "values.safetensors", device)


def assert_result(actual, expected):
    """Kernels differ in the order of their sums, which can move a rounding to 16 bits, or one of hidden values to 8."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert (actual.float() - expected.float()).norm() <= 2**-5 * expected.float().norm()


def assert_as_stored(prefix, observed, values, weight_tolerance=0.0):
    assert {prefix + key for key in observed} == {key for key in values if key.startswith(prefix)}
    assert_result(observed.pop("result"), values[prefix + "result"])
    for key, weight in observed.items():
        torch.testing.assert_close(weight, values[prefix + key], rtol=weight_tolerance, atol=0)


def test_pickles_of_quantized(release, device, values):
    quantized = pickle.loads((release / "quantized.pickle").read_bytes())
    assert [q.format for q in quantized.values()] == [*FORMATS, "nvfp4"]
    for name, q in quantized.items():
        torch.testing.assert_close(scalemm.dequantize(q.to(device)), values[f"quantized/{name}"], rtol=0, atol=0)


@pytest.mark.parametrize("name", LAYERS)
def test_a_pickled_layer(release, device, values, name):
    layer = pickle.loads((release / "layers.pickle").read_bytes())[name].to(device)
    assert_as_stored(f"layers/{name}/", observe(name, layer, values), values)
    again = pickle.loads(pickle.dumps(layer))
    assert_as_stored(f"layers/{name}/", observe(name, again, values), values)
    assert repr(layer) == repr(new_layer(*LAYERS[name]))


@pytest.mark.parametrize("name", LAYERS)
def test_a_state_dict(release, device, values, name):
    state, layer = torch.load(release / "state_dicts.pt")[name], new_layer(*LAYERS[name]).to(device)
    layer.load_state_dict(state)
    assert_as_stored(f"layers/{name}/", observe(name, layer, values), values)
    layouts = [{key: (part.dtype, part.shape) for key, part in each.items()} for each in (layer.state_dict(), state)]
    assert layouts[0] == layouts[1]


@pytest.mark.parametrize("device", ["cpu"])  # A program is tied to the device that it was exported for.
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program(release, values, name):
    program = torch.export.load(release / f"{name}.pt2").module()
    assert_result(program(*arguments(name, values)), values[f"layers/{name}/result"])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint(release, device, values, name):
    model = nn.load_checkpoint(new_model(*CHECKPOINTS[name]).to(device), release / name, progress=False)
    assert torch.equal(model.pop("norm").weight, values[f"{name}/norm"])
    checkpoint = nn.Checkpoint(release / name)
    # The release stored the rounded reciprocal of a global scale.
    tolerance = 2**-22 if name.startswith("compressed-tensors") else 0.0
    for part, layer in model.items():
        alone = (checkpoint.experts if part == "experts" else checkpoint.linear)(part, device)
        for each in (layer, alone):
            assert_as_stored(f"{name}/{part}/", observe(part, each, values), values, tolerance)
    if "dense" in model:
        assert (model["dense"].in_features, model["dense"].input_format) == (K, CHECKPOINTS[name][1][1])


def test_a_results_file(release):
    with (release / "results.csv").open(newline="") as file:
        expected = [(row["backend"], float(row["median_time"])) for row in csv.DictReader(file)]
    assert len(expected) == 2
    rows = plot.read_results(release / "results.csv")
    assert sorted((row.backend, row.milliseconds) for row in rows) == sorted(expected)
