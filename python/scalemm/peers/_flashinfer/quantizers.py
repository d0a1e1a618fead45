"""FlashInfer's quantisers for NVFP4, MXFP4 and MXFP8.

No row's result depends on another row, so `batch_invariant` asks for nothing more.
"""

from __future__ import annotations

from math import prod

from scalemm._arrays import New, Tensor, dtype_name, framework_of, strides_of
from scalemm._checks import check_choice, check_count, check_rank, round_up
from scalemm._forms import TYPE_NAMES, GlobalScale, Grouping, Type
from scalemm._scale_notes import Note, with_note
from scalemm._tracing import traceable
from scalemm.peers._flashinfer.calls import as_f32, padded
from scalemm.peers._flashinfer.layouts import groups_last, shuffle_matrix_a, six_axis_view, tile_scales
from scalemm.peers._flashinfer.recipes import (
    FROM_ENVIRONMENT,
    NVFP44Over6Config,
    Recipe,
    quantize_by,
    recipe_of,
    token_scales,
)
from scalemm.peers._flashinfer.schemes import Scheme, SfLayout, form_of, layout_of
from scalemm.peers._flashinfer.tiles import layout_name

__all__ = [
    "SfLayout",
    "fp4_quantize",
    "mxfp4_quantize",
    "mxfp8_grouped_quantize",
    "mxfp8_quantize",
    "nvfp4_batched_quantize",
    "nvfp4_quantize",
    "scaled_fp4_grouped_quantize",
]

_PLAIN = Recipe()


def _check_blocks(name: str, x: Tensor, block: int) -> None:
    framework_of(x, name)
    if x.ndim == 0 or x.shape[-1] % block:
        raise ValueError(f"{name} has shape {tuple(x.shape)} but K must be a multiple of the block size, {block}")


def _divisors(scheme: Scheme, name: str, global_scale: Tensor | None, real: Tensor, count: int) -> Tensor:
    """One global scale or `count` of them, as divisors that broadcast along the first axis of `real`."""
    if global_scale is None:
        global_scale = framework_of(real, "the input").full(real, (), 1, "float32")
    if prod(global_scale.shape) not in (1, count):
        raise ValueError(f"{name} has shape {tuple(global_scale.shape)} but must hold one value for each matrix")
    divisors = global_scale.reshape(-1, *[1] * (real.ndim - 1))
    return 1 / divisors if scheme.global_scale == GlobalScale.MULTIPLIES else divisors


