"""`quant_method` "fbgemm_fp8", in which Meta published Llama 3.1 405B: a scale for each row."""

from __future__ import annotations

from collections.abc import Sequence

from scalemm.nn._checkpoints.families.family import Scheme
from scalemm.nn._checkpoints.families.floats import FloatFamily, Layout, parts_of

_LAYOUTS = {"fp8_row": Layout(("weight",), ("weight_scale",), input_scale=("input_scale_ub",))}


class Fbgemm(FloatFamily):
    name = "fbgemm"
    methods = ("fbgemm_fp8",)
    layouts = _LAYOUTS
    parts = parts_of(layouts)

    def _scheme(self, names: Sequence[str]) -> Scheme:
        # Its FP8 inputs are clipped at activation_scale_ub, to save their small values. 16-bit ones need no such bound.
        return Scheme("fp8_row")
