"""Quantised PyTorch layers, for inference."""

from scalemm.nn._experts import Experts as Experts
from scalemm.nn._layers import GroupedLinear as GroupedLinear
from scalemm.nn._layers import Linear as Linear
