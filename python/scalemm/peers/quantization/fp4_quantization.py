"""Stands in for `flashinfer.quantization.fp4_quantization`."""

from types import SimpleNamespace as _Namespace

from scalemm._arrays import Tensor as _Tensor
from scalemm._checks import round_up as _round_up
from scalemm.peers._flashinfer import calls as _calls
from scalemm.peers._flashinfer import layouts as _layouts
from scalemm.peers._flashinfer.activations import *
from scalemm.peers._flashinfer.dequantizers import *
from scalemm.peers._flashinfer.layouts import *
from scalemm.peers._flashinfer.quantizers import *
from scalemm.peers._flashinfer.recipes import *


# Callers reach past FlashInfer's public functions for these two, to tile the scales of groups.
def _pad_scale_factors(unswizzled_sf: _Tensor, m: int, n: int, sf_vec_size: int = 16) -> _Tensor:
    return _calls.padded(unswizzled_sf, _round_up(m, 128), _round_up(n, 4 * sf_vec_size) // sf_vec_size)


def get_fp4_quantization_module(backend: str = "100") -> _Namespace:
    """Of FlashInfer's compiled module, only `block_scale_interleave_sm100`."""
    return _Namespace(block_scale_interleave_sm100=_layouts.block_scale_interleave)
