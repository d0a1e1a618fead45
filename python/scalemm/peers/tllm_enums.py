"""Stands in for `flashinfer.tllm_enums`."""

from scalemm.peers._flashinfer.moe import ActivationType as ActivationType
from scalemm.peers._flashinfer.schemes import SfLayout as SfLayout