def quantize_to(
    scheme: Scheme,
    names: tuple[str, str],
    x: Tensor,
    global_scale: Tensor | None = None,
    recipe: Recipe = _PLAIN,
    grouping: Grouping = Grouping.DENSE,
    mask: Tensor | None = None,
    row_amax: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`names` are those of `x` and its global scale. With `row_amax`, there is a global scale for each row."""
    if scheme.element == Type.E2M1:
        check_choice("sf_vec_size", scheme.block, (16,) if scheme.scale == Type.E4M3 else (16, 32))
    _check_blocks(names[0], x, scheme.block)
    framework = framework_of(x, names[0])
    *leading, width = x.shape
    k = width // 2 if scheme.activation else width
    if grouping == Grouping.DENSE:
        stack, rows = [], prod(leading)
    else:
        check_rank(names[0], x, 3)
        *stack, rows = leading
    if scheme.shuffled and rows % 32:
        raise ValueError(f"{names[0]} has {rows} rows but do_shuffle needs a multiple of 32")
    form = form_of(scheme, (names[0], "the elements", "the scales", names[1]), grouping)
    real = x if x.ndim == 2 or stack else x.reshape(rows, width)
    global_scale = as_f32(names[1], global_scale, x)
    shape = (*stack, *scheme.scales_shape(rows, k))
    is_by_recipe = recipe != _PLAIN or row_amax is not None
    is_prescaled = scheme.scale == Type.E4M3 and dtype_name(x.dtype) == "float8_e4m3fn"
    if is_by_recipe or is_prescaled:
        divisors = _divisors(scheme, names[1], global_scale, real, rows if row_amax is not None else prod(stack))
    if is_prescaled:  # FlashInfer takes an FP8 input to have been scaled by global_scale / 6.
        real = framework.convert(framework.convert(real, "float32") * (6 / divisors), "float16")
    if is_by_recipe:
        data, scales = quantize_by(recipe, real, divisors[..., None], row_amax)
        data = (shuffle_matrix_a(data, 128) if scheme.shuffled else data).reshape(*leading, k // 2)
        if scheme.layout != SfLayout.layout_linear:
            scales = tile_scales("the scales", scales, form.quantized.scale_layout, form.quantized.row_order)
        scales = scales.reshape(shape)
    else:
        is_fp4 = scheme.element == Type.E2M1
        data = New((*leading, k // 2), "uint8") if is_fp4 else New((*leading, k), TYPE_NAMES[scheme.element])
        _, data, scales, *_ = framework.call(form, x, (real, data, New(shape, "uint8"), global_scale, mask))
    return data, with_note(scales, Note(layout_name(form.quantized), rows))


def quantize_masked(
    scheme: Scheme, a: Tensor, mask: Tensor, a_global_sf: Tensor | None = None, recipe: Recipe = _PLAIN
) -> tuple[Tensor, Tensor]:
    """Returns the views that `grouped_gemm_nt_masked` takes."""
    data, scales = quantize_to(scheme, ("a", "a_global_sf"), a, a_global_sf, recipe, Grouping.MASKED, mask)
    if scheme.scale == Type.E4M3:
        scales = framework_of(a, "a").view(scales, "float8_e4m3fn")
    return groups_last(data), six_axis_view(scales, *scales.shape)


def _quantize_fp4(
    scheme: Scheme, names: tuple[str, str], x: Tensor, global_scale: Tensor | None = None, recipe: Recipe = _PLAIN
) -> tuple[Tensor, Tensor]:
    framework_of(x, names[0])
    strides = strides_of(x)
    if x.ndim < 2 or strides[-2] != 1 or strides[-1] == 1:
        return quantize_to(scheme, names, x, global_scale, recipe)
    data, scales = quantize_to(scheme, names, x.swapaxes(-1, -2), global_scale, recipe)
    return data.swapaxes(-1, -2), scales.T


@traceable
def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    nvfp4_4over6: NVFP44Over6Config | None = FROM_ENVIRONMENT,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises `input` (..., K) to FP4, and returns uint8 elements (..., K/2) and uint8 scales.

    With e4m3 scales a value is `element * scale / global_scale`, and an e4m3 input is first multiplied by
    `6 / global_scale`. e8m0 scales have no use for a global scale. A column-major input is quantised down its columns,
    and both results come back transposed.
    """
    layout, names = layout_of(is_sf_swizzled_layout, is_sf_8x4_layout), ("input", "global_scale")
    if sf_use_ue8m0:
        if nvfp4_4over6 not in (None, FROM_ENVIRONMENT):
            raise ValueError("nvfp4_4over6 must be None with sf_use_ue8m0: it needs e4m3 scales")
        return _quantize_fp4(Scheme(Type.E2M1, Type.E8M0, sf_vec_size, layout), names, input)
    kind = GlobalScale.MULTIPLIES if is_global_scale_inversed else GlobalScale.DIVIDES
    scheme = Scheme(Type.E2M1, Type.E4M3, sf_vec_size, layout, global_scale=kind)
    return _quantize_fp4(scheme, names, input, global_scale, recipe_of(nvfp4_4over6))


def _quantize_tokens(
    scheme: Scheme, recipe: Recipe, a: Tensor, base: Tensor, used_rows: Tensor | None, out_scale: Tensor | None
) -> tuple[Tensor, ...]:
    _check_blocks("a", a, 16)
    check_rank("a", a, 2)
    if base is None or not hasattr(a, "where"):
        raise ValueError("per_token_activation needs a PyTorch tensor, and an a_global_sf such as 1 / (448 * 6)")
    a = a.detach().float() if a.itemsize == 1 else a.detach()
    if used_rows is not None:  # An index of -1 names the spare last element.
        is_used = a.new_zeros(len(a) + 1).index_fill_(0, used_rows.long().where(used_rows >= 0, len(a)), 1)
        a = a.where(is_used[:-1, None] != 0, 0)
    row_amax = a.abs().amax(-1).float()
    multipliers, global_scales = token_scales(recipe, row_amax, as_f32("a_global_sf", base, a))
    data, scales = quantize_to(scheme, ("a", "a_global_sf"), a, global_scales, recipe, row_amax=row_amax[:, None, None])
    if out_scale is not None:
        multipliers = multipliers * as_f32("out_scale", out_scale, a)
    multipliers = multipliers.reshape(-1, 1)
    return data, scales, (shuffle_matrix_a(multipliers, 128) if scheme.shuffled else multipliers).reshape(-1)


@traceable
def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor | None,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    out_scale: Tensor | None = None,
    nvfp4_4over6: NVFP44Over6Config | None = FROM_ENVIRONMENT,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, ...]:
    """`fp4_quantize` to NVFP4, usually with `a_global_sf = 448 * 6 / amax`.

    `do_shuffle` puts the rows in the order that `mm_fp4(..., backend="trtllm")` reads. With `per_token_activation`,
    `a_global_sf` is usually `1 / (448 * 6)`, and a third result holds each row's multiplier, times any `out_scale`.
    Rows that a given `expanded_idx_to_permuted_idx` does not name become zeros.
    """
    scheme, recipe = Scheme(Type.E2M1, Type.E4M3, sf_vec_size, sfLayout, do_shuffle), recipe_of(nvfp4_4over6)
    if per_token_activation:
        return _quantize_tokens(scheme, recipe, a, a_global_sf, expanded_idx_to_permuted_idx, out_scale)
    if expanded_idx_to_permuted_idx is not None or out_scale is not None:
        raise ValueError("expanded_idx_to_permuted_idx and out_scale must be None without per_token_activation")
    return _quantize_fp4(scheme, ("a", "a_global_sf"), a, a_global_sf, recipe)


