"""Each suite: its cases, and the function that builds a problem from a case's values."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from . import corners, fp8, layers, microscaled, mixtures, sixteen_bit
from .problem import Problem

Case = tuple[int | str, ...]

DEEPSEEK_NK = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
EXPERT_NK = [(4096, 7168), (7168, 2048)]
BLOCKSCALED_GROUPS = [(1, 1024, 768), (2, 512, 384), (4, 256, 192), (32, 128, 16)]  # groups, capacity, filled rows
FP4_NK = [*EXPERT_NK, (28672, 8192)]
LLAMA_NK = [(6144, 4096), (28672, 4096), (4096, 14336)]
LAYER_ROWS = (1, 16, 64, 256, 2048)
INPUT_FORMATS = ("bfloat16", "float16", "fp8_row", "fp8_1x128", "mxfp8", "nvfp4")
WEIGHT_FORMATS = ("fp8", "fp8_row", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4")
MAIN_PAIRS = [("bfloat16", "bfloat16"), ("fp8_1x128", "fp8_128x128"), ("bfloat16", "nvfp4")]
BATCHED_BMNK = [
    (256, 1, 1024, 7168),
    (64, 4, 1024, 7168),
    (128, 16, 512, 128),
    (128, 64, 128, 512),
    (16, 48, 80, 64),
    (1, 16, 8192, 8192),
    (8, 512, 4096, 4096),
    (1, 8192, 8192, 8192),
]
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


def cross(*axes: Iterable[Case | int | str]) -> list[Case]:
    """Every way to take one value, or one run of values, from each axis."""
    runs = [[each if isinstance(each, tuple) else (each,) for each in axis] for axis in axes]
    return [sum(parts, ()) for parts in itertools.product(*runs)]


class Suite(NamedTuple):
    work: str
    build: Callable[..., Problem]
    cases: list[Case]
    peers: tuple[str, ...] = ()  # A run without one of these gets no verdict.


TALL_MNK = cross((1024, 2048, 4096, 8192), (64, 128, 192, 256), (512, 1024, 2048))


def _experts(work: str, formats: tuple[str, str | None], activation: str, shapes: list[Case], *others: str) -> Suite:
    """A shape is the experts, the choices of a token, its length and an expert's width."""
    peers = ("humming", "humming-grouped", *others)
    build = partial(mixtures.layer, formats, activation, peers)
    return Suite(f"{work}, 1 to 8192 tokens", build, cross(shapes, [1, 16, 128, 1024, 8192]), peers)


