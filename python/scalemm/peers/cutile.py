"""Stands in for `flashinfer.cutile`."""


def is_cuda_tile_available(device: object = None) -> bool:
    """True, because the calls that callers guard with it always work."""
    return True
