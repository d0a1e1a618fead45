"""Copies of packed FP4 data that the kernels cannot read in place."""

from __future__ import annotations

from scalemm._arrays import Tensor, framework_of, strides_of


def with_k_fastest(data: Tensor, k_axis: int) -> Tensor:
    """The same bytes with stride 1 along `k_axis`."""
    if getattr(data, "ndim", 0) < 2 or data.itemsize != 1 or strides_of(data)[k_axis] == 1 or data.shape[k_axis] < 2:
        return data
    framework = framework_of(data, "the FP4 data")
    if not framework.mutable:
        return data
    source = framework.view(data, "uint8").swapaxes(k_axis, -1)
    copy = framework.empty(source, source.shape, "uint8")
    copy[...] = source
    return copy.swapaxes(k_axis, -1)


def transpose_packed_fp4(a: Tensor) -> Tensor:
    """The transpose of ([G,] rows, columns / 2) bytes, as ([G,] columns, rows / 2)."""
    framework = framework_of(a, "a")
    if a.ndim < 2 or a.itemsize != 1 or a.shape[-2] % 2:
        raise ValueError(f"a is {a.dtype} {tuple(a.shape)} but must be bytes with an even count of rows")
    codes = framework.view(a, "uint8").mT
    even, odd = codes[..., 0::2], codes[..., 1::2]
    result = framework.empty(codes, (*a.shape[:-2], 2 * a.shape[-1], a.shape[-2] // 2), "uint8")
    result[..., 0::2, :] = even & 0x0F | odd << 4
    result[..., 1::2, :] = even >> 4 | odd & 0xF0
    return framework.view(result, a.dtype)
