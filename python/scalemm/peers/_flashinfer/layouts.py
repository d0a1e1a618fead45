"""FlashInfer's helpers that tile scales and shuffle rows, and their inverses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import prod

from scalemm._arrays import New, Tensor, framework_of
from scalemm._checks import check_choice, check_count, check_rank, round_up
from scalemm._forms import NOTHING, Operand, Repack, RowOrder, ScaleLayout, Type, Types
from scalemm._scale_notes import Note, note_of, with_note
from scalemm._tracing import traceable

_BLOCK = 16
"""Moving scales does not depend on how many elements each stands for, so any block will do."""


@cache
def _tiling(name: str, stacked: bool, inverse: bool, tiled_order: RowOrder) -> Repack:
    linear = Operand("its elements", NOTHING, name, Types.or_bytes(Type.E8M0, recast=True), 1, _BLOCK)
    tiled = replace(linear, scale_layout=ScaleLayout.TILED_128X4, row_order=tiled_order)
    return Repack(tiled, linear, stacked) if inverse else Repack(linear, tiled, stacked)


def _move(
    name: str, source: Tensor, linear_shape: Sequence[int], inverse: bool, tiled_order: RowOrder = RowOrder.IN_ORDER
) -> Tensor:
    framework = framework_of(source, name)
    *stack, rows, blocks = linear_shape
    tiled_shape = (prod(stack) * round_up(rows, 128) * round_up(blocks, 4),)
    target = New(linear_shape if inverse else tiled_shape, source.dtype)
    form = _tiling(name, bool(stack), inverse, tiled_order)
    return framework.call(form, source, (prod(stack), rows, blocks * _BLOCK, None, source, None, target))[-1]


@traceable
def block_scale_interleave(unswizzled_sf: Tensor) -> Tensor:
    """Turns one-byte scales ([G,] rows, blocks) into a flat 128x4 buffer, each matrix padded with zeros."""
    framework_of(unswizzled_sf, "unswizzled_sf")
    check_rank("unswizzled_sf", unswizzled_sf, 2, 3)
    return with_note(
        _move("unswizzled_sf", unswizzled_sf, unswizzled_sf.shape, False), Note(rows=unswizzled_sf.shape[-2])
    )


nvfp4_block_scale_interleave = block_scale_interleave


@traceable
def block_scale_deinterleave(swizzled_sf: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `block_scale_interleave`, given the `shape` that the scales had before it."""
    check_choice("the length of shape", len(shape), (2, 3))
    for size in shape:
        check_count("a size in shape", size, 0)
    if (layout := note_of(swizzled_sf).layout) in ("linear", "8x4"):
        raise ValueError(f"swizzled_sf was made in the {layout} layout but must be in the 128x4 layout")
    return _move("swizzled_sf", swizzled_sf, tuple(shape), True)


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
    if _checked_ways(input_tensor, epilogue_tile_m) == 4:
        tiles = _move("input_tensor", input_tensor, input_tensor.shape, False, RowOrder.SHUFFLED)
        return with_note(tiles, Note("shuffled 128x4"))
    tiles = block_scale_interleave(shuffle_matrix_a(input_tensor, epilogue_tile_m))
    return with_note(tiles, Note(f"epilogue_tile_m={epilogue_tile_m}"))
