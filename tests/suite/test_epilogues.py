"""Each input of the epilogue with each way of storing D, on each kernel. Kernels specialise on these pairs."""

import itertools

from support.binding import Activation, Grouping, Type
from support.case import GATED, Case, Spread
from support.families import BF16, BIAS, F16, FP8_1X128, FP8_128X128, FP8_ROW, FP8_TENSOR
from support.groups import grouped
from support.kernels import each_kernel

pytestmark = each_kernel

# The type and layout of D, and its columns beyond a whole tile.
RESULTS = [
    (Type.BF16, "packed", 16),
    (Type.F16, "padded", 10),
    (Type.BF16, "packed", 3),
    (Type.F16, "odd", 8),
    (Type.F32, "packed", 16),
    (Type.F32, "odd", 5),
    (Type.E4M3, "packed", 32),
]
INPUTS = [
    {},
    {"bias": BIAS},
    {"bias": Spread(Type.F32, "gn"), "alpha": Spread(Type.F32, "g")},
    {"alpha": Spread(Type.F32, "m")},
    {"alpha": Spread(Type.F32, "n"), "bias": Spread(Type.F16, "n")},
]
ROW_SCALED = [
    (FP8_ROW, FP8_TENSOR),
    (FP8_TENSOR, FP8_ROW),
    (FP8_ROW, FP8_ROW),
    (FP8_ROW.but(scale_layout="sliced"), FP8_ROW.but(scale_layout="odd")),
    (FP8_ROW, FP8_128X128),
    (FP8_1X128, FP8_ROW),
    (BF16, FP8_ROW),
    (F16, FP8_ROW),
]


def extents_and_options(kernel, result, activation):
    """A whole tile and a partial one each way."""
    d_type, d_layout, columns = result
    n = (kernel.n + columns) * (2 if activation in GATED else 1)
    return (kernel.m + 3, n, 2 * kernel.k), {"d_type": d_type, "d_layout": d_layout, "activation": activation}


def maker(kernel, result, activation, inputs):
    extents, options = extents_and_options(kernel, result, activation)
    return kernel.shaped(*extents, **options, **inputs)


def test_each_input(kernel):
    kernel.check(
        kernel.one_each(*(maker(kernel, each, Activation.NONE, inputs) for each in RESULTS for inputs in INPUTS))
    )


def test_each_activation(kernel):
    pairs = itertools.product(RESULTS, [each for each in Activation if each != Activation.NONE])
    kernel.check(
        kernel.one_each(*(maker(kernel, *pair, inputs) for pair, inputs in zip(pairs, itertools.cycle(INPUTS))))
    )


def test_scales_of_rows_and_columns(kernel):
    activations = itertools.cycle(
        [Activation.NONE, Activation.SWIGLU, Activation.NONE, Activation.GELU, Activation.SWIGLU_OSS]
    )
    groupings = itertools.cycle([Grouping.DENSE, Grouping.OFFSETS, Grouping.DENSE, Grouping.MASKED])
    biases = itertools.cycle([None, BIAS, Spread(Type.F32, "gn")])
    cases = []
    for (a, b), result in itertools.product(ROW_SCALED, RESULTS):
        extents, options = extents_and_options(kernel, result, next(activations))
        case = Case(*extents, a, b, bias=next(biases), kernel=kernel.name, seed=len(cases), **options)
        cases.append(grouped(case, next(groupings), [3, 0, case.m]))
    kernel.check([case for case in cases if kernel.accepts(case)])


def test_gates_and_their_partners_have_different_block_scales(kernel):
    """Each half of the weights starts on a whole block of scales, or half of one, or neither."""
    cases = [
        kernel.case(family, kernel.m + 70, n, 384, activation=Activation.SWIGLU, d_type=Type.BF16, sm_limit=limit)
        for family in ("groupwise", "bf16_by_fp8_128x128")
        for n, limit in [(768, 0), (768, 2), (640, 2), (576, 0), (560, 2)]
    ]
    kernel.check([case for case in cases if kernel.accepts(case)])


def test_a_last_tile_of_few_rows_is_applied_once(kernel):
    """It may overlap the tile above. D is read and written in place, or leaves by TMA while other tiles follow."""
    m, n, k = 2 * kernel.m + 1, kernel.n + 8, 4 * kernel.k
    in_place = {"c_type": Type.F32, "c_layout": "in_place"}
    kernel.check(
        kernel.one_each(
            kernel.shaped(m, n, k, **in_place),
            kernel.shaped(m, n, k, settings=":split=3" if kernel.device == "cuda" else "", **in_place),
            kernel.shaped(m, n, k, grouping=Grouping.BATCHED, groups=2, sm_limit=2, **in_place),
            kernel.shaped(m, n, k, sm_limit=2, d_type=Type.BF16, bias=BIAS),
            kernel.shaped(m, n + 8, k, sm_limit=2, d_type=Type.F16, bias=BIAS, activation=Activation.SWIGLU_OSS),
            kernel.shaped(m, n + 1, k, sm_limit=2, d_type=Type.BF16, bias=BIAS),
        )
    )