SUITES = {
    "layer-fp8-block": Suite(
        "a layer in block FP8 that quantises its input, M = 1 to 2048",
        partial(layers.linear, "fp8_1x128"),
        cross(["fp8_128x128"], LAYER_ROWS, LLAMA_NK),
        ("humming", "cutlass", "deepgemm"),
    ),
    "layer-fp8-row": Suite(
        "the same, with a scale for each row",
        partial(layers.linear, "fp8_row"),
        cross(["fp8_row"], LAYER_ROWS, LLAMA_NK),
        ("humming", "cutlass"),
    ),
    "weight-only": Suite(
        "bf16 x FP4 weights, M = 1 to 64",
        partial(layers.linear, None),
        cross(["nvfp4", "mxfp4"], [1, 16, 64], FP4_NK),
        ("humming", "marlin"),
    ),
    "weight-only-prefill": Suite(
        "bf16 x FP4 weights, M = 256 to 4096",
        partial(layers.linear, None),
        cross([("nvfp4", 256), ("mxfp4", 1024), ("nvfp4", 4096)], FP4_NK),
        ("humming", "marlin"),
    ),
    "experts-4bit": Suite(
        "bf16 x MXFP4 experts, 4 to 256 rows each",
        layers.experts,
        cross([32], [4, 32, 256], [5760, 2880], [2880]),
        ("humming",),
    ),
    "moe-fp8": _experts(
        "a layer of block FP8 experts",
        ("fp8_128x128", "fp8_1x128"),
        "swiglu",
        [(128, 8, 2048, 768), (256, 8, 7168, 256)],
        "vllm-triton",
    ),
    "moe-mxfp4": _experts(
        "gpt-oss's layer of MXFP4 experts", ("mxfp4", None), "swiglu_oss", [(32, 4, 2880, 2880)], "triton-kernels"
    ),
    "moe-w4a8": _experts(
        "a layer of MXFP4 experts with FP8 inputs", ("mxfp4", "fp8_row"), "swiglu", [(256, 6, 4096, 512)]
    ),
    "moe-int4": _experts("Kimi's layer of INT4 experts", ("int4_1x32", None), "swiglu", [(384, 8, 7168, 256)]),
    "int4": Suite(
        "bf16 x INT4 weights in groups of 128, M = 1 to 4096",
        partial(layers.linear, None),
        cross(["int4_1x128"], [1, 16, 64, 256, 4096], FP4_NK),
        ("humming", "marlin", "machete"),
    ),
    "w4a8": Suite(
        "FP8 inputs x MXFP4 weights, M = 16 to 4096",
        partial(layers.linear, "fp8_row"),
        cross(["mxfp4"], [16, 128, 1024, 4096], FP4_NK),
        ("humming",),
    ),
    "dense-decode": Suite(
        "block FP8, M = 1 to 128", fp8.dense, cross([1, 16, 64, 128], DEEPSEEK_NK), ("deepgemm", "cublaslt")
    ),
    "dense-prefill": Suite(
        "block FP8, M = 512 and 4096", fp8.dense, cross([512, 4096], DEEPSEEK_NK), ("deepgemm", "cublaslt")
    ),
    "grouped": Suite(
        "FP8 experts by offsets, 48 to 8192 rows each",
        fp8.grouped,
        cross([(4, 8192), (8, 4096), (32, 256), (32, 48)], EXPERT_NK),
        ("deepgemm",),
    ),
    "masked": Suite(
        "masked FP8 experts, 8 to 1024 rows each",
        fp8.masked,
        cross([(1, 1024), (2, 512), (4, 256), (32, 64), (32, 8)], EXPERT_NK),
        ("deepgemm",),
    ),
    "bmm": Suite("batched FP8, one scale for each operand", fp8.bmm, BATCHED_BMNK, ("cublaslt",)),
    "gelu": Suite(
        "skinny f16 with GELU",
        sixteen_bit.gelu,
        TALL_MNK + [(n, m, k) for m, n, k in TALL_MNK],
        ("cublaslt-tanh-gelu", "matmul-then-gelu"),
    ),
    "unaligned-bf16": Suite(
        "bf16 with odd K",
        sixteen_bit.unaligned_bf16,
        UNALIGNED_MKN,
        ("matmul", "pad-then-matmul", "pad-then-matmul-compiled"),
    ),
    "unaligned-fp8": Suite(
        "bf16 with odd K, cast to FP8 in the call",
        sixteen_bit.unaligned_fp8,
        UNALIGNED_MKN,
        ("pad-cast-scaled-mm", "pad-cast-compiled"),
    ),
    "fp4-decode": Suite("NVFP4 x NVFP4, M = 1 to 64", microscaled.fp4, cross([1, 16, 64], FP4_NK)),
    "fp4-prefill": Suite("NVFP4 x NVFP4, M = 256 to 4096", microscaled.fp4, cross([256, 1024, 4096], FP4_NK)),
    **{
        f"masked-{name}": Suite(
            f"masked experts, both operands {name.upper()}",
            partial(microscaled.masked, name),
            cross(BLOCKSCALED_GROUPS, EXPERT_NK),
        )
        for name in microscaled.MASKED_FORMATS
    },
    "any-pair": Suite(
        "each of 36 pairs of formats, M = 16 and 1024",
        corners.any_pair,
        cross(INPUT_FORMATS, WEIGHT_FORMATS, [16, 1024], [(4096, 4096)]),
    ),
    "epilogue": Suite(
        "a bias, GELU, SwiGLU or an odd N", corners.epilogue, cross(MAIN_PAIRS, corners.EPILOGUES, [256, 4096], [4096])
    ),
}
