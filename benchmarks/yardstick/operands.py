"""Random quantised operands and their exact values, built with plain PyTorch and nothing of scalemm."""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

# Without a GPU the calls can still be built and checked, which the tests do.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = torch.bfloat16
E4M3 = torch.float8_e4m3fn
E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
# The element's type, the scale's type, and the elements to a scale.
NVFP4 = ("float4_e2m1fn", "float8_e4m3fn", 16)
MXFP4 = ("float4_e2m1fn", "float8_e8m0fnu", 32)
MXFP8 = ("float8_e4m3fn", "float8_e8m0fnu", 32)


def randn(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def unwritten(*shape: int) -> torch.Tensor:
    return torch.full(shape, math.nan, dtype=BF16, device=DEVICE)


def counts(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def offsets(rows: list[int]) -> torch.Tensor:
    return counts([0, *itertools.accumulate(rows)])


def product(a: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return a.double() @ w.double().mT


def predecoded(a: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return a @ w.mT


def grouped_product(a: torch.Tensor, w: torch.Tensor, rows: list[int]) -> torch.Tensor:
    return torch.cat([product(x, y) for x, y in zip(a.split(rows), w, strict=True)])


def fp8_blocks(x: torch.Tensor, block_rows: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """(e4m3 data, K-major fp32 scales, exact fp32 values) for blocks of block_rows x 128."""
    *lead, rows, k = x.shape
    tiles = F.pad(x, (0, 0, 0, -rows % block_rows)).view(*lead, -1, block_rows, k // 128, 128)
    scale = tiles.abs().amax(dim=(-3, -1), keepdim=True).clamp(min=1e-4) / 448
    data = (tiles / scale).to(E4M3)

    def untile(t: torch.Tensor) -> torch.Tensor:
        return t.view(*lead, -1, k)[..., :rows, :].contiguous()

    return untile(data), scale[..., 0, :, 0].contiguous(), untile(data.float() * scale)


def mn_major(scale: torch.Tensor) -> torch.Tensor:
    """The same (..., rows, blocks) values with rows contiguous and padded to 16 bytes, as DeepGEMM reads them."""
    rows = scale.shape[-2]
    return F.pad(scale.mT, (0, -rows % 4)).contiguous()[..., :rows].mT


def block_scaled(x: torch.Tensor, element: str, scale_type: str, block: int) -> tuple[torch.Tensor, ...]:
    """(data, linear scales, exact fp32 values); e2m1 comes packed, the even element in the low nibble."""
    tiles = x.view(*x.shape[:-1], -1, block)
    scale = tiles.abs().amax(-1, keepdim=True).clamp(min=1e-4) / (6 if element == "float4_e2m1fn" else 448)
    if scale_type == "float8_e8m0fnu":
        exponent = scale.log2().ceil()
        scale, stored = exponent.exp2(), (exponent + 127).to(torch.uint8)
    else:
        rounded = scale.to(E4M3)
        scale, stored = rounded.float(), rounded.view(torch.uint8)
    scaled = tiles / scale
    if element == "float4_e2m1fn":
        table = torch.tensor(E2M1_VALUES, device=x.device)
        codes = torch.bucketize(scaled.abs(), (table[:7] + table[1:8]) / 2) + 8 * (scaled < 0)
        values, flat = table[codes], codes.view(x.shape).to(torch.uint8)
        data = flat[..., 0::2] | flat[..., 1::2] << 4
    else:
        data = scaled.to(getattr(torch, element))
        values, data = data.float(), data.view(x.shape)
    return data, stored[..., 0], (values * scale).view(x.shape)


def swizzle_128x4(scale: torch.Tensor) -> torch.Tensor:
    """(..., rows, blocks) bytes as (..., row tiles, block tiles, 32, 4, 4), contiguous."""
    *lead, rows, blocks = scale.shape
    padded = F.pad(scale, (0, -blocks % 4, 0, -rows % 128))
    return padded.view(*lead, padded.shape[-2] // 128, 4, 32, -1, 4).transpose(-4, -2).contiguous()


class Weight(NamedTuple):
    """A weight as a checkpoint holds it, (..., N, K) with linear scales, and its exact fp32 values."""

    format: str
    data: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes


def weight(format: str, *shape: int) -> Weight:
    """Gaussian, with rows of about unit length. NVFP4's are eight times that, so that it needs no global scale."""
    x = randn(*shape) * (shape[-1] ** -0.5 * (8 if format == "nvfp4" else 1))
    if format == "fp8_128x128":
        return Weight(format, *fp8_blocks(x, 128))
    if format == "fp8_row":
        scales = (x.abs().amax(-1, keepdim=True) / 440).bfloat16().float()  # Some peers keep them in bf16.
        data = (x / scales).to(E4M3)
        return Weight(format, data, scales, data.float() * scales)
    if format.startswith("int4"):
        groups = x.unflatten(-1, (-1, int(format.partition("x")[2])))
        scales = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16()
        levels = (groups / scales).round().clamp(-8, 7)
        codes = (levels.flatten(-2) + 8).byte()
        return Weight(format, codes[..., 0::2] | codes[..., 1::2] << 4, scales[..., 0], (levels * scales).flatten(-2))
    element, scale_type, block = {"nvfp4": NVFP4, "mxfp4": MXFP4}[format]
    data, scales, values = block_scaled(x, element, scale_type, block)
    return Weight(format, data, scales.view(getattr(torch, scale_type)), values)
