"""The families that store FP8 and FP4 as scalemm holds them, and so differ only in names and in their configs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from scalemm import FORMATS
from scalemm.nn._checkpoints.families.family import FLOATS, Family, Parts, Scheme, Shape, check_finite
from scalemm.nn._plain import Plain

_DATA_DTYPES = {"float8_e4m3fn": (torch.float8_e4m3fn,), "uint8": (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)}
_SCALE_DTYPES = {
    "float32": (*FLOATS, torch.float8_e8m0fnu),
    "float8_e4m3fn": (torch.float8_e4m3fn,),
    "float8_e8m0fnu": (torch.uint8, torch.float8_e8m0fnu),
}


class Layout(NamedTuple):
    """The names of a layer's tensors. Where writers differ, we write the first."""

    data: tuple[str, ...]
    scales: tuple[str, ...]
    global_scale: tuple[str, ...] = ()
    input_scale: tuple[str, ...] = ()
    divides: bool = False
    """Whether the global and input scales are divisors."""
    scalar_shape: Shape = (1,)


def parts_of(layouts: Mapping[str, Layout]) -> tuple[str, ...]:
    synonyms = ((*each.data, *each.scales, *each.global_scale, *each.input_scale) for each in layouts.values())
    return tuple(dict.fromkeys(part for parts in synonyms for part in parts))


def static_format(weight_format: str) -> str:
    """The format that a calibrated input scale is for."""
    if FORMATS[weight_format].is_integer:
        return "int8"
    return "nvfp4" if weight_format == "nvfp4" else "fp8"


def calibrated(weight_format: str) -> Scheme:
    """NVFP4 inputs stay 16-bit, as in engines on cards that have no FP4 tensor cores."""
    return Scheme(weight_format, None if weight_format == "nvfp4" else static_format(weight_format), calibrated=True)


class FloatFamily(Family):
    layouts: ClassVar[Mapping[str, Layout]]
    """By format."""

    def stored_shape(self, parts: Parts, scheme: Scheme) -> Shape:
        data = self._data(parts, scheme)
        if data.ndim not in (2, 3) or not data.numel():
            name = parts.name(parts.first(self.layouts[scheme.format].data))
            raise ValueError(f"{name} has shape {tuple(data.shape)} but must be a matrix or a stack of them")
        return (*data.shape[:-1], data.shape[-1] * FORMATS[scheme.format].elements_per_byte)

    def _data(self, parts: Parts, scheme: Scheme, *shapes: Shape) -> Tensor:
        part = parts.first(self.layouts[scheme.format].data)
        return parts.read(part, _DATA_DTYPES[FORMATS[scheme.format].data_dtype], *shapes)

    def _read(self, parts: Parts, scheme: Scheme, shape: Shape) -> Plain:
        spec, layout, (*stack, rows, k) = FORMATS[scheme.format], self.layouts[scheme.format], shape
        if k % spec.elements_per_byte:
            raise ValueError(f"{parts.layer} cannot be {scheme.format}, as the layer has {k} input features")
        data = self._data(parts, scheme, (*stack, rows, k // spec.elements_per_byte))
        data = data.view(torch.uint8).contiguous().view(getattr(torch, spec.data_dtype))
        plain = Plain(scheme.format, data, _read_scales(parts, parts.first(layout.scales), scheme, shape))
        if layout.global_scale:
            part = parts.first(layout.global_scale)
            stored, factor = _read_factor(parts, part, layout, stack)
            if not (valid := stored.isfinite() & factor.isfinite() & (factor >= 0)).all():
                rule = "positive" if layout.divides else "not negative"
                raise ValueError(f"{parts.name(part)} is {stored[~valid][0].item()} but must be finite and {rule}")
            plain = plain._replace(global_scale=factor)
        if layout.input_scale and (part := parts.first(layout.input_scale)) in parts.tensors:
            _, factor = _read_factor(parts, part, layout, stack)
            # Calibration leaves zero or infinity in a layer that no token reached.
            if scheme.calibrated and (valid := factor.isfinite() & (factor > 0)).any():
                plain = plain._replace(input_scale=factor.where(valid, factor[valid].max()))
        return plain

    @classmethod
    def encode(cls, name: str, plain: Plain, scheme: Scheme) -> dict[str, Tensor]:
        spec, layout, scales = FORMATS[plain.format], cls.layouts[plain.format], plain.scales
        if plain.global_scale is not None and not layout.global_scale:
            raise ValueError(f"{name} has a global scale, which no checkpoint of {plain.format} holds")
        scales = scales.view(getattr(torch, spec.stored_scale_dtype))
        tensors = {layout.data[0]: plain.data}
        tensors[layout.scales[0]] = scales if spec.block_rows else scales.reshape(layout.scalar_shape)
        if plain.bias is not None:
            tensors["bias"] = plain.bias
        global_scale = torch.ones((), device="cpu") if plain.global_scale is None else plain.global_scale
        factors = {
            layout.global_scale: global_scale,
            layout.input_scale: plain.input_scale if scheme.calibrated else None,
        }
        for names, factor in factors.items():
            if names and factor is not None:
                stored = (1 / factor.cpu()).nan_to_num() if layout.divides else factor
                tensors[names[0]] = stored.reshape(layout.scalar_shape)
        return {f"{name}.{part}": tensor for part, tensor in tensors.items()}


def _read_scales(parts: Parts, part: str, scheme: Scheme, shape: Shape) -> Tensor:
    spec, (*stack, rows, k) = FORMATS[scheme.format], shape
    row_blocks, k_blocks = spec.scale_grid(rows, k)
    # Writers differ in their axes of length one, and one scale may serve a whole stack.
    shapes = [(*stack, row_blocks, k_blocks), (*stack, row_blocks, 1, k_blocks, 1)]
    shapes += [] if spec.block_k else [(*stack, row_blocks)]
    shapes += [] if spec.block_rows else [tuple(stack)]
    is_shared = not spec.block_rows and part in parts.tensors and parts.tensors[part].numel() == 1
    # Bytes are exponents only where the config asks for powers of two.
    as_bytes = (torch.uint8,) if spec.scale_dtype == "float32" and scheme.input_format == "fp8_1x128_pow2" else ()
    scales = parts.read(part, (*_SCALE_DTYPES[spec.scale_dtype], *as_bytes), *([] if is_shared else shapes))
    if is_shared:
        scales = scales.reshape(()).expand(shapes[0])
    check_finite(parts.name(part), scales)
    if spec.has_tiled_scales:
        return scales.view(torch.uint8).contiguous()
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float().contiguous()


def _read_factor(parts: Parts, part: str, layout: Layout, stack: list[int]) -> tuple[Tensor, Tensor]:
    """A number for each matrix, as it is stored and as a multiplier."""
    is_shared = part in parts.tensors and parts.tensors[part].numel() == 1
    stored = parts.read(part, FLOATS, *([] if is_shared else [(*stack, *[1] * ones) for ones in range(3)])).float()
    stored = stored.reshape(()).expand(stack) if is_shared else stored
    return stored, 1 / stored if layout.divides else stored
