"""Whole layers as an engine runs them: bf16 in and bf16 out, with any quantising of the input timed.

The exact result is that of the unquantised input, so where that is quantised the tolerance is the size of its rounding.
"""

from functools import partial

import torch

import scalemm
from scalemm import nn

from . import peers
from .operands import BF16, Weight, grouped_product, offsets, predecoded, product, randn, weight
from .problem import Prepared, Problem
from .targets import PREDECODED


def our_linear(w: Weight, input_format: str | None) -> Prepared:
    layer = nn.Linear(scalemm.pack_weight(w.data, w.scales, format=w.format), input_format=input_format)
    return lambda x, layer: layer(x), (layer,)


def our_grouped(w: Weight, m_indptr: torch.Tensor) -> Prepared:
    layer = nn.GroupedLinear(scalemm.pack_weight(w.data, w.scales, format=w.format))
    return lambda x, layer: layer(x, m_indptr), (layer,)


def linear(input_format: str | None, format: str, m: int, n: int, k: int) -> Problem:
    x, w = randn(m, k, dtype=BF16), weight(format, n, k)
    is_int4 = format.startswith("int4")  # Its peers round each scaled weight to bf16.
    tolerance = 3.2e-2 if input_format else 3e-3 if is_int4 else 2e-3
    p = Problem(2 * m * n * k, x.nbytes + w.nbytes, 2 * m * n, product(x, w.values), tolerance)
    p.add_layer("scalemm", partial(our_linear, w, input_format), x)
    p.add_layer("peer:humming", partial(peers.humming_linear, w, input_format, m), x)
    if input_format is None:
        p.add_layer("peer:marlin", partial(peers.marlin_linear, w), x)
    if is_int4:
        p.add_layer("peer:machete", partial(peers.machete_linear, w), x)
    if format.startswith("fp8"):
        p.add_layer("peer:cutlass", partial(peers.cutlass_linear, w, input_format), x)
    if format == "fp8_128x128":
        p.add_layer("peer:deepgemm", partial(peers.deepgemm_linear, w), x)
    p.add(PREDECODED, predecoded, x, w.values.to(BF16))
    return p


def experts(groups: int, mean_m: int, n: int, k: int) -> Problem:
    """One grouped product of bf16 rows and MXFP4 experts. The reference gets the same total of rows, evenly spread."""
    rows = [mean_m + mean_m * 3 // 4 * (-1) ** g for g in range(groups)]
    x, w, m_indptr = randn(sum(rows), k, dtype=BF16), weight("mxfp4", groups, n, k), offsets(rows)
    p = Problem(2 * len(x) * n * k, x.nbytes + w.nbytes, 2 * len(x) * n, grouped_product(x, w.values, rows))
    p.add_layer("scalemm", partial(our_grouped, w, m_indptr), x)
    p.add_layer("peer:humming", partial(peers.humming_grouped, w, m_indptr, len(x)), x)
    p.add(PREDECODED, predecoded, x.view(groups, mean_m, k), w.values.to(BF16))
    return p
