"""Saving a quantised model in one of the public checkpoint layouts."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from scalemm._checks import check_choice, choose
from scalemm._forms import Type
from scalemm._quantized import FORMATS
from scalemm.nn._experts import Experts
from scalemm.nn._families import EXPERT_PROJECTIONS, FAMILIES, GPT_OSS_BLOCK_BYTES, GPT_OSS_HUB, Layout
from scalemm.nn._files import CONFIG, MODELOPT_CONFIG, read_json, write_folder
from scalemm.nn._layers import GroupedLinear, Linear, QuantizedLayer
from scalemm.nn._plain import Plain
from scalemm.nn._schemes import Config, Scheme
from scalemm.nn._sites import find_sites, state_outside

_Entry = tuple[str, Plain, QuantizedLayer]
"""A weight's name in the checkpoint, its tensors, and the layer that they come from."""


def _stacked_entries(name: str, layer: Linear | Experts) -> Iterator[_Entry]:
    if not isinstance(layer, Experts) or layer.gate.activation != "swiglu_oss":
        raise ValueError(f"{name} is quantised, but family 'gpt-oss' holds only experts with the swiglu_oss activation")
    for projection, part in ((GPT_OSS_HUB.gate_up, layer.gate), (GPT_OSS_HUB.down, layer.down)):
        if part.in_features % FORMATS["mxfp4"].block_k:
            raise ValueError(f"{name}.{projection} has {part.in_features} input features but needs a multiple of 32")
        yield f"{name}.{projection}", Plain.of(part), part


def _matrix_entries(name: str, layer: Linear | Experts) -> Iterator[_Entry]:
    if isinstance(layer, Linear):
        yield name, Plain.of(layer), layer
        return
    if layer.gate.activation == "swiglu_oss":
        raise ValueError(f"{name} has the swiglu_oss activation, which only family 'gpt-oss' holds")
    gate, inner = Plain.of(layer.gate), layer.gate.out_features
    up = gate.rows(inner, 2 * inner) if layer.up is None else Plain.of(layer.up)
    stacks = ((gate.rows(0, inner), layer.gate), (up, layer.up or layer.gate), (Plain.of(layer.down), layer.down))
    for projection, (stack, part) in zip(EXPERT_PROJECTIONS, stacks, strict=True):
        for number in range(layer.num_experts):
            yield f"{name}.{number}.{projection}", stack.matrices(number), part


def _stored_tensors(name: str, plain: Plain, scheme: Scheme, layout: Layout) -> dict[str, Tensor]:
    spec, scales = FORMATS[plain.format], plain.scales
    if spec.scale == Type.E4M3:
        scales = scales.view(torch.float8_e4m3fn)
    elif not spec.block_rows:
        scales = scales.reshape(layout.scalar_shape)
    data = plain.data.reshape(*scales.shape, GPT_OSS_BLOCK_BYTES) if plain.data.ndim == 3 else plain.data
    tensors = {layout.data: data, layout.scales: scales}
    if plain.bias is not None:
        tensors[layout.bias] = plain.bias
    if layout.global_scale is None and plain.global_scale is not None:
        raise ValueError(f"{name} has a global scale, which no checkpoint of {plain.format} holds")
    global_scale = torch.ones(()) if plain.global_scale is None else plain.global_scale
    input_scale = plain.input_scale if scheme.calibrated else None
    for ending, factor in ((layout.global_scale, global_scale), (layout.input_scale, input_scale)):
        if ending is not None and factor is not None:
            tensors[ending] = (1 / factor if layout.divides else factor).reshape(layout.scalar_shape)
    return {name + ending: _for_saving(name + ending, tensor) for ending, tensor in tensors.items()}


def _for_saving(name: str, tensor: Tensor) -> Tensor:
    """safetensors wants each tensor contiguous, and alone in its memory."""
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, and so has no values to save")
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _unquantized_layers(model: Module) -> list[str]:
    return [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if not isinstance(module, (QuantizedLayer, torch.nn.Embedding))
        and any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
    ]


def _model_config(model: Any, folder: Path) -> Config:
    """That of a transformers model, or else the one that is already in the folder."""
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return read_json(folder / CONFIG)
    return {**json.loads(model.config.to_json_string()), "architectures": [type(model).__name__]}


def save_checkpoint(model: Module, folder: str | os.PathLike[str], family: str = "compressed-tensors") -> None:
    """Writes `model.safetensors` and its config into `folder`. On failure, what the folder held is unchanged.

    `family` is "compressed-tensors", "deepseek", "modelopt" or "gpt-oss".
    """
    folder, chosen = Path(folder), choose("family", family, FAMILIES)
    if folder.suffix == ".safetensors" or folder.is_file():
        raise ValueError(f"folder is {folder} but must be a folder, as the weights need a config beside them")
    modules = {name: model.get_submodule(name) for site in find_sites(model) for name in site.names}
    layers = {name: module for name, module in modules.items() if isinstance(module, (Linear, Experts))}
    for name, module in model.named_modules():
        if isinstance(module, GroupedLinear) and name.rpartition(".")[0] not in layers:
            raise ValueError(f"{name or 'model'} is a GroupedLinear, which checkpoints hold only as a part of Experts")
    if not layers:
        raise ValueError("model has no quantised layer: call quantize_model() first")

    tensors = {names[0]: _for_saving(names[0], tensor) for tensor, names in state_outside(model, layers).items()}
    schemes = {}
    entries = _stacked_entries if family == "gpt-oss" else _matrix_entries
    for name, plain, part in chain.from_iterable(starmap(entries, layers.items())):
        check_choice(f"for family {family!r}, the format of {name}", plain.format, chosen.layouts)
        calibrated = plain.input_scale is not None and part.input_format is None
        schemes[name] = Scheme(plain.format, part.input_format, calibrated)
        tensors |= _stored_tensors(name, plain, schemes[name], chosen.layouts[plain.format])

    settings = chosen.write_config(schemes, _unquantized_layers(model))
    config = _model_config(model, folder) | {"quantization_config": {"quant_method": chosen.quant_method, **settings}}
    modelopt_config = {"producer": {"name": "scalemm"}, "quantization": settings} if family == "modelopt" else None
    write_folder(folder, tensors, {CONFIG: config, MODELOPT_CONFIG: modelopt_config})
