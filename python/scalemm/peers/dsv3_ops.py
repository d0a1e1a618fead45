"""Stands in for `flashinfer.dsv3_ops`."""

from scalemm.peers._flashinfer.bf16 import *
