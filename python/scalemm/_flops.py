"""The formulas by which PyTorch's FlopCounterMode counts the products among the operators of `scalemm.ops`."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from scalemm._arrays import Tensor
from scalemm._forms import GATED, Axes, Grouping, Type
from scalemm._library import parse_form

_K_AXES: dict[int, int] = {Axes.ROWS_FIRST: -1, Axes.COLUMNS_FIRST: -2, Axes.GROUPS_LAST: 1, Axes.FOLDED: -1}
_SLOT_OF_A = 2


def gemm_flops(form: str, slots: str, tensors: list[Tensor], numbers: list[int], *outs: Tensor, out_val: Any) -> Any:
    """2 M N K. The counts of groups stay on the device, so rows of no group are counted too."""
    settings: dict[str, Any] = defaultdict(int, parse_form(form))
    out, a_dtype = (outs or out_val)[0], slots.split()[_SLOT_OF_A].removeprefix("in:")
    is_bytes = settings["a.types.recast"] or a_dtype in ("uint8", "int8")
    is_fp4 = a_dtype.startswith("float4") or (is_bytes and settings["a.types.bytes"] == Type.E2M1)
    is_4_bit = is_fp4 or settings["a.types.allowed"] == 1 << Type.I4
    k = tensors[0].shape[_K_AXES[settings["a.axes"]]] * (2 if is_4_bit else 1)
    sums = out.numel() * (2 if settings["activation"] in GATED else 1)
    if settings["grouping"] in (Grouping.K_SIZES, Grouping.K_PACKED):  # The groups share K between them.
        sums = out.shape[-2] * out.shape[-1]
    return 2 * sums * k


_SLOT_OF_INDICES, _SLOT_OF_GATE_UP, _SLOTS_OF_A_PRODUCT = 7, 11, 5


def moe_flops(form: str, slots: str, tensors: list[Tensor], numbers: list[int], *outs: Tensor, out_val: Any) -> Any:
    """Two for each weight of each chosen expert. The choices stay on the device, so those of no expert count too."""
    settings, given = parse_form(form), iter(tensors)
    args: list[Any] = [next(given) if word.startswith("in:") else None for word in slots.split()]
    weights = 0
    for name, data in zip(("gate_up", "up", "down"), args[_SLOT_OF_GATE_UP::_SLOTS_OF_A_PRODUCT], strict=True):
        if f"{name}.packing.code" in settings:
            weights += int(settings[f"{name}.packing.rows"]) * int(settings[f"{name}.packing.k"])
        elif data is not None:
            is_4_bit = settings.get(f"{name}.types.allowed") in (1 << Type.E2M1, 1 << Type.I4)
            weights += data.shape[1] * data.shape[2] * (2 if is_4_bit else 1)
    return 2 * args[_SLOT_OF_INDICES].numel() * weights
