"""The operation in torch FP64, on the tensors' own device, with the error that each step may add."""

import math

import torch

from support.binding import Activation, GlobalScale, ScaleRule, Type
from support.checker import SUM_TOLERANCE, Expected
from support.formats import LARGEST, decode, encode

# A few roundings to f32.
F32_ROUNDINGS = 2.0**-21


def _gelu(x):
    return 0.5 * x * torch.erfc(-x / math.sqrt(2))


def _gelu_tanh(x):
    return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _oss_gate(x):
    return x * torch.sigmoid(1.702 * x)


# Each curve, and where its one minimum lies.
_SILU = (lambda x: x * torch.sigmoid(x), -1.2784645)
_CURVES = {
    Activation.GELU: (_gelu, -0.7517915),
    Activation.GELU_TANH: (_gelu_tanh, -0.7524614),
    Activation.SILU: _SILU,
    Activation.SWIGLU: _SILU,
    Activation.SWIGLU_OSS: (_oss_gate, -1.2784645 / 1.702),
    Activation.GEGLU: (_gelu, -0.7517915),
    Activation.GEGLU_TANH: (_gelu_tanh, -0.7524614),
}


def _through_curve(activation, x, error, limit=math.inf):
    """A curve's extremes over an interval are at the interval's ends or at the curve's minimum."""
    curve, minimum = _CURVES[activation]
    low, high = x - error, x + error
    values = curve(torch.stack([x, low, high, torch.minimum(low.clamp_min(minimum), high)]).clamp_max(limit))
    evaluation = SUM_TOLERANCE * values[0].abs() + F32_ROUNDINGS * x.abs()
    return Expected(values[0], (values - values[0]).abs().amax(0) + evaluation)


def activate(expected, activation, gate_limit=0.0):
    x, error = expected
    if activation == Activation.NONE:
        return expected
    if activation == Activation.RELU:
        return Expected(x.relu(), (x + error).relu() - x.relu())
    if activation == Activation.RELU2:
        return Expected(x.relu() ** 2, (1 + F32_ROUNDINGS) * (x + error).relu() ** 2 - x.relu() ** 2)
    if activation in (Activation.GELU, Activation.GELU_TANH, Activation.SILU):
        return _through_curve(activation, x, error)
    is_oss, half = activation == Activation.SWIGLU_OSS, x.shape[-1] // 2
    gates, partners = (slice(0, None, 2), slice(1, None, 2)) if is_oss else (slice(half), slice(half, None))
    limit = gate_limit or (7 if is_oss else math.inf)
    gate = _through_curve(activation, x[..., gates], error[..., gates], limit)
    linear, linear_error = x[..., partners].clamp(-limit, limit) + is_oss, error[..., partners] + is_oss * F32_ROUNDINGS
    return Expected(gate.value * linear, gate.error * (linear.abs() + linear_error) + gate.value.abs() * linear_error)


def apply_epilogue(product, alpha=None, addends=(), activation=Activation.NONE, output_scale=None, gate_limit=0.0):
    """output_scale * activation(alpha * product + addends), for an Expected and FP64 tensors that broadcast to it."""
    x, error = product
    if alpha is not None:
        x, error = x * alpha, error * alpha.abs()
    for addend in addends:
        x, error = x + addend, error + F32_ROUNDINGS * (x.abs() + addend.abs())
    x, error = activate(Expected(x, error), activation, gate_limit)
    if output_scale is not None:
        x = x * output_scale
        error = error * output_scale.abs() + F32_ROUNDINGS * x.abs()
    return Expected(x, error)


def spread_scales(scales, format_, shape):
    """One scale for each element, in a shape that broadcasts."""
    if format_.block_rows > 1:
        scales = scales.repeat_interleave(format_.block_rows, 1)[:, : shape[1]]
    if format_.block_k:
        scales = scales.repeat_interleave(format_.block_k, 2)[:, :, : shape[2]]
    return scales


def block_maxima(magnitudes, format_):
    groups, row_blocks, k_blocks = format_.scale_shape(magnitudes.shape)
    _, rows, k = magnitudes.shape
    block_rows, block_k = format_.block_rows or max(rows, 1), format_.block_k or max(k, 1)
    padded = magnitudes.new_zeros((groups, row_blocks * block_rows, k_blocks * block_k))
    padded[:, :rows, :k] = magnitudes
    return padded.view(groups, row_blocks, block_rows, k_blocks, block_k).amax((2, 4))


def _find_scales(values, format_, global_scale):
    maxima = block_maxima(values.abs(), format_)
    # On a GPU, torch would turn a division by a plain number into a multiplication.
    scales = maxima / torch.full_like(maxima, LARGEST[format_.cast_type])
    if format_.global_scale != GlobalScale.NONE:
        scales = scales * global_scale if format_.global_scale == GlobalScale.DIVIDES else scales / global_scale
    if format_.cast_rule == ScaleRule.POW2 or format_.scale_type == Type.E8M0:
        scales = _raise_to_power_of_two(scales)
    return decode(encode(scales.clamp_min(2.0**-126), format_.scale_type), format_.scale_type)


def find_global_scale(values, format_):
    """For f32 values that are not all zero."""
    amax = values.abs().amax((1, 2) if format_.global_scale_per_group else (0, 1, 2), keepdim=True)
    span = torch.full_like(amax, LARGEST[Type.E4M3] * LARGEST[format_.cast_type])
    return span / amax if format_.global_scale == GlobalScale.DIVIDES else amax / span


def find_wrong_scales(scales, expected, format_, rule):
    """Marks the scales of a quantised result that no values within the bound would get."""
    magnitudes, largest = expected.value.abs(), LARGEST[format_.type]
    least = block_maxima(magnitudes - expected.error, format_) / largest * (1 - F32_ROUNDINGS)
    most = block_maxima(magnitudes + expected.error, format_) / largest * (1 + F32_ROUNDINGS)
    if rule == ScaleRule.POW2:
        most = torch.where(_raise_to_power_of_two(scales.float()) == scales, 2 * most, torch.nan)
    return ~((least.clamp_min(2.0**-126) <= scales) & (scales <= most.clamp_min(2.0**-126)))


def _raise_to_power_of_two(values):
    return ((values.view(torch.int32) + 0x7FFFFF) & ~0x7FFFFF).view(torch.float32)


def _cast_factors(scales, global_scale, format_):
    numerator = global_scale if format_.global_scale == GlobalScale.DIVIDES else torch.ones_like(scales)
    denominator = scales * global_scale if format_.global_scale == GlobalScale.MULTIPLIES else scales
    return torch.where(scales == 0, 0, numerator / denominator)


def dequantize(codes, scale_codes, global_scale, format_, zero_points=None):
    """An operand's values after any cast, with block scales applied but not the global one."""
    values = decode(codes, format_.type)
    if zero_points is not None:
        values = values - spread_scales(decode(zero_points, Type.I8), format_, codes.shape)
    scales = None if scale_codes is None else decode(scale_codes, format_.scale_type)
    if format_.cast_type != Type.NONE:
        values, global_scale = values.float(), None if global_scale is None else global_scale.float()
        if format_.cast_rule != ScaleRule.GIVEN:
            scales = _find_scales(values, format_, global_scale)
        factors = _cast_factors(values.new_ones((1, 1, 1)) if scales is None else scales.float(), global_scale, format_)
        values = decode(
            encode(values * spread_scales(factors, format_, codes.shape), format_.cast_type), format_.cast_type
        )
    return values if scales is None else values * spread_scales(scales, format_, codes.shape)
