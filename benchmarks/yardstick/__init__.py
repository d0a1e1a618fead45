"""Checks scalemm and times it beside its peers on one GPU, through the Python API. See ../README.md."""
