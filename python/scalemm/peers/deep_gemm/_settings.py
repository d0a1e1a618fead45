"""DeepGEMM's process-wide settings. They apply to the calls of `scalemm.deep_gemm` alone."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib import import_module

from scalemm._checks import check_count

__all__ = [
    "get_deterministic_algorithms",
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_num_sms",
    "get_pdl",
    "get_tc_util",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "set_block_size_multiple_of",
    "set_ignore_compile_dims",
    "set_mk_alignment_for_contiguous_layout",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
    "use_deterministic_algorithms",
]


@dataclass
class _Settings:
    num_sms: int = 0
    alignment: int = 128
    tc_util: int = 100
    pdl: bool = False


settings = _Settings()


def set_num_sms(num_sms: int) -> None:
    """Limits the SMs that later calls use; 0 means all."""
    check_count("num_sms", num_sms, 0)
    settings.num_sms = int(num_sms)


def get_num_sms() -> int:
    """The limit if there is one, or else the SMs of PyTorch's current GPU, or without a GPU the CPU's cores."""
    if settings.num_sms:
        return settings.num_sms
    cuda = import_module("torch").cuda
    if not cuda.is_available():
        return len(os.sched_getaffinity(0))
    return int(cuda.get_device_properties(cuda.current_device()).multi_processor_count)


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Sets where groups start with `use_psum_layout`, and what the K of each K-grouped group is a multiple of."""
    check_count("the alignment", new_value)
    settings.alignment = int(new_value)


def get_mk_alignment_for_contiguous_layout() -> int:
    return settings.alignment


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    return _Settings.alignment


def set_tc_util(tc_util: int) -> None:
    """A tuning hint, kept for `get_tc_util`."""
    if tc_util not in range(101):
        raise ValueError(f"tc_util is {tc_util!r} but must be a percentage from 0 to 100")
    settings.tc_util = tc_util or 100


def get_tc_util() -> int:
    return settings.tc_util


def set_pdl(enable: bool) -> None:
    """A tuning hint, kept for `get_pdl`."""
    settings.pdl = bool(enable)


def get_pdl() -> bool:
    return settings.pdl


def set_ignore_compile_dims(ignore: bool) -> None:
    """A hint for DeepGEMM's compiler. Nothing is compiled here."""


def set_block_size_multiple_of(value: int | tuple[int, int]) -> None:
    """A hint for DeepGEMM's choice of tiles."""


def use_deterministic_algorithms(enabled: bool) -> None:
    """A hint, since the same call always gives the same bits."""


def get_deterministic_algorithms() -> bool:
    return True
