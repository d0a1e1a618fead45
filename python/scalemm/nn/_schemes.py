"""Each family's `quantization_config`: reading how a layer is quantised from it, and writing one for a model."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

from scalemm._checks import check_choice, choose

Config: TypeAlias = dict[str, Any]


class Scheme(NamedTuple):
    format: str
    input_format: str | None = None
    calibrated: bool = False
    """Whether the checkpoint has a scale for the layer's input."""


Schemes: TypeAlias = Mapping[str, Scheme]
"""By the layer's name in the checkpoint."""


def _check_inputs(schemes: Schemes, choices: Collection[str | None]) -> None:
    for name, scheme in schemes.items():
        check_choice(f"the input_format of {name}", scheme.input_format, choices)


def read_deepseek(config: Config, layer: str) -> Scheme:
    check_choice("weight_block_size", config.get("weight_block_size"), ([128, 128],))
    check_choice("activation_scheme", config.get("activation_scheme", "dynamic"), ("dynamic",))
    check_choice("fmt", config.get("fmt", "e4m3"), ("e4m3",))
    return Scheme("fp8_128x128", "fp8_1x128")


def write_deepseek(schemes: Schemes, others: list[str]) -> Config:
    _check_inputs(schemes, (None, "fp8_1x128"))
    blocks = {"fmt": "e4m3", "weight_block_size": [128, 128]}
    return {**blocks, "activation_scheme": "dynamic", "modules_to_not_convert": others}


_MODELOPT_ALGORITHMS = {"NVFP4": Scheme("nvfp4", calibrated=True), "W4A16_NVFP4": Scheme("nvfp4")}


def read_modelopt(config: Config, layer: str) -> Scheme:
    scheme = choose("quant_algo", config.get("quant_algo"), _MODELOPT_ALGORITHMS)
    check_choice("group_size", config.get("group_size", 16), (16,))
    return scheme


def write_modelopt(schemes: Schemes, others: list[str]) -> Config:
    _check_inputs(schemes, (None,))
    first, common = next(iter(schemes.items()))
    for name, scheme in schemes.items():
        if scheme != common:
            raise ValueError(f"only one of {first} and {name} has an input_scale, but all layers or none must have one")
    algorithm = next(name for name, scheme in _MODELOPT_ALGORITHMS.items() if scheme == common)
    return {"quant_algo": algorithm, "kv_cache_quant_algo": None, "group_size": 16, "exclude_modules": others}


def read_gpt_oss(config: Config, layer: str) -> Scheme:
    return Scheme("mxfp4")


def write_gpt_oss(schemes: Schemes, others: list[str]) -> Config:
    _check_inputs(schemes, (None,))
    return {"modules_to_not_convert": others}


class _Arguments(NamedTuple):
    """The fields by which compressed-tensors describes a format."""

    num_bits: int
    strategy: str
    group_size: int | None = None
    block_structure: list[int] | None = None


_WEIGHT_ARGUMENTS = {
    "fp8": _Arguments(8, "tensor"),
    "fp8_row": _Arguments(8, "channel"),
    "fp8_1x128": _Arguments(8, "group", 128),
    "fp8_128x128": _Arguments(8, "block", None, [128, 128]),
    "mxfp8": _Arguments(8, "group", 32),
    "mxfp4": _Arguments(4, "group", 32),
    "nvfp4": _Arguments(4, "tensor_group", 16),
}
_INPUT_ARGUMENTS = {
    **{format: arguments for format, arguments in _WEIGHT_ARGUMENTS.items() if arguments.strategy != "block"},
    "fp8_row": _Arguments(8, "token"),
}
# The formats with one-byte scales: the dtype of those, and the name of the layout.
_NARROW_SCALES = {
    "mxfp8": ("torch.uint8", "mxfp8-quantized"),
    "mxfp4": ("torch.uint8", "mxfp4-pack-quantized"),
    "nvfp4": ("torch.float8_e4m3fn", "nvfp4-pack-quantized"),
}
_WIDE_SCALES = (None, "float-quantized")


