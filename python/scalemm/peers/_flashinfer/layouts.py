"""FlashInfer's helpers that tile scales and shuffle rows, and their inverses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import prod

from scalemm._arrays import New, Tensor, framework_of
from scalemm._checks import ceil_div, check_choice, check_count, check_rank, round_up
from scalemm._forms import NOTHING, Operand, Repack, RowOrder, ScaleLayout, Type, Types
from scalemm._scale_notes import Note, note_of, with_note
from scalemm._tracing import traceable
from scalemm.peers._flashinfer.calls import padded

__all__ = [
    "block_scale_deinterleave",
    "block_scale_interleave",
    "nvfp4_block_scale_interleave",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
    "unshuffle_matrix_a",
]

_BLOCK = 16
"""Moving scales does not depend on how many elements each stands for, so any block will do."""


@cache
def _tiling(name: str, stacked: bool, inverse: bool, layout: ScaleLayout, tiled_order: RowOrder) -> Repack:
    linear = Operand("its elements", NOTHING, name, Types.or_bytes(Type.E8M0, recast=True), 1, _BLOCK)
    tiled = replace(linear, scale_layout=layout, row_order=tiled_order)
    return Repack(tiled, linear, stacked) if inverse else Repack(linear, tiled, stacked)


def _move(form: Repack, source: Tensor, linear_shape: Sequence[int], shape: Sequence[int]) -> Tensor:
    *stack, rows, blocks = linear_shape
    args = prod(stack), rows, blocks * _BLOCK, None, source, None, New(shape, source.dtype)
    return framework_of(source, form.source.scale_name).call(form, source, args)[-1]


def tile_scales(
    name: str, linear: Tensor, layout: ScaleLayout = ScaleLayout.TILED_128X4, order: RowOrder = RowOrder.IN_ORDER
) -> Tensor:
    *stack, rows, blocks = linear.shape
    size = prod(stack) * round_up(rows, 8 if layout == ScaleLayout.TILED_8X4 else 128) * round_up(blocks, 4)
    return _move(_tiling(name, bool(stack), False, layout, order), linear, linear.shape, (size,))


def groups_last(tensor: Tensor, axes: Sequence[int] = (1, 2, 0)) -> Tensor:
    return tensor.permute(axes) if hasattr(tensor, "permute") else tensor.transpose(axes)


def six_axis_view(tiles: Tensor, groups: int, rows: int, blocks: int) -> Tensor:
    """Each group's 128x4 buffer, in the shape that `grouped_gemm_nt_masked` documents."""
    return groups_last(tiles.reshape(groups, ceil_div(rows, 128), ceil_div(blocks, 4), 32, 4, 4), (3, 4, 1, 5, 2, 0))


