"""The ways to quantise that the tests cover, and random inputs and layouts for them."""

import dataclasses

import torch

from support.binding import GlobalScale, ScaleRule, Type
from support.case import STRIDED_LAYOUTS
from support.formats import BITS, NIBBLES, encode
from support.quantizing import Layout, Scheme

NVFP4 = Scheme(Type.E2M1, Type.E4M3, (1, 16), global_scale=GlobalScale.DIVIDES, global_value=37.3)
SCHEMES = {
    "unscaled": Scheme(Type.E4M3, rule=ScaleRule.GIVEN),
    "given_tensor": Scheme(Type.E5M2, Type.F32, rule=ScaleRule.GIVEN),
    "given_blocks": dataclasses.replace(NVFP4, rule=ScaleRule.GIVEN),
    "tensor": Scheme(Type.E4M3, Type.F32),
    "tensor_reciprocal": Scheme(Type.E5M2, Type.F32, rule=ScaleRule.RECIPROCAL, amax_floor=1e-12),
    "row": Scheme(Type.E4M3, Type.F32, (1, 0)),
    "1x128": Scheme(Type.E4M3, Type.F32, (1, 128), amax_floor=1e-4),
    "1x128_pow2": Scheme(Type.E5M2, Type.F32, (1, 128), ScaleRule.POW2, 1e-4),
    "128x128": Scheme(Type.E4M3, Type.F32, (128, 128)),
    "128x128_epsilon": Scheme(Type.E4M3, Type.F32, (128, 128), ScaleRule.POW2_EPSILON, 1e-4),
    "128x1": Scheme(Type.E4M3, Type.F32, (128, 1), amax_floor=1e-4),
    "column": Scheme(Type.E5M2, Type.F32, (0, 1), ScaleRule.POW2),
    "3x48": Scheme(Type.E2M1, Type.F32, (3, 48)),
    "mxfp8": Scheme(Type.E4M3, Type.E8M0, (1, 32)),
    "mxfp8_floor": Scheme(Type.E5M2, Type.E8M0, (1, 32), ScaleRule.MX_FLOOR),
    "mxfp4": Scheme(Type.E2M1, Type.E8M0, (1, 32)),
    "mxfp4_16": Scheme(Type.E2M1, Type.E8M0, (1, 16)),
    "mxfp4_rounded": Scheme(Type.E2M1, Type.E8M0, (1, 32), ScaleRule.MX_ROUNDED),
    "nvfp4": NVFP4,
    "nvfp4_computed": dataclasses.replace(NVFP4, global_value=None),
    "nvfp4_multiplier": dataclasses.replace(NVFP4, global_scale=GlobalScale.MULTIPLIES, global_value=None),
    "int8": Scheme(Type.I8, Type.F32),
    "int8_row": Scheme(Type.I8, Type.F32, (1, 0)),
    "int8_given": Scheme(Type.I8, Type.BF16, (1, 64), ScaleRule.GIVEN),
    "int4_1x128": Scheme(Type.I4, Type.BF16, (1, 128)),
    "int4_1x32": Scheme(Type.I4, Type.F16, (1, 32)),
}


def random_codes(shape, real_type, seed=0):
    """Rows of many sizes, with runs of zeros."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator) * torch.exp2(
        torch.randint(-9, 5, (*shape[:2], 1), generator=generator)
    )
    values[:, 1::5, :130] = 0
    return encode(values, real_type)


def given_scales(scheme, shape):
    if scheme.rule != ScaleRule.GIVEN or scheme.scale_type == Type.NONE:
        return None
    return encode(
        torch.rand(scheme.scale_shape(shape), generator=torch.Generator().manual_seed(1)) + 0.1, scheme.scale_type
    )


def random_layout(scheme, rows, chooser):
    data = STRIDED_LAYOUTS[:3] if scheme.type in NIBBLES else STRIDED_LAYOUTS
    tiled = ["128x4", "8x4"] * 3 if scheme.block[0] == 1 and BITS[scheme.scale_type] == 8 else []
    shuffled = rows % 32 == 0 and scheme.block[0] != 3 and chooser.random() < 0.3
    return Layout(
        chooser.choice(STRIDED_LAYOUTS), chooser.choice(data), chooser.choice([*STRIDED_LAYOUTS, *tiled]), shuffled
    )
