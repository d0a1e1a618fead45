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