@traceable
def block_scale_interleave(unswizzled_sf: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Turns scales ([G,] rows, blocks) of one or two bytes into a flat 128x4 buffer, each matrix padded with zeros."""
    framework_of(unswizzled_sf, "unswizzled_sf")
    check_rank("unswizzled_sf", unswizzled_sf, 2, 3)
    *stack, rows, blocks = unswizzled_sf.shape
    if unswizzled_sf.itemsize == 2:
        whole = padded(unswizzled_sf, round_up(rows, 128), round_up(blocks, 4))
        tiles = (
            whole.reshape(prod(stack) * ceil_div(rows, 128), 4, 32, ceil_div(blocks, 4), 4).swapaxes(1, 3).reshape(-1)
        )
    else:
        tiles = tile_scales("unswizzled_sf", unswizzled_sf)
    if out is None:
        return with_note(tiles, Note(rows=rows))
    if out.shape != tiles.shape or out.dtype != tiles.dtype:
        raise ValueError(f"out is {out.dtype} {tuple(out.shape)} but must be {tiles.dtype} {tuple(tiles.shape)}")
    out[...] = tiles
    return out


nvfp4_block_scale_interleave = block_scale_interleave


@traceable
def block_scale_deinterleave(swizzled_sf: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `block_scale_interleave` for one-byte scales, given the `shape` that they had before it."""
    framework_of(swizzled_sf, "swizzled_sf")
    check_choice("the length of shape", len(shape), (2, 3))
    for size in shape:
        check_count("a size in shape", size, 0)
    note = note_of(swizzled_sf)
    if note.layout in ("linear", "8x4"):
        raise ValueError(f"swizzled_sf was made in the {note.layout} layout but must be in the 128x4 layout")
    if len(shape) == 3 and shape[0] > 1 and shape[1] % 128 and note.rows == shape[0] * shape[1]:
        return block_scale_deinterleave(swizzled_sf, (note.rows, shape[2])).reshape(shape)
    form = _tiling("swizzled_sf", len(shape) == 3, True, ScaleLayout.TILED_128X4, RowOrder.IN_ORDER)
    return _move(form, swizzled_sf, shape, tuple(shape))


@cache
def _shuffling(inverse: bool) -> Repack:
    plain, shuffled = (Operand("input_tensor", Types.or_bytes(Type.E4M3), row_order=order) for order in RowOrder)
    return Repack(shuffled, plain) if inverse else Repack(plain, shuffled)


def _checked_ways(tensor: Tensor, epilogue_tile_m: int) -> int:
    """The library's shuffled order is that of 4 ways."""
    framework_of(tensor, "input_tensor")
    check_rank("input_tensor", tensor, 2)
    check_count("epilogue_tile_m", epilogue_tile_m)
    ways = 2 if epilogue_tile_m % 128 else 4
    if tensor.shape[0] % (8 * ways):
        raise ValueError(f"input_tensor has {tensor.shape[0]} rows but must have a multiple of {8 * ways}")
    return ways


def _transpose_row_blocks(tensor: Tensor, epilogue_tile_m: int, inverse: bool) -> Tensor:
    """Within a block of 8 x `ways` rows, row `i * ways + j` trades places with row `j * 8 + i`."""
    framework = framework_of(tensor, "input_tensor")
    ways = _checked_ways(tensor, epilogue_tile_m)
    rows, columns = tensor.shape
    # PyTorch cannot copy every one-byte dtype on every device.
    plain = framework.view(tensor, "uint8") if tensor.itemsize == 1 else tensor
    if ways == 4 and tensor.itemsize == 1 and rows and columns:  # PyTorch would copy these a byte at a time.
        args = (1, rows, columns, plain, None, New(tensor.shape, "uint8"))
        return framework.view(framework.call(_shuffling(inverse), tensor, args)[-1], tensor.dtype)
    blocks = plain.reshape(rows // (8 * ways), *((ways, 8) if inverse else (8, ways)), columns)
    return framework.view(blocks.swapaxes(1, 2).reshape(rows, columns), tensor.dtype)


@traceable
def shuffle_matrix_a(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """Puts rows in TensorRT-LLM's order. The GEMMs' `backend="trtllm"` reads that of `epilogue_tile_m=128`."""
    return _transpose_row_blocks(input_tensor, epilogue_tile_m, False)


@traceable
def unshuffle_matrix_a(input_tensor: Tensor, epilogue_tile_m: int) -> Tensor:
    """The inverse of `shuffle_matrix_a`."""
    return _transpose_row_blocks(input_tensor, epilogue_tile_m, True)


@traceable
def shuffle_matrix_sf_a(input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16) -> Tensor:
    """Shuffles linear scales (rows, blocks) as `shuffle_matrix_a` does their elements, then tiles them."""
    check_choice("num_elts_per_sf", num_elts_per_sf, (16, 32))
    if _checked_ways(input_tensor, epilogue_tile_m) == 4 and input_tensor.itemsize == 1:
        tiles = tile_scales("input_tensor", input_tensor, order=RowOrder.SHUFFLED)
        return with_note(tiles, Note("shuffled 128x4"))
    tiles = block_scale_interleave(shuffle_matrix_a(input_tensor, epilogue_tile_m))
    return with_note(tiles, Note(f"epilogue_tile_m={epilogue_tile_m}"))
