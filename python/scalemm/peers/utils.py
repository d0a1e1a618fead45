"""Stands in for `flashinfer.utils`. The probes tell the truth about the GPU, though no call here depends on them."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from scalemm._arrays import Tensor
from scalemm._checks import ceil_div as ceil_div
from scalemm._checks import round_up as round_up
from scalemm.peers._flashinfer.layouts import shuffle_matrix_a

BackendSupportedError = GPUArchitectureError = NotImplementedError


class LibraryError(Exception):
    """FlashInfer's error for a cuDNN that is too old. Nothing here raises it."""


def get_compute_capability(device: Any) -> tuple[int, int]:
    if device.type != "cuda":
        raise ValueError(f"device is {device} but must be a cuda device")
    major, minor = import_module("torch").cuda.get_device_capability(device)
    return major, minor


def get_device_sm_count(device: Any) -> int:
    return int(import_module("torch").cuda.get_device_properties(device).multi_processor_count)


def _probe(*capability: int) -> Callable[[Any], bool]:
    return lambda device: device.type == "cuda" and get_compute_capability(device)[: len(capability)] == capability


is_sm90a_supported = _probe(9)
is_sm100a_supported = is_sm100f_supported = _probe(10)
is_sm110a_supported = _probe(11)
is_sm120a_supported = _probe(12, 0)
is_sm121a_supported = _probe(12, 1)
is_sm12x_supported = is_sm120f_supported = _probe(12)


def device_support_pdl(device: Any) -> bool:
    return bool(device.type == "cuda" and get_compute_capability(device)[0] >= 9)


def determine_gemm_backend(device: Any) -> str:
    return "sm90" if is_sm90a_supported(device) else "sm80"


def has_flashinfer_jit_cache() -> bool:
    """True, because every kernel is already compiled."""
    return True


def version_at_least(version: str, base_version: str) -> bool:
    """Compares the first three numbers of two versions."""
    ours, base = ([*map(int, re.findall(r"\d+", each)), 0, 0][:3] for each in (version, base_version))
    return ours >= base


def get_native_fp4_dtype() -> Any:
    return import_module("torch").float4_e2m1fn_x2


def get_shuffle_matrix_a_row_indices(input_tensor: Tensor, epilogue_tile_m: int, num_elts_per_sf: int = 16) -> Tensor:
    """The row of `input_tensor` that `shuffle_matrix_a` puts in each place."""
    return shuffle_matrix_a(import_module("torch").arange(len(input_tensor))[:, None], epilogue_tile_m).flatten()


get_shuffle_matrix_sf_a_row_indices = get_shuffle_matrix_a_row_indices
