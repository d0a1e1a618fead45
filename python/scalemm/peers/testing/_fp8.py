"""FlashInfer's block-scaled FP8 for tests. Its inverse is plain PyTorch, and shares nothing with the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module

from scalemm._arrays import New, Tensor, dtype_name, framework_of
from scalemm._checks import ceil_div, check_count, check_rank
from scalemm._forms import F32, FP8, REAL, Grouping, Operand, Quantize, ScaleOrder, ScaleRule
from scalemm._scale_notes import Note, note_of, with_note
from scalemm.peers.deep_gemm.utils import math as casts

__all__ = ["dequantize_fp8", "per_block_cast_to_fp8", "per_token_cast_to_fp8", "quantize_fp8"]

_E4M3_LARGEST = 448


def _tile_size(size: int, tiles: int) -> int:
    """The one length, among that which divides the axis and the powers of two, that gives this many tiles."""
    even = [size // tiles] if tiles and size % tiles == 0 else []
    fitting = {step for step in (*even, *(1 << i for i in range(31))) if step and ceil_div(size, step) == tiles}
    if tiles > 1 and len(fitting) > 1:
        raise ValueError(f"{tiles} tiles along an axis of {size} could be of any length in {fitting}: pass tile_shape")
    return min(fitting, default=1)


def _spread(scales: Tensor, tile: Sequence[int], shape: Sequence[int]) -> Tensor:
    for axis, (step, size) in enumerate(zip(tile, shape, strict=True)):
        scales = scales.repeat_interleave(step, axis).narrow(axis, 0, size)
    return scales


def _kernels_take(x: Tensor, tile_shape: Sequence[int]) -> bool:
    """The library's tiles lie within one matrix, and are whole multiples of 16 along K."""
    return (
        x.device.type in ("cpu", "cuda")
        and x.numel() > 0
        and dtype_name(x.dtype) in ("float32", "float16", "bfloat16")
        and tile_shape[-1] % 16 == 0
        and (x.ndim == 2 or tile_shape[0] == 1)
    )


@cache
def _form(block_rows: int, block_k: int, stacked: bool, order: ScaleOrder) -> Quantize:
    rule = ScaleRule.POW2_EPSILON_ROUNDED
    quantized = Operand("the elements", FP8, "the scales", F32, block_rows, block_k, scale_order=order, scale_rule=rule)
    return Quantize(Operand("x", REAL), quantized, Grouping.BATCHED if stacked else Grouping.DENSE, floors_amax=True)


def _quantize_in_torch(x: Tensor, grid: Sequence[int], tile_shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    torch = import_module("torch")
    x = x.detach().float() if x.itemsize == 1 else x.detach()
    padded = x.new_zeros([tiles * step for tiles, step in zip(grid, tile_shape, strict=True)])
    padded[tuple(map(slice, x.shape))] = x.abs()
    tiled = padded.view([size for pair in zip(grid, tile_shape, strict=True) for size in pair])
    amax = tiled.amax(tuple(range(1, tiled.ndim, 2))).clamp(min=1e-4)
    scales = (amax / amax.new_full((), _E4M3_LARGEST)).log2().ceil().exp2()
    values = x / (_spread(scales, tile_shape, x.shape) + 1e-8)
    # A logarithm that was rounded to 16 bits can leave a value past e4m3's range.
    return values.clamp(-_E4M3_LARGEST, _E4M3_LARGEST).to(torch.float8_e4m3fn), scales.float()


def quantize_fp8(
    x: Tensor, scale_shape: Sequence[int], tile_shape: Sequence[int], scale_major_mode: str
) -> tuple[Tensor, Tensor]:
    """Quantises a 2-D or 3-D tensor to e4m3 with a power-of-two f32 scale for each tile, to FlashInfer's bits.

    `tile_shape` follows the axes of `x`. The scales do too in mode "K"; otherwise their last two axes are swapped.
    The arithmetic has the dtype of `x`.
    """
    check_rank("x", x, 2, 3)
    if len(tile_shape) != x.ndim:
        raise ValueError(f"tile_shape is {tuple(tile_shape)} but must have a size for each of the {x.ndim} axes of x")
    for step in tile_shape:
        check_count("a size in tile_shape", step)
    grid = [ceil_div(size, step) for size, step in zip(x.shape, tile_shape, strict=True)]
    wanted = tuple(grid if scale_major_mode == "K" else (*grid[:-2], grid[-1], grid[-2]))
    if tuple(scale_shape) != wanted:
        raise ValueError(f"scale_shape is {tuple(scale_shape)} but must be {wanted} in mode {scale_major_mode!r}")

    note = Note(tile=tuple(tile_shape))
    if not _kernels_take(x, tile_shape):
        data, scales = _quantize_in_torch(x, grid, tile_shape)
        return data, with_note(scales if scale_major_mode == "K" else scales.mT.contiguous(), note)
    form = _form(
        tile_shape[-2], tile_shape[-1], x.ndim == 3, ScaleOrder.K if scale_major_mode == "K" else ScaleOrder.MN
    )
    results = New(x.shape, "float8_e4m3fn"), New(wanted, "float32")
    _, data, scales = framework_of(x, "x").call(form, x, (x.detach(), *results))
    return data, with_note(scales, note)


def dequantize_fp8(
    x: Tensor, x_scale: Tensor, scale_major_mode: str, *, tile_shape: Sequence[int] | None = None
) -> Tensor:
    """The f32 values of what `quantize_fp8` returned.

    For scales from elsewhere, the shapes must leave one choice of tiles, or else `tile_shape` must be given.
    """
    check_rank("x", x, 2, 3)
    check_rank("x_scale", x_scale, x.ndim)
    scales = x_scale if scale_major_mode == "K" else x_scale.mT
    tile = tile_shape or (note_of(x_scale).tile or ())[-x.ndim :]
    if tile_shape is None and (len(tile) != x.ndim or tuple(map(ceil_div, x.shape, tile)) != tuple(scales.shape)):
        tile = list(map(_tile_size, x.shape, scales.shape))
    for step in tile:
        check_count("a size in tile_shape", step)
    if len(tile) != x.ndim or tuple(map(ceil_div, x.shape, tile)) != tuple(scales.shape):
        raise ValueError(
            f"x_scale has shape {tuple(x_scale.shape)} but must tile x, of shape {tuple(x.shape)}, "
            f"in mode {scale_major_mode!r}"
        )
    return x.float() * _spread(scales, tile, x.shape)


def per_token_cast_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 elements, and a power-of-two f32 scale for each 1 x 128 block."""
    return casts.per_token_cast_to_fp8(x, True)


def per_block_cast_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 elements, and a power-of-two f32 scale for each 128 x 128 block."""
    return casts.per_block_cast_to_fp8(x, True)
