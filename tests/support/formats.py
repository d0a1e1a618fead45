"""Number formats in torch alone, so that the oracle shares nothing with the library."""

import functools

import torch

from support.binding import Type

DTYPES = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
    Type.E4M3: torch.float8_e4m3fn,
    Type.E5M2: torch.float8_e5m2,
}
NIBBLES = (Type.E2M1, Type.I4)
INTEGER_RANGES = {Type.I8: (-128, 127), Type.I4: (-8, 7)}
# Integers of each type's width. A 4-bit code takes a byte until it is stored.
CODE_DTYPES = dict.fromkeys(Type, torch.uint8) | {Type.F32: torch.int32, Type.F16: torch.int16, Type.BF16: torch.int16}
BITS = {type_: 8 * dtype.itemsize for type_, dtype in CODE_DTYPES.items()} | dict.fromkeys(NIBBLES, 4)
# What a block's amax is scaled to.
LARGEST = {type_: torch.finfo(dtype).max for type_, dtype in DTYPES.items()} | {
    Type.E2M1: 6.0,
    Type.I8: 127.0,
    Type.I4: 7.5,
}


@functools.cache
def _e2m1_values(device):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=device)
    return torch.cat([magnitudes, -magnitudes])


@functools.cache
def _e2m1_thresholds(device):
    """The largest f32 magnitude that rounds to each code. A tie goes to the even code."""
    middles = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    middles[1::2] = middles[1::2].nextafter(torch.zeros(()))
    return middles.to(device)


def encode(values, type_):
    """Rounds f32 values to nearest even, saturating in 8 bits and fewer. E8M0 takes powers of two."""
    if type_ == Type.E8M0:
        return (values.view(torch.int32) >> 23).to(torch.uint8)
    if type_ == Type.E2M1:
        magnitude = torch.bucketize(values.abs().contiguous(), _e2m1_thresholds(values.device))
        return (magnitude + 8 * values.signbit()).to(torch.uint8)
    if type_ in INTEGER_RANGES:
        integers = values.nan_to_num(0).round().clamp(*INTEGER_RANGES[type_]).to(torch.int8)
        return (integers + 8 * (type_ == Type.I4)).view(torch.uint8)
    if BITS[type_] == 8:
        values = values.clamp(-LARGEST[type_], LARGEST[type_])
    return values.to(DTYPES[type_]).view(CODE_DTYPES[type_])


def decode(codes, type_):
    """The FP64 values of codes."""
    if type_ == Type.E8M0:
        return torch.where(codes == 255, torch.nan, ((codes.long() + (1023 - 127)) << 52).view(torch.float64))
    if type_ == Type.E2M1:
        return _e2m1_values(codes.device)[codes.long() & 15]
    if type_ in INTEGER_RANGES:
        return codes.view(torch.int8).double() if type_ == Type.I8 else (codes & 15).double() - 8
    return codes.view(DTYPES[type_]).double()


def unit_in_last_place(values, dtype):
    """The spacing of `dtype` at each FP64 value."""
    info = torch.finfo(dtype)
    exponent_only = values.abs().clamp_min(info.smallest_normal).view(torch.int64) & (0x7FF << 52)
    return exponent_only.view(torch.float64) * info.eps