@traceable
def mxfp4_quantize(
    a: Tensor,
    backend: str = "auto",
    enable_pdl: bool | None = None,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """`fp4_quantize` to MXFP4: an e8m0 scale for 32 elements, rounded up so that nothing clips."""
    return _quantize_fp4(Scheme(Type.E2M1, Type.E8M0, 32, sfLayout), ("a", ""), a)


@traceable
def mxfp8_quantize(
    input: Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    sf_swizzle_layout: SfLayout | None = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises `input` (..., K) to e4m3, with K padded to `alignment` by zeros, and flat uint8 e8m0 scales."""
    check_count("alignment", alignment)
    _check_blocks("input", input, 32)
    if input.shape[-1] % alignment and alignment % 32:
        raise ValueError(f"alignment is {alignment} but must be a multiple of 32")
    scheme = Scheme(Type.E4M3, Type.E8M0, 32, layout_of(is_sf_swizzled_layout, False, sf_swizzle_layout))
    data, scales = quantize_to(scheme, ("input", ""), padded(input, round_up(input.shape[-1], alignment)))
    return data, scales.reshape(-1)


@traceable
def nvfp4_batched_quantize(
    a: Tensor, a_global_sf: Tensor, sf_vec_size: int = 16, nvfp4_4over6: NVFP44Over6Config | None = FROM_ENVIRONMENT
) -> tuple[Tensor, Tensor]:
    """Quantises each matrix of `a` (G, M, K) to NVFP4. Each row of the scales is one matrix's 128x4 buffer."""
    scheme, recipe = Scheme(Type.E2M1, Type.E4M3, sf_vec_size), recipe_of(nvfp4_4over6)
    data, scales = quantize_to(scheme, ("a", "a_global_sf"), a, a_global_sf, recipe, Grouping.BATCHED)
    return data, scales.reshape(scales.shape[0], prod(scales.shape[1:]))


@traceable
def scaled_fp4_grouped_quantize(
    a: Tensor, mask: Tensor, a_global_sf: Tensor, nvfp4_4over6: NVFP44Over6Config | None = FROM_ENVIRONMENT
) -> tuple[Tensor, Tensor]:
    """Quantises the first `mask[g]` rows of each `a[g]` to NVFP4, as `grouped_gemm_nt_masked` takes its `lhs`.

    `a` is (G, M, K), and `a_global_sf` has one value or one for each group. Rows past a mask are unspecified.
    """
    return quantize_masked(Scheme(Type.E2M1, Type.E4M3, 16), a, mask, a_global_sf, recipe_of(nvfp4_4over6))


@traceable
def mxfp8_grouped_quantize(a: Tensor, mask: Tensor, backend: str = "cutile") -> tuple[Tensor, Tensor]:
    """As `scaled_fp4_grouped_quantize`, for MXFP8. K is padded to a multiple of 128 with zeros."""
    _check_blocks("a", a, 32)
    return quantize_masked(Scheme(Type.E4M3, Type.E8M0, 32), padded(a, round_up(a.shape[-1], 128)), mask)
