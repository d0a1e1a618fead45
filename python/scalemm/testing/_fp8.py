"""Block-scaled FP8 in plain PyTorch, so that a test's reference shares nothing with the kernels that it checks."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module

from scalemm._arrays import Tensor
from scalemm._checks import ceil_div, check_count, check_rank

_E4M3_LARGEST = 448
_USUAL_TILE = 128


def _tile_size(size: int, tiles: int) -> int:
    """A ragged last tile hides the size, so the usual one is preferred wherever it fits."""
    return _USUAL_TILE if ceil_div(size, _USUAL_TILE) == tiles else max(size // max(tiles, 1), 1)


def _spread(scales: Tensor, tile: Sequence[int], shape: Sequence[int]) -> Tensor:
    for axis, (step, size) in enumerate(zip(tile, shape, strict=True)):
        scales = scales.repeat_interleave(step, axis).narrow(axis, 0, size)
    return scales


def quantize_fp8(
    x: Tensor, scale_shape: Sequence[int], tile_shape: Sequence[int], scale_major_mode: str
) -> tuple[Tensor, Tensor]:
    """Quantises a 2-D or 3-D tensor to e4m3 with a power-of-two f32 scale for each tile, to FlashInfer's bits.

    `tile_shape` follows the axes of `x`. The scales do too in mode "K"; otherwise their last two axes are swapped.
    """
    torch = import_module("torch")
    check_rank("x", x, 2, 3)
    if len(tile_shape) != x.ndim:
        raise ValueError(f"tile_shape is {tuple(tile_shape)} but must have a size for each of the {x.ndim} axes of x")
    for step in tile_shape:
        check_count("a size in tile_shape", step)
    grid = [ceil_div(size, step) for size, step in zip(x.shape, tile_shape, strict=True)]
    wanted = tuple(grid if scale_major_mode == "K" else (*grid[:-2], grid[-1], grid[-2]))
    if tuple(scale_shape) != wanted:
        raise ValueError(f"scale_shape is {tuple(scale_shape)} but must be {wanted} in mode {scale_major_mode!r}")

    padded = x.new_zeros([tiles * step for tiles, step in zip(grid, tile_shape, strict=True)], dtype=torch.float32)
    padded[tuple(map(slice, x.shape))] = x.abs()
    tiled = padded.view([size for pair in zip(grid, tile_shape, strict=True) for size in pair])
    amax = tiled.amax(tuple(range(1, tiled.ndim, 2))).clamp(min=1e-4)
    scales = (amax / _E4M3_LARGEST).log2().ceil().exp2()
    data = (x / (_spread(scales, tile_shape, x.shape) + 1e-8)).to(torch.float8_e4m3fn)
    return data, scales if scale_major_mode == "K" else scales.mT.contiguous()


def dequantize_fp8(x: Tensor, x_scale: Tensor, scale_major_mode: str) -> Tensor:
    """The f32 values of what `quantize_fp8` returned. Tiles are 128 long where that fits, and else divide the axis."""
    check_rank("x", x, 2, 3)
    check_rank("x_scale", x_scale, x.ndim)
    scales = x_scale if scale_major_mode == "K" else x_scale.mT
    tile = [_tile_size(size, tiles) for size, tiles in zip(x.shape, scales.shape, strict=True)]
    if tuple(map(ceil_div, x.shape, tile)) != tuple(scales.shape):
        raise ValueError(
            f"x_scale has shape {tuple(x_scale.shape)} but must tile x, of shape {tuple(x.shape)}, "
            f"in mode {scale_major_mode!r}"
        )
    return x.float() * _spread(scales, tile, x.shape)
