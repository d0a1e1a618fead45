"""Problems that find slow corners: every pair of formats, and every epilogue. scalemm quantises the operands itself."""

from typing import Any

import torch
import torch.nn.functional as F

import scalemm

from .operands import BF16, predecoded, product, randn
from .problem import Problem
from .targets import PLAIN, PREDECODED

# The weight's rows, whether there is a bias, and the activation.
EPILOGUES = {
    "bias": (6144, True, None),
    "gelu": (6144, True, "gelu"),
    "swiglu": (6144, False, "swiglu"),
    "odd-n": (6143, False, None),
}


def in_format(values: torch.Tensor, format: str) -> Any:
    """A 16-bit tensor, or a `Quantized`."""
    return values.to(getattr(torch, format)) if format.endswith("16") else scalemm.quantize(values.to(BF16), format)


def operand(format: str, rows: int, k: int) -> tuple[Any, torch.Tensor]:
    """An operand and its values."""
    made = in_format(randn(rows, k) * k**-0.25, format)
    return made, made if torch.is_tensor(made) else scalemm.dequantize(made, torch.float32)


def any_pair(x_format: str, w_format: str, m: int, n: int, k: int) -> Problem:
    (x, x_values), (w, w_values) = operand(x_format, m, k), operand(w_format, n, k)
    p = Problem(2 * m * n * k, x.nbytes + w.nbytes, 2 * m * n, product(x_values, w_values), 2.5e-3)
    p.add("scalemm", scalemm.linear, x, w)
    p.add(PREDECODED, predecoded, x_values.to(BF16), w_values.to(BF16))
    return p


def epilogue(x_format: str, w_format: str, kind: str, m: int, k: int) -> Problem:
    """What a fused epilogue, or an odd width, costs over scalemm's own plain product."""
    n, has_bias, activation = EPILOGUES[kind]
    (x, x_values), (w, w_values) = operand(x_format, m, k), operand(w_format, n, k)
    bias = randn(n, dtype=BF16) if has_bias else None
    exact = product(x_values, w_values) + (bias if has_bias else 0)
    if activation == "swiglu":
        exact = F.silu(exact[:, : n // 2]) * exact[:, n // 2 :]
    elif activation == "gelu":
        exact = F.gelu(exact)
    p = Problem(2 * m * n * k, x.nbytes + w.nbytes, 2 * exact.numel(), exact, 2.5e-3)
    p.add("scalemm", lambda x, w: scalemm.linear(x, w, bias, activation=activation), x, w)
    p.add(PLAIN, scalemm.linear, x, operand(w_format, n + n % 2, k)[0])
    return p
