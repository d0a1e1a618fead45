"""What FlashInfer's calls have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import ParamSpec, TypeVar

from scalemm._arrays import Tensor, as_tensor, dtype_name, framework_of
from scalemm._forms import Gemm
from scalemm._tracing import traceable

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _is_compute_capability_supported(cc: int | None) -> bool:
    return cc is None or cc >= 80


def product(body: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """A traceable call with FlashInfer's probes. Every back end's name runs the same kernels, on any supported GPU."""
    function = traceable(body)
    vars(function).update(
        is_compute_capability_supported=_is_compute_capability_supported,
        is_backend_supported=lambda backend, cc=None: _is_compute_capability_supported(cc),
        has_backend_choices=lambda: True,
        has_backend=lambda backend: True,
    )
    return function


@cache
def batch_invariant_form(form: Gemm) -> Gemm:
    return replace(form, batch_invariant=True)


def refuse(reason: str, arguments: Mapping[str, object], neutral: Mapping[str, object]) -> None:
    """Names an argument that changes FlashInfer's result and is not applied here, unless it has its neutral value."""
    for name, default in neutral.items():
        value = arguments.get(name, default)
        if value is not default and not (isinstance(value, int) and value == default):
            raise NotImplementedError(f"{name} must be {default}: {reason}")


def as_f32(name: str, scale: Tensor | float | None, like: Tensor) -> Tensor | None:
    """A global scale, which may have the dtype of the data that it was taken from, and may lie on the host."""
    if (scale := as_tensor(scale, like)) is None:
        return None
    framework = framework_of(scale, name)
    if dtype_name(scale.dtype) in ("float16", "bfloat16", "float64"):
        scale = framework.convert(scale, "float32")
    return scale if scale.device == like.device else framework.move(scale, like.device)


def padded(x: Tensor, *sizes: int) -> Tensor:
    """With zeros appended along its last axes, up to `sizes`."""
    if tuple(x.shape[-len(sizes) :]) == sizes:
        return x
    result = framework_of(x, "the input").full(x, (*x.shape[: -len(sizes)], *sizes), 0, x.dtype)
    result[tuple(map(slice, x.shape))] = x
    return result
