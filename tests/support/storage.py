"""Puts codes into memory: at strides or in tiles, between guard bytes, with a chosen byte in all padding."""

import torch

from support.case import TILED_LAYOUTS, ceil_div, round_up, strides_of
from support.formats import CODE_DTYPES, NIBBLES

GUARD_BYTES = 256
# The header asks for no more than this, so no buffer gets more.
ALIGNMENT = 16


class Array:
    """A strided (groups, rows, columns) array of codes inside a larger allocation."""

    def __init__(self, shape, type_, layout, device, fill=0xFF):
        self.shape, self.strides, self.dtype = shape, strides_of(layout, shape, type_), CODE_DTYPES[type_]
        if type_ in NIBBLES:
            self.shape = (*shape[:2], ceil_div(shape[2], 2))
            self.strides = (self.strides[0] // 2, self.strides[1] // 2, 1)
        self.type = type_
        self.start = GUARD_BYTES + ALIGNMENT + (self.dtype.itemsize if layout == "odd" else 0)
        last = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        self.bytes = (last + 1) * self.dtype.itemsize if all(shape) else 0
        size = round_up(self.start + self.bytes + GUARD_BYTES, ALIGNMENT)
        self.memory = torch.full((size,), fill, dtype=torch.uint8, device=device)
        self.address = self.memory.data_ptr() + self.start
        self.codes = self.view_of(self.memory)

    def view_of(self, memory):
        return memory.view(self.dtype).as_strided(self.shape, self.strides, self.start // self.dtype.itemsize)

    def write(self, codes):
        self.codes.copy_(pack_nibbles(codes) if self.type in NIBBLES else codes)
        return self

    def guards(self):
        return torch.cat([self.memory[: self.start], self.memory[self.start + self.bytes :]])


def pack_nibbles(codes):
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2), value=15)
    return (codes[..., 0::2] & 15) | (codes[..., 1::2] << 4)


def store(codes, type_, layout="packed", padding=0xFF):
    return Array(tuple(codes.shape), type_, layout, codes.device, padding).write(codes)


def shuffle_rows(codes):
    groups, rows, columns = codes.shape
    return codes.reshape(groups, rows // 32, 8, 4, columns).transpose(2, 3).reshape(groups, rows, columns)


def pad_rows_per_group(codes, segments, groups, padding):
    """Moves each group's rows to where SMM_SCALES_TILED_128X4_PER_GROUP has them."""
    padded = codes.new_full((1, round_up(codes.shape[1] + 127 * groups, 128), codes.shape[2]), padding)
    for group, rows, _ in segments:
        first = (rows.start + 127 * group) // 128 * 128
        padded[0, first : first + rows.stop - rows.start] = codes[0, rows]
    return padded


def store_scales(codes, type_, layout, padding):
    if layout not in TILED_LAYOUTS:
        return store(codes, type_, layout, padding)
    groups, rows, columns = codes.shape
    bands, band_rows = (1, 8) if layout == "8x4" else (4, 32)
    row_tiles, column_tiles = ceil_div(rows, bands * band_rows), ceil_div(columns, 4)
    padded = codes.new_full((groups, row_tiles * bands * band_rows, column_tiles * 4), padding)
    padded[:, :rows, :columns] = codes
    tiles = padded.view(groups, row_tiles, bands, band_rows, column_tiles, 4).permute(0, 1, 4, 3, 2, 5)
    return store(tiles.reshape(1, 1, padded.numel()), type_, padding=padding)
