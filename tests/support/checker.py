"""Holds every element of a result to the bound of docs/numerics.md."""

from typing import NamedTuple

import torch

from support.formats import unit_in_last_place

SUM_TOLERANCE = 2.0**-13
FP8_TENSOR_CORE_TOLERANCE = 2.0**-9
ELEMENTS_SHOWN = 6
RUNS_SHOWN = 12


class Expected(NamedTuple):
    """FP64 values, and how far from each a result may be before it is rounded to its type."""

    value: torch.Tensor
    error: torch.Tensor


def expected_product(a, b, tolerance=SUM_TOLERANCE):
    """a @ b^T, for dequantised operands (..., m, k) and (..., n, k)."""
    a, b = a.double(), b.double()
    value = a @ b.mT
    return Expected(value, tolerance * (value.abs() + (a.square() @ b.square().mT).sqrt()))


def find_wrong(out, expected, exact=False):
    """Marks the elements outside the bound, NaN among them. With `exact`, all but the correctly rounded value."""
    value, largest = expected.value, torch.finfo(out.dtype).max
    if out.dtype.itemsize == 1:
        value = value.clamp(-largest, largest)
    if exact:
        return out.double() != value.to(out.dtype).double()
    # Infinity counts as the value after the largest, so a result at the edge of f16 may round either way.
    beyond = 65536.0 if out.dtype == torch.float16 else torch.inf
    value, got = value.clamp(-beyond, beyond), out.double().clamp(-beyond, beyond)
    return ~((got - value).abs() <= unit_in_last_place(value, out.dtype) + expected.error)


def _runs(indices):
    runs = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return " ".join(words if len(words) <= RUNS_SHOWN else [*words[: RUNS_SHOWN - 1], "...", words[-1]])


def explain(out, expected, wrong):
    """Where the wrong elements lie, and the first few of them."""
    out, value, error, wrong = (torch.atleast_2d(tensor.cpu()) for tensor in (out, *expected, wrong))
    out, places = out.double(), wrong.nonzero()
    difference = (out - value)[wrong].abs().nan_to_num(0)
    lines = [
        f"{len(places)} of {wrong.numel()} elements are wrong; {int(out[wrong].isnan().sum())} are NaN or unwritten",
        f"  the largest error is {float(difference.max()):.3g}, among values up to {float(value.abs().max()):.3g}",
    ]
    axes = [*["groups"] * (wrong.dim() - 2), "rows", "columns"]
    lines += [f"  {axis}: {_runs(along.unique().tolist())}" for axis, along in zip(axes, places.T, strict=True)]
    for place in map(tuple, places[:ELEMENTS_SHOWN].tolist()):
        lines.append(f"  {place}: got {out[place]:.8g}, expected {value[place]:.8g} +- {error[place]:.2g} and rounding")
    return "\n".join(lines)


def assert_within_bound(out, expected, exact=False):
    assert out.shape == expected.value.shape, f"the shape is {out.shape} but should be {expected.value.shape}"
    wrong = find_wrong(out, expected, exact)
    if wrong.any():
        raise AssertionError(explain(out, expected, wrong))