def _calibrated_format(weight_format: str) -> str:
    return "nvfp4" if weight_format == "nvfp4" else "fp8"


def _format_of(role: str, fields: Config, known: Mapping[str, _Arguments]) -> str:
    check_choice(f"{role}.type", fields.get("type"), ("float",))
    check_choice(f"{role}.symmetric", fields.get("symmetric", True), (True,))
    group_size = fields.get("group_size")
    found = (
        fields["num_bits"],
        fields["strategy"],
        None if group_size == -1 else group_size,
        fields.get("block_structure"),
    )
    for format, arguments in known.items():
        if arguments == found:
            return format
    raise ValueError(f"{role} has {dict(zip(_Arguments._fields, found, strict=True))}, which is no format of scalemm")


def _group_of(groups: list[Config], layer: str) -> Config:
    """An exact name comes before a regular expression, and that before a class."""
    if len(groups) == 1:
        return groups[0]
    by_target = {target: group for group in groups for target in group["targets"]}
    patterns = sorted(target for target in by_target if target.startswith("re:") and re.match(target[3:], layer))
    for target in (layer, *patterns, "Linear"):
        if target in by_target:
            return by_target[target]
    raise ValueError("none of config_groups has it among its targets")


def read_compressed_tensors(config: Config, layer: str) -> Scheme:
    if (config.get("transform_config") or {}).get("config_groups"):
        raise ValueError("transform_config is set, but scalemm applies no transforms")
    check_choice("sparsity_config.format", (config.get("sparsity_config") or {}).get("format", "dense"), ("dense",))
    group = _group_of(list(config["config_groups"].values()), layer)
    check_choice("output_activations", group.get("output_activations"), (None,))
    format = _format_of("weights", group["weights"], _WEIGHT_ARGUMENTS)
    layout = _NARROW_SCALES.get(format, _WIDE_SCALES)[1]
    check_choice("format", group.get("format") or config["format"], (layout, "naive-quantized", "mixed-precision"))
    inputs = group.get("input_activations")
    if inputs is None:
        return Scheme(format)
    input_format = _format_of("input_activations", inputs, _INPUT_ARGUMENTS)
    check_choice("input_activations.dynamic", inputs.get("dynamic", False), (True, False, "local"))
    if inputs.get("dynamic") in (True,):
        return Scheme(format, input_format)
    check_choice("the format of static input_activations", input_format, (_calibrated_format(format),))
    return Scheme(format, calibrated=True)


def _fields(format: str, known: Mapping[str, _Arguments], dynamic: bool | str) -> Config:
    fields = {**known[format]._asdict(), "type": "float", "symmetric": True, "dynamic": dynamic}
    return fields | ({"scale_dtype": _NARROW_SCALES[format][0]} if format in _NARROW_SCALES else {})


def _group(scheme: Scheme, targets: list[str]) -> Config:
    inputs = None
    if scheme.input_format is not None:
        inputs = _fields(scheme.input_format, _INPUT_ARGUMENTS, True)
    elif scheme.calibrated:
        inputs = _fields(_calibrated_format(scheme.format), _INPUT_ARGUMENTS, scheme.format == "nvfp4" and "local")
    return {
        "targets": targets,
        "format": _NARROW_SCALES.get(scheme.format, _WIDE_SCALES)[1],
        "weights": _fields(scheme.format, _WEIGHT_ARGUMENTS, False),
        "input_activations": inputs,
    }


def write_compressed_tensors(schemes: Schemes, others: list[str]) -> Config:
    _check_inputs(schemes, (None, *_INPUT_ARGUMENTS))
    layers: dict[Scheme, list[str]] = {}
    for name, scheme in schemes.items():
        layers.setdefault(scheme, []).append(name)
    groups = [_group(scheme, names if len(layers) > 1 else ["Linear"]) for scheme, names in layers.items()]
    layouts = {group["format"] for group in groups}
    return {
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": others,
        "quantization_status": "compressed",
    }
