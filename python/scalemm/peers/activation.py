"""Stands in for `flashinfer.activation`."""

from scalemm.peers._flashinfer.activations import *
