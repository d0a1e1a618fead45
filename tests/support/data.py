"""Random inputs, as codes. Each kind of data exposes a different fault.

normal     signs and sizes mixed, and scales that are not powers of two wherever their type allows
exact      small integers and powers of two, whose sums have no rounding error
same_sign  uniform in [0, 1), so that errors of truncation add up
outliers   normal, with one element in 200 made 64 times larger
"""

import torch

from support.binding import Type
from support.formats import CODE_DTYPES, INTEGER_RANGES, encode

_SPREADS = {Type.E2M1: 2, Type.I4: 4, Type.I8: 40}


class Source:
    def __init__(self, kind, seed, device):
        self.kind = kind
        self._random = {"generator": torch.Generator(device).manual_seed(seed), "device": device}

    def elements(self, shape, type_):
        if self.kind == "exact":
            return encode(torch.randint(-2, 3, shape, dtype=torch.float32, **self._random), type_)
        values = (torch.rand if self.kind == "same_sign" else torch.randn)(shape, **self._random)
        if self.kind == "outliers":
            values = torch.where(torch.rand(shape, **self._random) < 0.005, values * 64, values)
        return encode(values * _SPREADS.get(type_, 1), type_)

    def zero_points(self, shape, element_type):
        least, most = (-2, 2) if self.kind == "exact" else INTEGER_RANGES[element_type]
        return encode(torch.randint(least, most + 1, shape, dtype=torch.float32, **self._random), Type.I8)

    def scales(self, shape, type_):
        if self.kind == "exact" or type_ == Type.E8M0:
            reach = 1 if self.kind == "exact" else 2
            exponents = torch.randint(127 - reach, 128 + reach, shape, dtype=CODE_DTYPES[Type.F32], **self._random)
            return encode((exponents << 23).view(torch.float32), type_)
        return encode(torch.rand(shape, **self._random) * 1.5 + 0.25, type_)
