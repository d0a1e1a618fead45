"""FlashInfer's other ways to find NVFP4 scales: for each token, with exact arithmetic, and "4 over 6".

No kernel has them, so they are PyTorch operations around the library's encoder, and take tens of launches.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from enum import IntEnum
from importlib import import_module
from typing import Any, NamedTuple

from scalemm._arrays import New, Tensor, framework_of
from scalemm._checks import check_choice, choose
from scalemm._forms import F32, FP4, Axes, Operand, Quantize

__all__ = [
    "NVFP4_QUANT_ENV_VARS",
    "NVFP44Over6Config",
    "NVFP44Over6ErrMode",
    "current_nvfp4_4over6_config",
    "make_nvfp4_global_scale",
    "nvfp4_e4m3_max",
    "nvfp4_per_token_scale_inv",
    "resolve_nvfp4_4over6",
]

FROM_ENVIRONMENT: Any = "from the environment"
NVFP4_QUANT_ENV_VARS = _SWITCH, _USE_256, _MODE, _FAST_ERROR, _EXACT, _OLDER_EXACT = (
    "FLASHINFER_NVFP4_4OVER6",
    "FLASHINFER_NVFP4_4OVER6_E4M3_USE_256",
    "FLASHINFER_NVFP4_4OVER6_ERR_MODE",
    "FLASHINFER_NVFP4_4OVER6_ERR_USE_FAST_MATH",
    "FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH",
    "TRTLLM_DISABLE_FP4_QUANT_FAST_MATH",
)
_F32_LARGEST = 3.4028234663852886e38
_CODES = Operand("the values", F32, axes=Axes.FOLDED), Operand("the elements", FP4, axes=Axes.FOLDED)
_ENCODE, _DECODE = Quantize(*_CODES), Quantize(*_CODES, inverse=True)


class NVFP44Over6ErrMode(IntEnum):
    MAE = 0
    MSE = 1


@dataclass(frozen=True)
class NVFP44Over6Config:
    """Each block maps its largest magnitude to 4 or to 6, whichever errs less. Decoding is as for any NVFP4."""

    e4m3_max: int = 448
    err_mode: NVFP44Over6ErrMode | str = NVFP44Over6ErrMode.MAE
    err_use_fast_math: bool = False

    def __post_init__(self) -> None:
        check_choice("e4m3_max", self.e4m3_max, (256, 448))
        modes = {key: mode for mode in NVFP44Over6ErrMode for key in (mode, mode.name, mode.name.lower())}
        object.__setattr__(self, "err_mode", choose("err_mode", self.err_mode, modes))

    @property
    def err_mode_name(self) -> str:
        return self.err_mode if isinstance(self.err_mode, str) else self.err_mode.name


class Recipe(NamedTuple):
    four_over_six: NVFP44Over6Config | None = None
    is_exact: bool = False


def _is_set(variable: str) -> bool:
    return os.environ.get(variable) == "1"


def current_nvfp4_4over6_config() -> NVFP44Over6Config | None:
    """What the `FLASHINFER_NVFP4_4OVER6` variables ask for."""
    if not _is_set(_SWITCH):
        return None
    return NVFP44Over6Config(256 if _is_set(_USE_256) else 448, os.environ.get(_MODE, "MAE"), _is_set(_FAST_ERROR))


def resolve_nvfp4_4over6(setting: NVFP44Over6Config | None = FROM_ENVIRONMENT) -> NVFP44Over6Config | None:
    if setting is FROM_ENVIRONMENT:
        return current_nvfp4_4over6_config()
    if setting is not None and not isinstance(setting, NVFP44Over6Config):
        raise ValueError(f"nvfp4_4over6 is {setting!r} but must be an NVFP44Over6Config or None")
    return setting


def recipe_of(nvfp4_4over6: NVFP44Over6Config | None) -> Recipe:
    return Recipe(resolve_nvfp4_4over6(nvfp4_4over6), _is_set(_EXACT) or _is_set(_OLDER_EXACT))


def nvfp4_e4m3_max(nvfp4_4over6_config: NVFP44Over6Config | None = None) -> float:
    """The scale that a tensor's largest block should get."""
    return float((nvfp4_4over6_config or NVFP44Over6Config).e4m3_max)


