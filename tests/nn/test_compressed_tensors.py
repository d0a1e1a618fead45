"""Checkpoints that the compressed-tensors package writes, and ours as it reads them."""

import json

import pytest
import torch
from safetensors.torch import load_file

from scalemm import nn

from .models import F32, FORMATS, assert_near, language_model, logits, values

pytest.importorskip("compressed_tensors", minversion="0.21")
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

# Our format and input format for each of its presets.
PRESETS = {
    "FP8": ("fp8", "fp8"),
    "FP8_DYNAMIC": ("fp8_row", "fp8_row"),
    "FP8_BLOCK": ("fp8_128x128", "fp8_1x128"),
    "NVFP4": ("nvfp4", None),
    "NVFP4A16": ("nvfp4", None),
    "MXFP4": ("mxfp4", "mxfp4"),
    "MXFP4A16": ("mxfp4", None),
    "MXFP8": ("mxfp8", "mxfp8"),
    "W4A16": ("int4_1x128", None),
    "W4A16_ASYM": ("int4_1x128", None),
    "W8A16": ("int8_1x128", None),
    "W8A8": ("int8_row", "int8_row"),
    "W4A8": ("int4_1x128", "int8_row"),
}
INTEGERS = ["int4_1x32", "int4_row", "int8", "int8_row", "int8_1x64"]


def calibrate(module):
    """The package leaves finding ranges to its callers."""
    weight, (row_blocks, k_blocks) = module.weight, torch.atleast_2d(module.weight_scale).shape
    amax = weight.view(row_blocks, len(weight) // row_blocks, k_blocks, -1).abs().amax((1, 3))
    global_scale = getattr(module, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.copy_(generate_gparam(-amax.max(), amax.max()))
    is_symmetric = module.quantization_scheme.weights.symmetric
    least = -amax if is_symmetric else -amax * torch.rand_like(amax)
    scales, zero_points = calculate_qparams(least, amax, module.quantization_scheme.weights, global_scale)
    if not is_symmetric:
        module.weight_zero_point.copy_(zero_points)
    module.weight_scale.copy_(scales.view_as(module.weight_scale))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(module, name):
            getattr(module, name).fill_(0.25)


def write(folder, targets):
    """Saves a model with the package, and returns the model as the package then decompresses it."""
    model = language_model("llama")
    groups = {preset: quantization.preset_name_to_scheme(preset, names) for preset, names in targets.items()}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="40kB")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def assert_same_weights(ours, theirs):
    layers = {name: layer for name, layer in ours.named_modules() if isinstance(layer, nn.Linear)}
    assert len(layers) == 7
    for name, layer in layers.items():
        # The package rounds the scale, and then the product, to bfloat16.
        torch.testing.assert_close(theirs.get_submodule(name).weight.to(F32), values(layer).cpu(), rtol=2**-7, atol=0)
    assert torch.equal(ours.lm_head.weight.cpu(), theirs.lm_head.weight)


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("preset", PRESETS)
def test_its_files_load_and_are_saved_again_as_they_were(device, preset, tmp_path):
    theirs = write(tmp_path / "theirs", {preset: ["Linear"]})
    ours = nn.load_checkpoint(language_model("llama", device), tmp_path / "theirs")
    assert_same_weights(ours, theirs)
    layer = ours.model.layers[0].mlp.down_proj
    assert (layer.format, layer.input_format) == PRESETS[preset]

    nn.save_checkpoint(ours, tmp_path / "ours")
    original, saved = stored(tmp_path / "theirs"), stored(tmp_path / "ours")
    assert saved.keys() == original.keys()
    for name, tensor in original.items():
        twice_inverted = name.endswith("global_scale")
        torch.testing.assert_close(saved[name].float(), tensor.float(), rtol=2**-23 * twice_inverted, atol=0)
        assert saved[name].dtype == tensor.dtype or (name.endswith("scale") and saved[name].dtype == F32)
    their_scheme, our_scheme = (scheme_in(tmp_path / folder) for folder in ("theirs", "ours"))
    assert our_scheme == their_scheme


def test_four_bit_weights_one_to_a_byte_load_and_are_saved_packed(tmp_path):
    theirs = write(tmp_path / "theirs", {"W4AFP8": ["Linear"]})
    ours = nn.load_checkpoint(language_model("llama"), tmp_path / "theirs")
    assert ours.model.layers[0].mlp.down_proj.input_format == "fp8_row"
    assert_same_weights(ours, theirs)
    nn.save_checkpoint(ours, tmp_path / "ours")
    theirs = type(ours).from_pretrained(tmp_path / "ours")
    logits(theirs)
    assert_same_weights(ours, theirs)


def scheme_in(folder):
    fields = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = quantization.QuantizationConfig.model_validate(fields)
    (group,) = config.config_groups.values()
    calibration = {"weights": {"observer"}, "input_activations": {"observer"}}
    return group.model_dump(exclude=calibration), config.format, config.ignore, config.quantization_status


def test_each_layer_follows_the_group_that_names_it_most_closely(tmp_path):
    targets = {"FP8_DYNAMIC": ["Linear"], "NVFP4A16": ["re:.*mlp.*"], "MXFP8": ["model.layers.0.mlp.up_proj"]}
    theirs = write(tmp_path, targets)
    ours = nn.load_checkpoint(language_model("llama"), tmp_path)
    assert_same_weights(ours, theirs)
    block = ours.model.layers[0]
    formats = [layer.format for layer in (block.self_attn.q_proj, block.mlp.gate_proj, block.mlp.up_proj)]
    assert formats == ["fp8_row", "nvfp4", "mxfp8"]


@pytest.mark.parametrize(
    "formats", [*([format] for format in (*FORMATS, *INTEGERS)), ["nvfp4", "fp8_row"]], ids="+".join
)
def test_transformers_reads_our_files_through_it(formats, tmp_path):
    ours = language_model("llama")
    for format, skip in zip(formats, [["lm_head", "mlp"], ["lm_head"]][-len(formats) :], strict=True):
        nn.quantize_model(ours, format, skip=skip)
    nn.save_checkpoint(ours, tmp_path)
    theirs = type(ours).from_pretrained(tmp_path)
    assert_near(logits(theirs), logits(ours), 2**-5)  # Its first call decompresses it.
    assert_same_weights(ours, theirs)
