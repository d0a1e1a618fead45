"""Checks of tiled scales. The library reads them as bare bytes, so a buffer in another order must stop here."""

from __future__ import annotations

from math import prod

from scalemm._arrays import Tensor, dtype_name, framework_of, strides_of
from scalemm._checks import ceil_div, round_up
from scalemm._forms import FP4, Axes, Operand, ScaleLayout
from scalemm._scale_notes import check_layout
from scalemm.peers._flashinfer.layouts import block_scale_deinterleave, block_scale_interleave

_NAN = 0xFF
"""In both e4m3 and e8m0."""


def is_on_the_host(tensor: Tensor) -> bool:
    """Whether its values can be read without waiting for a device. Those of a traced tensor cannot."""
    return type(tensor).__name__ in ("Tensor", "ndarray") and str(tensor.device) == "cpu"


def layout_name(operand: Operand) -> str:
    name = {ScaleLayout.STRIDED: "linear", ScaleLayout.TILED_8X4: "8x4"}.get(operand.scale_layout, "128x4")
    return f"shuffled {name}" if operand.row_order else name


def _extents(operand: Operand, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The matrices of an operand, the rows of each, and the blocks of a row."""
    if operand.axes == Axes.COLUMNS_FIRST:
        *stack, columns, rows = shape
    elif operand.axes == Axes.GROUPS_LAST:
        rows, columns, *stack = shape
    else:
        *stack, rows, columns = shape
    k = columns * (2 if operand.types.allowed == FP4.allowed else 1)
    return prod(stack), rows, ceil_div(k, operand.block_k)


def _has_only_spare_rows(scales: Tensor, width: int) -> bool:
    if scales.ndim != 2:
        return False
    first, second = strides_of(scales)
    return scales.shape[first >= second] in (width, 128 * width)


def _of_one_matrix(operand: Operand, scales: Tensor, rows: int, width: int, tiled_rows: int | None) -> Tensor:
    tile_rows = 8 if operand.scale_layout == ScaleLayout.TILED_8X4 else 128
    held, needed = prod(scales.shape), round_up(rows, tile_rows) * width
    if tiled_rows is not None and tiled_rows % tile_rows and tiled_rows < rows and held >= needed:
        raise ValueError(f"{operand.scale_name} was tiled for matrices of {tiled_rows} rows but must be for {rows}")
    # The scales of a longer K, or of taller tiles, begin with other bytes.
    if held > needed and not (tile_rows == 128 and _has_only_spare_rows(scales, width)):
        raise ValueError(
            f"{operand.scale_name} holds {held} bytes but the {layout_name(operand)} layout needs {needed}: "
            f"only 128x4 scales of shape (rows, {width}) may have rows to spare"
        )
    return scales


def _of_each_matrix(name: str, scales: Tensor, groups: int, rows: int, width: int, tiled_rows: int | None) -> Tensor:
    """The quantisers fold a batch into its rows, while the products read whole tiles for each matrix."""
    held, each = prod(scales.shape), round_up(rows, 128) * width
    # A Quantized shows the tiles of one matrix as 2-D, but not as uint8.
    has_group_axis = scales.ndim > 2 or (scales.ndim == 2 and dtype_name(scales.dtype) == "uint8")
    has_group_axis = has_group_axis and prod(scales.shape[1:]) == each
    if groups > 1 and rows % 128 and held == round_up(groups * rows, 128) * width:
        if held < groups * each or tiled_rows == groups * rows:
            linear = block_scale_deinterleave(scales, (groups * rows, width))
            return block_scale_interleave(linear.reshape(groups, rows, width))
        if not has_group_axis and tiled_rows not in (rows, groups * round_up(rows, 128)):
            raise ValueError(
                f"{name} has shape {tuple(scales.shape)}, which fits {groups} matrices of {rows} rows tiled apart or "
                f"as one: quantise each by itself, and stack the scales to shape ({groups}, {each})"
            )
    if held > groups * each and not has_group_axis:
        raise ValueError(f"{name} holds {held} bytes but {groups} matrices in the 128x4 layout need {groups * each}")
    return scales


def checked_tiles(operand: Operand, data: Tensor, scales: Tensor, may_spare_rows: bool = True) -> Tensor:
    """`scales` in the order in which the library reads them. What else is wrong is left for the library to name."""
    if getattr(data, "ndim", 0) < 2 or not hasattr(scales, "shape"):
        return scales
    tiled_rows = check_layout(operand.scale_name, scales, layout_name(operand)).rows
    groups, rows, blocks = _extents(operand, data.shape)
    width = round_up(blocks, 4)
    if operand.scale_layout in (ScaleLayout.STRIDED, ScaleLayout.TILED_128X4_PER_GROUP) or not groups * rows * width:
        return scales
    if operand.axes == Axes.GROUPS_LAST and scales.ndim == 6:
        return scales
    if operand.axes == Axes.FOLDED and rows % 128 and groups > 1 and scales.ndim > 2 and tiled_rows is None:
        tiled_rows = rows
    if not may_spare_rows and prod(scales.shape) > round_up(rows, 128) * width:
        raise ValueError(
            f"{operand.scale_name} has shape {tuple(scales.shape)} but must tile {rows} rows as one matrix"
        )
    if operand.axes == Axes.FOLDED or data.ndim == 2:
        return _of_one_matrix(operand, scales, groups * rows, width, tiled_rows)
    if groups == 1 and _has_only_spare_rows(scales, width):
        return scales
    return _of_each_matrix(operand.scale_name, scales, groups, rows, width, tiled_rows)


def checked_group_tiles(operand: Operand, data: Tensor, scales: Tensor, m_indptr: Tensor) -> Tensor:
    """As `checked_tiles`, where the tiles of group g start at row `(m_indptr[g] + 127 * g) // 128 * 128`.

    The library asks for a buffer that is long enough for any offsets. One that ends with the last group's tiles is
    copied into such a buffer. The host never reads offsets on a GPU, so there, scales that do not suit them become NaN.
    """
    scales = checked_tiles(operand, data, scales)
    if getattr(data, "ndim", 0) != 2 or getattr(m_indptr, "ndim", 0) != 1 or getattr(scales, "itemsize", 0) != 1:
        return scales
    _, rows, blocks = _extents(operand, data.shape)
    groups, width, held = m_indptr.shape[0] - 1, round_up(blocks, 4), prod(scales.shape)
    shortest, longest = ((rows + 127 * count) // 128 * 128 * width for count in (groups - 1, groups))
    fits_one_matrix = held == round_up(rows, 128) * width
    if groups < 2 or held == 0 or held < shortest or (held >= longest and not fits_one_matrix):
        return scales
    first_row = m_indptr[-2]
    first_tiled_row = (first_row + 127 * (groups - 1)) // 128 * 128
    if fits_one_matrix:  # Then the scales may be those of the whole of `a`, and both readings must agree.
        unsuited = (first_tiled_row != first_row) | (groups > 2)
    else:
        unsuited = first_tiled_row + m_indptr[-1] - first_row > held // width // 128 * 128
    framework = framework_of(scales, operand.scale_name)
    if (is_on_the_host(m_indptr) or not framework.mutable) and unsuited:
        raise ValueError(
            f"{operand.scale_name} holds {held} bytes, which with this m_indptr are too few, or may be the tiles of "
            f"one matrix: tile each group by itself, in {max(longest, held + 128 * width)} bytes"
        )
    scales = framework.view(scales.T if scales.ndim == 2 and strides_of(scales)[0] == 1 else scales, "uint8")
    if not framework.mutable:
        return scales
    padded = framework.full(scales, (max(longest, held),), _NAN, "uint8")
    padded[:held] = scales.reshape(-1) | framework.convert(unsuited, "uint8") * _NAN
    return padded