def nvfp4_per_token_scale_inv(nvfp4_4over6_config: NVFP44Over6Config | None) -> float:
    return 1 / (6 * nvfp4_e4m3_max(nvfp4_4over6_config))


def make_nvfp4_global_scale(
    input_tensor: Tensor,
    per_token_activation: bool,
    global_scale: float | None = None,
    nvfp4_4over6_config: NVFP44Over6Config | None = None,
) -> Tensor:
    """The `a_global_sf` that `nvfp4_quantize` expects with these settings, as one f32."""
    value = nvfp4_per_token_scale_inv(nvfp4_4over6_config) if per_token_activation else global_scale
    if value is not None:
        return framework_of(input_tensor, "input_tensor").full(input_tensor, (1,), value, "float32")
    amax = input_tensor.abs().max().float()
    return (6 * nvfp4_e4m3_max(nvfp4_4over6_config) / amax).clamp(max=_F32_LARGEST).reshape(1)


def token_scales(recipe: Recipe, row_amax: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's multiplier, which is `base` times its largest magnitude, and the global scale that undoes it."""
    if not recipe.is_exact:
        multipliers = row_amax * base
        return multipliers, (1 / multipliers).where(multipliers != 0, 0)
    global_scales = (1 / base / row_amax).clamp(max=_F32_LARGEST)
    multipliers = 1 / global_scales
    return multipliers.where(row_amax != 0, 0) if recipe.four_over_six else multipliers, global_scales


def quantize_by(recipe: Recipe, x: Tensor, global_scale: Tensor, row_amax: Tensor | None) -> tuple[Tensor, Tensor]:
    """Elements and linear scales of `x` (..., rows, K). The other tensors broadcast over (..., rows, blocks, 16)."""
    torch = import_module("torch")
    if not torch.is_tensor(x):
        raise NotImplementedError("per_token_activation, nvfp4_4over6 and exact NVFP4 arithmetic need PyTorch tensors")
    framework = framework_of(x, "the input")
    blocks = x.detach().float().unflatten(-1, (-1, 16)).contiguous()
    amax = blocks.abs().amax(-1, keepdim=True)
    amax = amax.where(amax.isfinite(), torch.nan)
    inverse = 1 / global_scale

    def encode(ideal_scales: Tensor) -> tuple[Tensor, Tensor]:
        scales = ideal_scales.where(amax != 0, 0).clamp(max=448).to(torch.float8_e4m3fn).float()
        values = (blocks * (1 / (scales * inverse)).clamp(max=_F32_LARGEST)).where(amax != 0, 0)
        return framework.call(_ENCODE, x, (values, New((*values.shape[:-1], 8), "uint8")))[1], scales

    def error(config: NVFP44Over6Config, codes: Tensor, scales: Tensor) -> Tensor:
        values = framework.call(_DECODE, x, (New(blocks.shape, "float32"), codes))[0] * scales
        if config.err_use_fast_math:
            differences = values - blocks * global_scale
        elif row_amax is None:
            differences = values * inverse - blocks
        else:
            differences = values * row_amax / amax.new_full((), 6 * config.e4m3_max) - blocks
        terms = differences.square() if config.err_mode == NVFP44Over6ErrMode.MSE else differences.abs()
        return sum(terms.split(1, -1))  # In FlashInfer's order, which decides near ties.

    if recipe.four_over_six is None:
        codes, scales = encode(amax * (global_scale * (1 / 6)))
    else:
        ideal = amax / amax.new_full((), 6) * global_scale  # A GPU would multiply by a plain number's reciprocal.
        to_four, to_six = encode(ideal * 1.5), encode(ideal)
        is_four_better = error(recipe.four_over_six, *to_four) < error(recipe.four_over_six, *to_six)
        codes, scales = (four.where(is_four_better, six) for four, six in zip(to_four, to_six, strict=True))
    return codes.flatten(-2), scales.squeeze(-1).to(torch.float8_e4m3fn).view(torch.uint8)
