"""scalemm's formats in plain PyTorch: values are rounded to the format, and multiplied as float32."""

import torch
from torch.nn import functional

# What a block's amax is scaled to, the type of the scales, and a block's rows and columns, where 0 is the whole axis.
FORMATS = {
    "fp8": (448, "f32", 0, 0),
    "fp8_row": (448, "f32", 1, 0),
    "fp8_1x128": (448, "f32", 1, 128),
    "fp8_128x128": (448, "f32", 128, 128),
    "mxfp8": (448, "e8m0", 1, 32),
    "mxfp4": (6, "e8m0", 1, 32),
    "nvfp4": (6, "e4m3", 1, 16),
    "int4_1x128": (7.5, "bf16", 1, 128),
    "int4_1x32": (7.5, "bf16", 1, 32),
}


def round_to_e4m3(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def round_to_e2m1(x: torch.Tensor) -> torch.Tensor:
    """Its values are 0.5 apart up to 2, 1 apart up to 4, and then 6."""
    x = x.clamp(-6, 6)
    step = (x.abs() / 2).floor_().clamp_(0.5, 2)
    return x.div_(step).round_().mul_(step)


def round_to_int4(x: torch.Tensor) -> torch.Tensor:
    return x.round().clamp(-8, 7)


def rounded(matrix: torch.Tensor, format: str, shared_amax: float = 0) -> torch.Tensor:
    """The float32 values that quantising `matrix` leaves. A scale for all of it also covers `shared_amax`."""
    if format == "bf16":
        return matrix.bfloat16().float()
    limit, scale_type, block_rows, block_k = FORMATS[format]
    rows, k = matrix.shape
    block_rows, block_k = block_rows or rows, block_k or k
    padded = functional.pad(matrix.float(), (0, -k % block_k, 0, -rows % block_rows))
    blocks = padded.view(len(padded) // block_rows, block_rows, -1, block_k)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    largest = amax.new_tensor(limit)  # A GPU would divide by a plain number through its reciprocal.
    tensor_amax = amax.max().clamp(min=shared_amax)
    scales = (tensor_amax if format == "fp8" else amax) / largest
    if scale_type == "e8m0":
        fraction, exponent = scales.frexp()
        scales = torch.where(fraction == 0.5, scales, torch.exp2(exponent.double()).float())
    elif scale_type == "e4m3":
        global_scale = tensor_amax / (448 * largest)
        scales = round_to_e4m3(scales / global_scale) * global_scale
    elif scale_type == "bf16":
        scales = scales.bfloat16().float()
    elements = blocks * torch.where(scales > 0, 1 / scales, 0)
    elements = {448: round_to_e4m3, 6: round_to_e2m1, 7.5: round_to_int4}[limit](elements)
    return (elements * scales).view(padded.shape)[:rows, :k]


class SimulatedLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear, shared_amax: float, format: str, input_format: str | None) -> None:
        super().__init__()
        self.weight = rounded(linear.weight.detach(), format, shared_amax)
        self.bias = None if linear.bias is None else linear.bias.detach().float()
        self.input_format = input_format or "bf16"

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = rounded(x.flatten(0, -2), self.input_format)
        return functional.linear(rows, self.weight, self.bias).to(x.dtype).view(*x.shape[:-1], -1)
