"""Making layers from a checkpoint's tensors, each of which is checked by name."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from torch import Tensor

from scalemm._checks import check_choice, check_rank, choose
from scalemm._forms import Type
from scalemm._quantized import FORMATS
from scalemm.nn._experts import Experts
from scalemm.nn._families import (
    EXPERT_PROJECTIONS,
    FAMILIES,
    GPT_OSS_BLOCK_BYTES,
    GPT_OSS_HUB,
    GPT_OSS_ORIGINAL,
    Family,
    Layout,
    StackedNames,
)
from scalemm.nn._files import map_tensors, read_quantization_config
from scalemm.nn._layers import GroupedLinear, Linear
from scalemm.nn._plain import Plain, join_rows, scale_grid, stack_matrices
from scalemm.nn._schemes import Scheme
from scalemm.nn._sites import Outline

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_SCALE_DTYPES = {
    Type.F32: (*FLOATS, torch.float8_e8m0fnu),
    Type.E4M3: (torch.float8_e4m3fn,),
    Type.E8M0: (torch.uint8, torch.float8_e8m0fnu),
}
Device = torch.device | str


class Checkpoint:
    """A safetensors file, or a folder of them, with the quantisation config that lies beside them.

    `rename` is given each tensor's stored name, and returns the name to know it by, or None to leave it out.
    """

    def __init__(self, path: str | os.PathLike[str], rename: Callable[[str], str | None] | None = None) -> None:
        path = Path(path)
        self.tensors = map_tensors(path, rename)
        self.unread = dict.fromkeys(self.tensors)
        self._config = read_quantization_config(path if path.is_dir() else path.parent)
        self._family: Family | None = None
        if self._config:
            narrow = (name for name, tensor in self.tensors.items() if tensor.dtype not in FLOATS)
            subject = f"cannot load {next(narrow, path)}: quant_method"
            methods = {family.quant_method: family for family in FAMILIES.values()}
            self._family = choose(subject, self._config.get("quant_method"), methods)

    def linear(self, name: str, device: Device = "cpu") -> Linear:
        """The layer whose tensors' names start with `name`, such as "model.layers.0.mlp.down_proj"."""
        return self.read_linear(name, self._stored_outline(name), device)

    def experts(self, name: str, device: Device = "cpu") -> Experts:
        """The experts under `name`, such as "model.layers.0.mlp.experts", or gpt-oss's original "block.0.mlp"."""
        if names := self._stacked_names(name):
            blocks = f"{name}.{names.down}{names.layout.data}"
            check_rank(blocks, self._find(blocks), 4)
            count, hidden, k_blocks, _ = self._find(blocks).shape
            has_bias = f"{name}.{names.down}{names.layout.bias}" in self.tensors
            outline = Outline((count, hidden, k_blocks * FORMATS["mxfp4"].block_k), has_bias, "swiglu_oss")
        else:
            down = self._stored_outline(f"{name}.0.{EXPERT_PROJECTIONS[-1]}")
            numbered = re.compile(rf"{re.escape(name)}\.(\d+)\.")
            count = 1 + max(int(found[1]) for found in map(numbered.match, self.tensors) if found)
            outline = Outline((count, *down.shape), down.has_bias, "swiglu")
        return self.read_experts(name, outline, device)

    def is_quantized(self, name: str, outline: Outline) -> bool:
        """Also true of a layer that is quantised but incomplete, so that reading it says what is missing."""
        if outline.is_experts:
            first = (f"{name}.0.{projection}" for projection in EXPERT_PROJECTIONS)
            return self._stacked_names(name) is not None or any(map(self._is_quantized_matrix, first))
        return self._is_quantized_matrix(name)

    def read_linear(self, name: str, outline: Outline, device: Device) -> Linear:
        scheme, layout = self._scheme(name)
        plain = self._read_plain(name, scheme, layout, outline.shape, outline.has_bias)
        return plain.map(lambda part: part.to(device)).pack(Linear, scheme.input_format, outline.activation)

    def read_experts(self, name: str, outline: Outline, device: Device) -> Experts:
        count, hidden, inner = outline.shape
        names = self._stacked_names(name)
        check_choice(f"the activation of {name}", outline.activation, ("swiglu_oss" if names else "swiglu",))

        def pack(plain: Plain, input_format: str | None, activation: str | None = None) -> GroupedLinear:
            return plain.map(lambda part: part.to(device)).pack(GroupedLinear, input_format, activation)

        if names:
            gate, down = (
                self._read_plain(f"{name}.{projection}", Scheme("mxfp4"), names.layout, shape, outline.has_bias)
                for projection, shape in ((names.gate_up, (count, 2 * inner, hidden)), (names.down, outline.shape))
            )
            return Experts(pack(gate, None, "swiglu_oss"), pack(down, None))
        shapes = ((inner, hidden), (inner, hidden), (hidden, inner))
        (gate, gate_input), (up, up_input), (down, down_input) = (
            self._read_stack([f"{name}.{number}.{projection}" for number in range(count)], shape, outline.has_bias)
            for projection, shape in zip(EXPERT_PROJECTIONS, shapes, strict=True)
        )
        if gate_input == up_input and (gate_up := join_rows(gate, up)):
            return Experts(pack(gate_up, gate_input, "swiglu"), pack(down, down_input))
        return Experts(pack(gate, gate_input, "silu"), pack(down, down_input), pack(up, up_input))

    def read(self, name: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """The tensor, which may be stored in any of `shapes`, in the first of them."""
        tensor = self._find(name)
        check_choice(f"the dtype of {name}", tensor.dtype, dtypes)
        if tensor.shape not in shapes:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)} but must have shape {shapes[0]}")
        self.unread.pop(name, None)
        return tensor.reshape(shapes[0])

    def _find(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise ValueError(f"{name} is missing from the checkpoint")
        return self.tensors[name]

    def _is_quantized_matrix(self, name: str) -> bool:
        if (weight := self.tensors.get(f"{name}.weight")) is not None:
            return weight.dtype not in (*FLOATS, torch.float64)
        layouts = (layout for family in FAMILIES.values() for layout in family.layouts.values())
        return any(name + ending in self.tensors for layout in layouts for ending in (layout.data, layout.scales))

    def _stacked_names(self, name: str) -> StackedNames | None:
        """gpt-oss's original files have no config, so only their names tell."""
        for names in (GPT_OSS_HUB, GPT_OSS_ORIGINAL):
            endings = (names.layout.data, names.layout.scales)
            if any(f"{name}.{names.gate_up}{ending}" in self.tensors for ending in endings):
                return names
        return None

    def _scheme(self, name: str) -> tuple[Scheme, Layout]:
        subject = f"cannot load {name}.weight"
        if not self._is_quantized_matrix(name):
            raise ValueError(f"{subject}: the checkpoint has no quantised weight of that name")
        if self._family is None:
            raise ValueError(f"{subject}: it is quantised, but no config.json beside it has a quantization_config")
        if self._family is FAMILIES["gpt-oss"]:
            raise ValueError(f"{subject}: it is quantised, but quant_method 'mxfp4' is for gpt-oss's experts alone")
        try:
            scheme = self._family.read_scheme(self._config, name)
        except ValueError as error:
            raise ValueError(f"{subject}: in the quantisation config, {error}") from error
        except KeyError as error:
            raise ValueError(f"{subject}: the quantisation config lacks {error}") from error
        except (AttributeError, TypeError, re.error) as error:
            raise ValueError(f"{subject}: the quantisation config is malformed: {error}") from error
        return scheme, self._family.layouts[scheme.format]

    def _stored_outline(self, name: str) -> Outline:
        scheme, layout = self._scheme(name)
        data = self._find(name + layout.data)
        check_rank(name + layout.data, data, 2)
        shape = (data.shape[0], data.shape[1] * FORMATS[scheme.format].elements_per_byte)
        return Outline(shape, name + layout.bias in self.tensors)

    def _read_stack(self, names: list[str], shape: tuple[int, int], has_bias: bool) -> tuple[Plain, str | None]:
        scheme, layout = self._scheme(names[0])
        for name in names:
            if self._scheme(name)[0] != scheme:
                raise ValueError(f"{name}.weight must be quantised in the same way as {names[0]}.weight")
        matrices = [self._read_plain(name, scheme, layout, shape, has_bias) for name in names]
        return stack_matrices(matrices), scheme.input_format

    def _read_plain(self, name: str, scheme: Scheme, layout: Layout, shape: tuple[int, ...], has_bias: bool) -> Plain:
        spec = FORMATS[scheme.format]
        *stack, rows, k = shape
        if k % spec.elements_per_byte:
            raise ValueError(f"{name}{layout.data} cannot be {scheme.format}, as the layer has {k} input features")
        grid = scale_grid(scheme.format, rows, k)
        row_shape = (grid[1], GPT_OSS_BLOCK_BYTES) if stack else (k // spec.elements_per_byte,)
        data_dtype = torch.uint8 if spec.element == Type.E2M1 else torch.float8_e4m3fn
        data = self.read(name + layout.data, (data_dtype,), (*stack, rows, *row_shape)).flatten(len(stack) + 1)
        # Writers differ on whether a scale for the tensor, or for each row, has axes of length one.
        shapes = [(*stack, *grid), *([(grid[0],)] if not spec.block_k else []), *([()] if not spec.block_rows else [])]
        scales = self.read(name + layout.scales, _SCALE_DTYPES[spec.scale], *shapes)
        values = (scales.view(torch.float8_e8m0fnu) if spec.scale == Type.E8M0 else scales).float()
        if not values.isfinite().all():
            raise ValueError(f"{name}{layout.scales} holds NaN or infinity")
        return Plain(
            scheme.format,
            data,
            values if spec.scale == Type.F32 else scales.view(torch.uint8),
            self._read_factor(name, layout.global_scale, layout),
            self._read_factor(name, layout.input_scale if scheme.calibrated else None, layout),
            self.read(name + layout.bias, FLOATS, (*stack, rows)) if has_bias else None,
        )

    def _read_factor(self, name: str, ending: str | None, layout: Layout) -> Tensor | None:
        if ending is None:
            return None
        stored = self.read(name + ending, FLOATS, (), (1,)).float()
        factor = 1 / stored if layout.divides else stored
        if not (stored.isfinite() and factor.isfinite() and factor >= 0):
            rule = "positive" if layout.divides else "not negative"
            raise ValueError(f"{name}{ending} is {stored.item()} but must be finite and {rule}")
        return factor
