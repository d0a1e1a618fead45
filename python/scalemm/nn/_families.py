"""The table of checkpoint families: what each calls a layer's tensors, and how it marks its config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from scalemm.nn import _schemes
from scalemm.nn._schemes import Config, Scheme, Schemes

EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
"""Outside gpt-oss, each is a linear layer of its own, named `<experts>.<number>.<projection>`."""

GPT_OSS_BLOCK_BYTES = 16


class Layout(NamedTuple):
    """The endings of a layer's tensor names."""

    data: str
    scales: str
    global_scale: str | None = None
    input_scale: str | None = None
    bias: str = ".bias"
    divides: bool = False
    """Whether the global and input scales are divisors."""
    scalar_shape: tuple[int, ...] = (1,)


class Family(NamedTuple):
    quant_method: str
    layouts: Mapping[str, Layout]
    """By format."""
    read_scheme: Callable[[Config, str], Scheme]
    write_config: Callable[[Schemes, list[str]], Config]
    """Also takes the names of the layers that are not quantised."""


_FLOAT_QUANTIZED = Layout(".weight", ".weight_scale", input_scale=".input_scale")
_COMPRESSED_TENSORS = {
    **dict.fromkeys(("fp8", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8"), _FLOAT_QUANTIZED),
    "mxfp4": _FLOAT_QUANTIZED._replace(data=".weight_packed"),
    "nvfp4": Layout(".weight_packed", ".weight_scale", ".weight_global_scale", ".input_global_scale", divides=True),
}
_DEEPSEEK = {"fp8_128x128": Layout(".weight", ".weight_scale_inv")}
_MODELOPT = {"nvfp4": Layout(".weight", ".weight_scale", ".weight_scale_2", ".input_scale", scalar_shape=())}


class StackedNames(NamedTuple):
    """gpt-oss keeps the experts of each projection in one tensor."""

    gate_up: str
    down: str
    layout: Layout


GPT_OSS_HUB = StackedNames("gate_up_proj", "down_proj", Layout("_blocks", "_scales", bias="_bias"))
GPT_OSS_ORIGINAL = StackedNames("mlp1", "mlp2", Layout("_weight.blocks", "_weight.scales", bias="_bias"))

FAMILIES = {
    "compressed-tensors": Family(
        "compressed-tensors", _COMPRESSED_TENSORS, _schemes.read_compressed_tensors, _schemes.write_compressed_tensors
    ),
    "deepseek": Family("fp8", _DEEPSEEK, _schemes.read_deepseek, _schemes.write_deepseek),
    "modelopt": Family("modelopt", _MODELOPT, _schemes.read_modelopt, _schemes.write_modelopt),
    "gpt-oss": Family("mxfp4", {"mxfp4": GPT_OSS_HUB.layout}, _schemes.read_gpt_oss, _schemes.write_gpt_oss),
}
