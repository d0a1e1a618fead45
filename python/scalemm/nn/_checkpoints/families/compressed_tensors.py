"""`quant_method` "compressed-tensors", which llm-compressor writes: groups of layers, each with its own scheme."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from scalemm import FORMATS
from scalemm._checks import check_choice
from scalemm.nn._checkpoints.families import compressed_integers, integers
from scalemm.nn._checkpoints.families.family import Config, Contents, Parts, Scheme, Shape
from scalemm.nn._checkpoints.families.floats import FloatFamily, Layout, calibrated, parts_of, static_format
from scalemm.nn._plain import Plain


class _Arguments(NamedTuple):
    """The fields by which compressed-tensors describes a format."""

    num_bits: int
    strategy: str
    group_size: int | None = None
    block_structure: list[int] | None = None
    type: str = "float"


def _integer_arguments(format: str) -> _Arguments:
    group_size = FORMATS[format].block_k or None
    strategy = "group" if group_size else "channel" if FORMATS[format].block_rows else "tensor"
    return _Arguments(integers.bits_of(format), strategy, group_size, None, "int")


_FLOAT_ARGUMENTS = {
    "fp8": _Arguments(8, "tensor"),
    "fp8_row": _Arguments(8, "channel"),
    "fp8_1x128": _Arguments(8, "group", 128),
    "fp8_128x128": _Arguments(8, "block", None, [128, 128]),
    "mxfp8": _Arguments(8, "group", 32),
    "mxfp4": _Arguments(4, "group", 32),
    "nvfp4": _Arguments(4, "tensor_group", 16),
}
_WEIGHT_ARGUMENTS = _FLOAT_ARGUMENTS | {name: _integer_arguments(name) for name in FORMATS if FORMATS[name].is_integer}
_INPUT_ARGUMENTS = {
    **{format: arguments for format, arguments in _WEIGHT_ARGUMENTS.items() if arguments.strategy != "block"},
    **{name: _WEIGHT_ARGUMENTS[name]._replace(strategy="token") for name in ("fp8_row", "int8_row", "int4_row")},
}
# The formats with one-byte scales: the dtype of those, and the name of the layout.
_NARROW_SCALES = {
    "mxfp8": ("torch.uint8", "mxfp8-quantized"),
    "mxfp4": ("torch.uint8", "mxfp4-pack-quantized"),
    "nvfp4": ("torch.float8_e4m3fn", "nvfp4-pack-quantized"),
}
_WIDE_SCALES = (None, "float-quantized")
_FP8 = Layout(("weight",), ("weight_scale",), input_scale=("input_scale",))
_NVFP4 = Layout(("weight_packed",), _FP8.scales, ("weight_global_scale",), ("input_global_scale",), divides=True)
_SCATTERING_ORDERS = (True, "group", "dynamic")
_NUMBERED_EXPERT = re.compile(r"experts\.\d+\.")


def _spelled_out(fields: Config) -> Config:
    """compressed-tensors takes words in any case, a block as "128x128", and no strategy where the group size tells."""
    fields = {key: value.lower() if isinstance(value, str) else value for key, value in fields.items()}
    if isinstance(block := fields.get("block_structure"), str):
        fields["block_structure"] = [int(size) for size in block.split("x")]
    implied = {None: "tensor", -1: "channel"}.get(fields.get("group_size"), "group")
    return fields | {"strategy": fields.get("strategy") or implied}


def _format_of(role: str, fields: Config, known: Mapping[str, _Arguments]) -> str:
    check_choice(f"{role}.type", fields.get("type"), ("float", "int"))
    is_integer = fields["type"] == "int"
    if is_integer:
        check_choice(f"{role}.num_bits", fields["num_bits"], (4, 8))
    is_flexible = is_integer and (role != "weights" or fields["strategy"] != "tensor")
    check_choice(f"{role}.symmetric", fields.get("symmetric", True), (True, False) if is_flexible else (True,))
    orders = (None, False, "weight", "static", *(_SCATTERING_ORDERS if is_integer else ()))
    check_choice(f"{role}.actorder", fields.get("actorder"), orders)
    group_size = None if fields.get("group_size") == -1 else fields.get("group_size")
    found = (fields["num_bits"], fields["strategy"], group_size, fields.get("block_structure"), fields["type"])
    for format, arguments in known.items():
        if arguments == found:
            return format
    raise ValueError(f"{role} has {dict(zip(_Arguments._fields, found, strict=True))}, which is no format of scalemm")


def _fields(format: str, known: Mapping[str, _Arguments], dynamic: bool | str) -> Config:
    fields = {**known[format]._asdict(), "symmetric": True, "dynamic": dynamic}
    return fields | ({"scale_dtype": _NARROW_SCALES[format][0]} if format in _NARROW_SCALES else {})


def _layout_of(scheme: Scheme) -> str:
    if FORMATS[scheme.format].is_integer:
        return compressed_integers.layout_of(scheme)
    return _NARROW_SCALES.get(scheme.format, _WIDE_SCALES)[1]


def _group(scheme: Scheme, targets: list[str]) -> Config:
    inputs = None
    if scheme.calibrated:
        inputs = _fields(static_format(scheme.format), _INPUT_ARGUMENTS, scheme.format == "nvfp4" and "local")
    elif scheme.input_format is not None:
        inputs = _fields(scheme.input_format, _INPUT_ARGUMENTS, True)
    weights = _fields(scheme.format, _WEIGHT_ARGUMENTS, False) | {"symmetric": not scheme.has_zero_points}
    return {
        "targets": targets,
        "format": _layout_of(scheme),
        "weights": weights | ({"actorder": "group"} if scheme.has_order else {}),
        "input_activations": inputs,
    }


def _with_inputs(format: str, inputs: Config | None) -> Scheme:
    """Inputs that would need zero points stay 16-bit, which is more exact."""
    if inputs is None:
        return Scheme(format)
    input_format = _format_of("input_activations", inputs := _spelled_out(inputs), _INPUT_ARGUMENTS)
    check_choice("input_activations.dynamic", inputs.get("dynamic", False), (True, False, "local"))
    if not inputs.get("symmetric", True):
        return Scheme(format)
    if inputs.get("dynamic") in (True,):
        return Scheme(format, input_format)
    check_choice("the format of static input_activations", input_format, (static_format(format),))
    return calibrated(format)


def _targets(contents: Contents) -> dict[Scheme, list[str]]:
    """transformers takes the scheme of experts from the first group with a regular expression that mentions them."""
    patterns = {
        name: "re:" + r"\d+".join(map(re.escape, re.split(r"\d+(?=.*\.)", name))) + "$"
        for name in contents.schemes
        if _NUMBERED_EXPERT.search(name) and {*contents.aliases[name]} <= {name}
    }
    schemes_of = defaultdict(set)
    for name, pattern in patterns.items():
        schemes_of[pattern].add(contents.schemes[name])
    targets: dict[Scheme, dict[str, None]] = defaultdict(dict)
    for name, scheme in contents.schemes.items():
        is_general = name in patterns and len(schemes_of[patterns[name]]) == 1
        targets[scheme] |= dict.fromkeys([patterns[name]] if is_general else [name, *contents.aliases[name]])
    return {scheme: list(names) for scheme, names in targets.items()}


class CompressedTensors(FloatFamily):
    name = "compressed-tensors"
    methods = ("compressed-tensors", "compressed_tensors", "sparseml")
    layouts = dict.fromkeys(_FLOAT_ARGUMENTS, _FP8) | {"mxfp4": _FP8._replace(data=_NVFP4.data), "nvfp4": _NVFP4}
    parts = (*parts_of(layouts), *compressed_integers.PARTS)
    formats = tuple(_WEIGHT_ARGUMENTS)
    read_by_transformers = ("Linear", "subclass of Linear", "numbered experts", "Llama4TextExperts")
    needs_whole_blocks = True

    @classmethod
    def claims(cls, settings: Config) -> bool:
        """Its early versions left `quant_method` out."""
        return super().claims(settings) or settings.keys() & {"quant_method", "quant_algo", "config_groups"} == {
            "config_groups"
        }

    @cached_property
    def _groups(self) -> tuple[dict[str, Config], list[tuple[re.Pattern[str], Config]]]:
        """By target, and those of the targets that are regular expressions, in the order in which they count."""
        groups = [group for group in self.settings["config_groups"].values() if not _is_for_attention(group)]
        if len(groups) == 1:
            return {"Linear": groups[0]}, []
        named = {target: group for group in groups for target in group["targets"]}
        return named, [(re.compile(target[3:]), named[target]) for target in sorted(named) if target.startswith("re:")]

    def _group_of(self, names: Sequence[str]) -> Config:
        """An exact name comes before a regular expression, and that before a class."""
        named, patterns = self._groups
        for name in names:
            if name in named:
                return named[name]
            for pattern, group in patterns:
                if pattern.match(name):
                    return group
        if "Linear" not in named:
            raise ValueError("none of config_groups has it among its targets")
        return named["Linear"]

    def _scheme(self, names: Sequence[str]) -> Scheme:
        settings = self.settings
        if (settings.get("transform_config") or {}).get("config_groups"):
            raise ValueError("transform_config is set, but scalemm applies no transforms")
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        check_choice("sparsity_config.format", sparsity, ("dense",))
        group = self._group_of(names)
        check_choice("output_activations", group.get("output_activations"), (None,))
        format = _format_of("weights", weights := _spelled_out(group["weights"]), _WEIGHT_ARGUMENTS)
        own = (_layout_of(Scheme(format)),)
        # Integer weights with FP8 inputs have been written as "float-quantized".
        layouts = (*compressed_integers.LAYOUTS, _WIDE_SCALES[1]) if FORMATS[format].is_integer else own
        check_choice(
            "format", group.get("format") or settings["format"], (*layouts, "naive-quantized", "mixed-precision")
        )
        return _with_inputs(format, group.get("input_activations"))._replace(
            has_zero_points=not weights.get("symmetric", True),
            has_order=weights.get("actorder") in _SCATTERING_ORDERS,
        )

    def stored_shape(self, parts: Parts, scheme: Scheme) -> Shape:
        is_integer = FORMATS[scheme.format].is_integer
        return compressed_integers.stored_shape(parts, scheme) if is_integer else super().stored_shape(parts, scheme)

    def _read(self, parts: Parts, scheme: Scheme, shape: Shape) -> Plain:
        is_integer = FORMATS[scheme.format].is_integer
        return compressed_integers.read(parts, scheme, shape) if is_integer else super()._read(parts, scheme, shape)

    @classmethod
    def encode(cls, name: str, plain: Plain, scheme: Scheme) -> dict[str, Tensor]:
        is_integer = FORMATS[scheme.format].is_integer
        return compressed_integers.encode(name, plain, scheme) if is_integer else super().encode(name, plain, scheme)

    def cache_scheme(self) -> Config | None:
        return self.settings.get("kv_cache_scheme")

    @classmethod
    def declare(cls, name: str, plain: Plain, input_format: str | None) -> Scheme:
        scheme = cls._declare_inputs(name, plain, input_format)
        return scheme._replace(has_zero_points=plain.zero_points is not None, has_order=plain.k_order is not None)

    @staticmethod
    def _declare_inputs(name: str, plain: Plain, input_format: str | None) -> Scheme:
        if plain.input_scale is not None and input_format in (None, static_format(plain.format)):
            return calibrated(plain.format)
        if input_format == "nvfp4":  # Other readers can quantise to it only under a calibrated global scale.
            return Scheme(plain.format)
        input_format = "fp8_1x128" if input_format == "fp8_1x128_pow2" else input_format
        check_choice(f"the input_format of {name}", input_format, (None, *_INPUT_ARGUMENTS))
        return Scheme(plain.format, input_format)

    @classmethod
    def describe(cls, contents: Contents) -> Config:
        targets = _targets(contents)
        groups = [_group(scheme, names if len(targets) > 1 else ["Linear"]) for scheme, names in targets.items()]
        layouts = {group["format"] for group in groups}
        groups += filter(_is_for_attention, contents.earlier.get("config_groups", {}).values())
        packed = [
            name
            for name, scheme in contents.schemes.items()
            if scheme.format in _NARROW_SCALES or "pack" in _layout_of(scheme)
        ]
        packed = [alias for name in packed for alias in contents.aliases[name]]
        # This has transformers expand the weights as it loads them, which it can do under one scheme only.
        must_expand = len(targets) == 1 and bool(packed) and contents.fails_with_packed(packed)
        return {
            "quant_method": "compressed-tensors",
            "dequantize": must_expand or None,
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": contents.unquantized,
            "quantization_status": "compressed",
            "kv_cache_scheme": contents.cache_scheme,
        }


def _is_for_attention(group: Config) -> bool:
    """Such a group has an engine quantise its queries and its cache, and holds no weights."""
    return "weights" in group and group["weights"] is None
