"""Each suite: the function that builds its problems, and that function's arguments for each case."""

import itertools
from collections.abc import Callable
from functools import partial

from . import fp8, microscaled, sixteen_bit
from .problem import Problem

Case = tuple[int | str, ...]

DEEPSEEK_NK = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
EXPERT_NK = [(4096, 7168), (7168, 2048)]
BLOCKSCALED_GROUPS = [(1, 1024, 768), (2, 512, 384), (4, 256, 192), (32, 128, 16)]  # groups, capacity, filled rows
FP4_NK = [*EXPERT_NK, (28672, 8192)]
UNALIGNED_MKN = [
    (8193, 2501, 5008),
    (65, 253, 4096),
    (1023, 1029, 2512),
    (4095, 511, 10000),
    (2047, 3073, 8192),
    (511, 769, 7504),
    (127, 4097, 12288),
    (32769, 15, 15024),
    (9217, 8191, 20480),
    (16385, 1025, 25008),
]


def label(case: Case) -> str:
    return "x".join(map(str, case))


def cross(heads: list[Case], tails: list[Case]) -> list[Case]:
    return [head + tail for head in heads for tail in tails]


def skinny_shapes() -> list[Case]:
    tall = list(itertools.product((1024, 2048, 4096, 8192), (64, 128, 192, 256), (512, 1024, 2048)))
    return tall + [(n, m, k) for m, n, k in tall]


SUITES: dict[str, tuple[Callable[..., Problem], list[Case]]] = {
    "dense-decode": (fp8.dense, cross([(1,), (16,), (64,), (128,)], DEEPSEEK_NK)),
    "dense-prefill": (fp8.dense, cross([(512,), (4096,)], DEEPSEEK_NK)),
    "grouped": (fp8.grouped, cross([(4, 8192), (8, 4096), (32, 256), (32, 48)], EXPERT_NK)),
    "masked": (fp8.masked, cross([(1, 1024), (2, 512), (4, 256), (32, 64), (32, 8)], EXPERT_NK)),
    "bmm": (
        fp8.bmm,
        [
            (256, 1, 1024, 7168),
            (64, 4, 1024, 7168),
            (128, 16, 512, 128),
            (128, 64, 128, 512),
            (16, 48, 80, 64),
            (1, 16, 8192, 8192),
            (8, 512, 4096, 4096),
            (1, 8192, 8192, 8192),
        ],
    ),
    "fp4-decode": (microscaled.fp4, cross([(1,), (16,), (64,)], FP4_NK)),
    "fp4-prefill": (microscaled.fp4, cross([(256,), (1024,), (4096,)], FP4_NK)),
    "weight-only": (microscaled.weight_only, cross(cross([("nvfp4",), ("mxfp4",)], [(1,), (16,), (64,)]), FP4_NK)),
    "weight-only-prefill": (microscaled.weight_only, cross([("nvfp4", 256), ("mxfp4", 1024), ("nvfp4", 4096)], FP4_NK)),
    "experts-4bit": (microscaled.experts, cross([(32, 4), (32, 32), (32, 256)], [(5760, 2880), (2880, 2880)])),
    **{
        f"masked-{name}": (partial(microscaled.masked, name), cross(BLOCKSCALED_GROUPS, EXPERT_NK))
        for name in microscaled.MASKED_FORMATS
    },
    "gelu": (sixteen_bit.gelu, skinny_shapes()),
    "unaligned-bf16": (sixteen_bit.unaligned_bf16, UNALIGNED_MKN),
    "unaligned-fp8": (sixteen_bit.unaligned_fp8, UNALIGNED_MKN),
}
