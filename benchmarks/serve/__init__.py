"""Whole models in a real vLLM, on its own kernels and on scalemm's."""
