"""From DeepGEMM's operands, recipes and settings to a form."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, TypeAlias

from scalemm._arrays import Tensor, as_tensor, dtype_name, framework_of, strides_of
from scalemm._checks import ceil_div, check_blocks, check_rank, unpack_pair
from scalemm._forms import FP8, FP8_OR_FP4, HALVES, Gemm, Grouping, Operand, Type, Types
from scalemm._tracing import traceable
from scalemm.peers._fp4 import transpose_packed_fp4, with_k_fastest
from scalemm.peers.deep_gemm._settings import settings
from scalemm.peers.deep_gemm.utils.math import exponents_of, powers_of_two

Pair: TypeAlias = Sequence[Tensor]
Recipe: TypeAlias = Sequence[int] | None
Blocks: TypeAlias = tuple[int, ...] | None
"""The rows and K of a block of A's scales, then those of B's. None is for operands with no scales."""

with_settings = partial(traceable, settings=lambda: (settings.num_sms, settings.alignment))

_UNSCALED = Types(HALVES.allowed | FP8.allowed)
_SCALES = Types.of(Type.F32, Type.E8M0)
_MX_BLOCK = 32


@cache
def _form(
    grouping: Grouping, blocks: Blocks, takes_fp8: bool, num_sms: int, alignment: int, zero_padding: bool
) -> Gemm:
    a, b = (Operand(name, _UNSCALED if takes_fp8 else HALVES) for name in "ab")
    if blocks is not None:
        a = Operand("a[0]", FP8_OR_FP4, "a[1]", _SCALES, blocks[0], blocks[1])
        b = Operand("b[0]", FP8_OR_FP4, "b[1]", _SCALES, blocks[2], blocks[3])
    counts_name = "masked_m" if grouping == Grouping.MASKED else "grouped_layout"
    if grouping in (Grouping.DENSE, Grouping.BATCHED, Grouping.MASKED):
        alignment = 0
    zero_padding |= grouping == Grouping.ROW_INDEX  # DeepGEMM multiplies those rows, which hold zeros.
    return Gemm(
        a, b, grouping, counts_name, "d", group_alignment=alignment, sm_limit=num_sms, zero_padding=zero_padding
    )


def blocks_of(recipe: Recipe, recipe_a: Recipe = None, recipe_b: Recipe = None) -> tuple[int, ...]:
    if recipe_a is None and recipe_b is None:
        if recipe is None:
            return 1, 128, 128, 128
        check_blocks("recipe", tuple(recipe), 3)
        return recipe[0], recipe[2], recipe[1], recipe[2]
    if recipe is not None or recipe_a is None or recipe_b is None:
        raise ValueError("recipe_a and recipe_b must be given together, and in place of recipe")
    check_blocks("recipe_a", tuple(recipe_a), 2)
    check_blocks("recipe_b", tuple(recipe_b), 2)
    return *recipe_a, *recipe_b


def is_packed(scales: Tensor) -> bool:
    return dtype_name(getattr(scales, "dtype", None)) == "int32"


def scales_of(exponents: Tensor, block_k: int) -> Tensor:
    """As the type in which the kernels read such blocks fastest."""
    return (
        framework_of(exponents, "scales").view(exponents, "float8_e8m0fnu")
        if block_k == _MX_BLOCK
        else powers_of_two(exponents)
    )


def _readable(
    name: str, data: Tensor, scales: Tensor, rows: int, block_rows: int, block_k: int
) -> tuple[Tensor, Tensor, int]:
    """Copies FP4 elements and packed scales into layouts that the library reads, and gives the rows of a block."""
    framework_of(data, f"{name}[0]")
    check_rank(f"{name}[0]", data, 2, 3)
    k = data.shape[-1]
    if not dtype_name(data.dtype).startswith("float8") and data.itemsize == 1:
        pairs_rows = strides_of(data)[-1] != 1 and rows > 0 and 2 * data.shape[-2] == rows
        data = transpose_packed_fp4(data.mT) if pairs_rows else with_k_fastest(data, -1)
        k = 2 * data.shape[-1]
    if not is_packed(scales):
        return data, scales, block_rows
    check_rank(f"{name}[1]", scales, data.ndim)
    if scales.shape[-1] != (words := ceil_div(k, 4 * block_k)):
        raise ValueError(
            f"{name}[1] has shape {tuple(scales.shape)} but must have {words} words of packed scales a row"
        )
    # Packing for Blackwell repeats the scale of a block for each of its rows.
    block_rows = 1 if scales.shape[-2] == rows else block_rows
    return data, scales_of(exponents_of(scales)[..., : ceil_div(k, block_k)], block_k), block_rows


def _is_readable(data: Tensor, scales: Tensor) -> bool:
    return dtype_name(getattr(data, "dtype", None)).startswith("float8") and not is_packed(scales)


def run(
    grouping: Grouping,
    blocks: Blocks,
    a: Any,
    b: Any,
    d: Tensor,
    epilogue: object = None,
    *,
    counts: Tensor | None = None,
    c: Tensor | None = None,
    alpha: float | None = None,
    expected_m: int | None = None,
    zero_padding: bool = False,
    takes_fp8: bool = False,
) -> None:
    if epilogue is not None:
        raise NotImplementedError("epilogue must be None: scalemm has none of DeepGEMM's epilogue classes")
    framework_of(d, "d")
    a_scales = b_scales = None
    if blocks is not None:
        (a, a_scales), (b, b_scales) = unpack_pair("a", a), unpack_pair("b", b)
        if not (_is_readable(a, a_scales) and _is_readable(b, b_scales)):
            check_rank("d", d, 2, 3)
            a, a_scales, a_rows = _readable("a", a, a_scales, d.shape[-2], *blocks[:2])
            b, b_scales, b_rows = _readable("b", b, b_scales, d.shape[-1], *blocks[2:])
            blocks = a_rows, blocks[1], b_rows, blocks[3]
    form = _form(grouping, blocks, takes_fp8, settings.num_sms, settings.alignment, zero_padding)
    form.run(d, None, a, b, a_scales, b_scales, counts, as_tensor(alpha, d), None, c, None, None, None, expected_m)


def renamed(new_name: str, value: Any, old_value: Any) -> Any:
    """An argument that older releases of DeepGEMM knew by another name."""
    if (value is None) == (old_value is None):
        raise ValueError(f"{new_name} must be given once, under that name or its older one")
    return old_value if value is None else value


def transposed(name: str, operand: Any) -> Any:
    if isinstance(operand, (tuple, list)):
        return [transposed(f"{name}[{i}]", part) for i, part in enumerate(operand)]
    framework_of(operand, name)
    check_rank(name, operand, 2, 3)
    return operand.mT
