"""Random operands in the peers' layouts, made without the library, and the check of a product against FP64."""

import itertools
from typing import NamedTuple

import torch
from support.binding import Activation, Type
from support.checker import FP8_TENSOR_CORE_TOLERANCE, SUM_TOLERANCE, assert_within_bound, expected_product
from support.formats import DTYPES, decode, encode
from support.oracle import apply_epilogue

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SCALE_DTYPES = DTYPES | {Type.E8M0: torch.float8_e8m0fnu}
# The element type, the scale type, and the rows and K of a block, where 0 is the whole axis.
FORMATS = {
    "fp8": (Type.E4M3, Type.F32, 0, 0),
    "fp8_row": (Type.E4M3, Type.F32, 1, 0),
    "fp8_1x128": (Type.E4M3, Type.F32, 1, 128),
    "fp8_128x128": (Type.E4M3, Type.F32, 128, 128),
    "mxfp8": (Type.E4M3, Type.E8M0, 1, 32),
    "mxfp4": (Type.E2M1, Type.E8M0, 1, 32),
    "nvfp4": (Type.E2M1, Type.E4M3, 1, 16),
}


class Scaled(NamedTuple):
    data: torch.Tensor
    scales: torch.Tensor
    """([groups,] row blocks, K blocks)."""
    values: torch.Tensor

    @property
    def pair(self):
        return self.data, self.scales


def store(values, element):
    """Rounds f32 values to a tensor of `element`, with FP4 packed."""
    codes = encode(values, element)
    return codes[..., 0::2] | codes[..., 1::2] << 4 if element == Type.E2M1 else codes.view(DTYPES[element])


def values_of(data, scales, block_rows, block_k):
    """The FP64 values of elements, of which uint8 ones are FP4, under linear scales."""
    elements = decode(torch.stack([data, data >> 4], -1).flatten(-2), Type.E2M1) if data.dtype == torch.uint8 else data
    rows, k = elements.shape[-2:]
    spread = scales.float().double().repeat_interleave(block_rows or rows, -2).repeat_interleave(block_k or k, -1)
    return elements.double() * spread[..., :rows, :k]


def scaled(device, shape, format_, element=None):
    default_element, scale_type, block_rows, block_k = FORMATS[format_]
    *groups, rows, k = shape
    grid = (*groups, -(-rows // block_rows) if block_rows else 1, -(-k // block_k) if block_k else 1)
    data = store(2 * torch.randn(shape, device=device), element or default_element)
    scales = encode(torch.rand(grid, device=device) / 2 + 1 / 16, scale_type).view(SCALE_DTYPES[scale_type])
    return Scaled(data, scales, values_of(data, scales, block_rows, block_k))


def normal(device, *shape, dtype=BF16):
    return torch.randn(shape, device=device).to(dtype)


def int32(device, values):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def offsets(device, rows):
    return int32(device, [0, *itertools.accumulate(rows)])


def tile(scales, tile_rows=128):
    """Linear one-byte scales as a flat uint8 buffer of tiles, each matrix padded with zeros."""
    rows, blocks = scales.shape[-2:]
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -blocks % 4, 0, -rows % tile_rows))
    if tile_rows == 8:
        return padded.reshape(-1, 8, padded.shape[-1] // 4, 4).transpose(1, 2).flatten()
    return padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4).transpose(1, 3).flatten()


def shuffle(matrix):
    """TensorRT-LLM's row order."""
    stored = torch.arange(len(matrix), device=matrix.device)
    return matrix.view(torch.uint8)[stored // 32 * 32 + stored % 8 * 4 + stored % 32 // 8].view(matrix.dtype)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[actual.itemsize]
    assert torch.equal(actual.view(integer), expected.view(integer))


def check(out, a, b, *, narrow=True, alpha=None, add=(), activation=None):
    """Holds `out` to activation(alpha * a @ b.T + add). `narrow` operands may be summed by FP8 tensor cores."""
    product = expected_product(a, b, FP8_TENSOR_CORE_TOLERANCE if narrow and out.is_cuda else SUM_TOLERANCE)
    alpha = None if alpha is None else alpha.double()
    name, _, limit = (activation or "none").partition(":")
    addends = [addend.double() for addend in add]
    assert_within_bound(out, apply_epilogue(product, alpha, addends, Activation[name.upper()], None, float(limit or 0)))


def check_groups(out, a, b, rows, *, alpha=None, bias=None, **settings):
    """As `check`, for consecutive groups of rows."""
    for group, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(rows)])):
        factor, add = None if alpha is None else alpha[group], () if bias is None else [bias[group]]
        check(out[start:end], a[start:end], b[group], alpha=factor, add=add, **settings)


def check_masked(out, a, b, rows, filler, **settings):
    for group, count in enumerate(rows):
        check(out[group, :count], a[group, :count], b[group], **settings)
        assert (out[group, count:].float() == filler).all()
