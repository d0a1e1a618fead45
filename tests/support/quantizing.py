"""The quantising part of include/scalemm.h, and the same arithmetic in torch alone."""

import dataclasses
from ctypes import byref

import torch

from support import binding, gpu, storage
from support.binding import GlobalScale, Grouping, ScaleRule, Type
from support.case import TILED_LAYOUTS, ceil_div, strides_of
from support.formats import CODE_DTYPES, INTEGER_RANGES, LARGEST, NIBBLES, decode, encode

F32_LEAST_NORMAL = torch.finfo(torch.float32).smallest_normal
LEAST_SCALES = {Type.F32: F32_LEAST_NORMAL, Type.BF16: F32_LEAST_NORMAL, Type.F16: 2.0**-24}
F32_LARGEST = torch.finfo(torch.float32).max


def call(name, desc, device, args):
    stream = gpu.current_stream(device)
    function = getattr(binding.library(), name)
    binding.raise_for(function(byref(desc), byref(binding.query_device(device)), byref(args), stream))


def query(desc, device):
    info = binding.QuantizeInfo()
    binding.raise_for(
        binding.library().smm_quantize_query(byref(desc), byref(binding.query_device(device)), byref(info))
    )
    return info


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A format and the way to find its scales. A `global_value` of None is computed, for each group."""

    type: Type
    scale_type: Type = Type.NONE
    block: tuple[int, int] = (0, 0)
    rule: ScaleRule = ScaleRule.AMAX
    amax_floor: float = 0.0
    global_scale: GlobalScale = GlobalScale.NONE
    global_value: float | None = 1.0

    def scale_shape(self, shape):
        return shape[0], *(ceil_div(extent, size or extent) for extent, size in zip(shape[1:], self.block, strict=True))

    def spread(self, per_block, shape):
        for axis, size in enumerate(self.block, start=1):
            per_block = per_block.index_select(axis, torch.arange(shape[axis]) // (size or shape[axis]))
        return per_block


@dataclasses.dataclass(frozen=True)
class Layout:
    real: str = "packed"
    data: str = "packed"
    scales: str = "packed"
    shuffled: bool = False


class Buffers:
    """A quantised operand in memory, between guards. It starts as all ones, or holds the given codes."""

    def __init__(self, scheme, layout, shape, device, codes=None, scale_codes=None, padding=0xFF):
        scale_type = scheme.scale_type or Type.F32
        if codes is None:
            codes = torch.full(shape, 0xFF, dtype=torch.uint8)
        elif scheme.type in NIBBLES and shape[2] % 2:
            # The spare half of a row's last byte is zero, unless the row was never written.
            codes = torch.cat([codes, torch.where(codes[..., -1:] == 0xFF, 0xFF, 0).to(torch.uint8)], dim=2)
        if scale_codes is None:
            scale_codes = all_ones(scheme.scale_shape(shape), scale_type)
        if layout.shuffled:
            codes = storage.shuffle_rows(codes)
            scale_codes = storage.shuffle_rows(scale_codes) if scheme.block[0] == 1 else scale_codes
        self.data = storage.Array(shape, scheme.type, layout.data, device).write(codes.to(device))
        self.operand = binding.Operand(type=scheme.type, row_order=layout.shuffled, global_scale=scheme.global_scale)
        self.operand.global_scale_per_group = scheme.global_value is None
        self.operand.group_stride, self.operand.row_stride, self.operand.k_stride = strides_of(
            layout.data, shape, scheme.type
        )
        scales = self.operand.scales
        scales.type, (scales.block_rows, scales.block_k) = scheme.scale_type, scheme.block
        if layout.scales in TILED_LAYOUTS:
            scales.layout = TILED_LAYOUTS[layout.scales]
            tiles = storage.store_scales(scale_codes.to(device), scale_type, layout.scales, padding)
            self.scales = storage.store(tiles.codes, scale_type)
        else:
            self.scales = storage.store(scale_codes.to(device), scale_type, layout.scales)
            scales.group_stride, scales.row_stride, scales.k_stride = self.scales.strides


def repack_call(source, target, shape):
    """The descriptor and the arguments that copy one Buffers to another."""
    desc = binding.RepackDesc(
        groups=shape[0], rows=shape[1], k=shape[2], **{"from": source.operand, "to": target.operand}
    )
    args = binding.RepackArgs(from_data=source.data.address, from_scales=source.scales.address)
    args.to_data, args.to_scales = target.data.address, target.scales.address
    return desc, args


def all_ones(shape, type_):
    return torch.full(shape, -1).to(CODE_DTYPES[type_])


class Conversion:
    """Real values in memory, and the calls that take them to a scheme's buffers and back."""

    def __init__(self, scheme, codes, real_type, device, layout=None, counts=None, scale_codes=None, sm_limit=0):
        self.device, self.layout, self.shape = device, layout or Layout(), tuple(codes.shape)
        self.zero_points = None
        self.real = storage.store(codes.to(device), real_type, self.layout.real)
        self.buffers = Buffers(scheme, self.layout, self.shape, device, scale_codes=scale_codes)
        self.global_scale = torch.full(self.shape[:1], scheme.global_value or -1.0, device=device)
        self.counts = torch.tensor(counts or [0], dtype=torch.int32, device=device)
        groups, rows, k = self.shape
        self.desc = binding.QuantizeDesc(
            rows=rows, k=k, groups=groups, quantized=self.buffers.operand, sm_limit=sm_limit
        )
        self.desc.grouping = Grouping.MASKED if counts else Grouping.BATCHED
        self.desc.real = binding.Matrix(type=real_type)
        self.desc.real.group_stride, self.desc.real.row_stride, self.desc.real.column_stride = self.real.strides
        self.desc.rule, self.desc.amax_floor = scheme.rule, scheme.amax_floor
        self.desc.compute_global_scale = scheme.global_value is None

    def with_zero_points(self, layout):
        shape = self.buffers.scales.shape
        self.zero_points, matrix = storage.Array(shape, Type.I8, layout, self.device), self.desc.zero_points
        matrix.type, (matrix.group_stride, matrix.row_stride, matrix.column_stride) = Type.I8, self.zero_points.strides
        return self

    def addresses(self):
        buffers = self.buffers
        return {
            "data": buffers.data.address,
            "scales": buffers.scales.address,
            "global_scale": self.global_scale.data_ptr(),
        }

    def quantize(self):
        size = query(self.desc, self.device).workspace_bytes
        workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=self.device)
        args = binding.QuantizeArgs(real=self.real.address, counts=self.counts.data_ptr(), **self.addresses())
        args.workspace, args.workspace_bytes = workspace.data_ptr(), size
        args.zero_points = self.zero_points and self.zero_points.address
        call("smm_quantize", self.desc, self.device, args)
        return self.buffers

    def dequantize(self):
        real = storage.Array(self.shape, self.real.type, self.layout.real, self.device)
        args = binding.DequantizeArgs(real=real.address, counts=self.counts.data_ptr())
        args.quantized = binding.OperandArgs(**self.addresses())
        args.zero_points = self.zero_points and self.zero_points.address
        call("smm_dequantize", self.desc, self.device, args)
        return real


# ---- The reference: f32 on the CPU, for finite values ----


def _block_amax(values, scheme):
    _, row_blocks, k_blocks = scheme.scale_shape(values.shape)
    rows, k = (size or extent for size, extent in zip(scheme.block, values.shape[1:], strict=True))
    padded = torch.nn.functional.pad(
        values.abs(), (0, k_blocks * k - values.shape[2], 0, row_blocks * rows - values.shape[1])
    )
    return padded.view(-1, row_blocks, rows, k_blocks, k).amax((2, 4)).clamp_min(scheme.amax_floor)


def _power_of_two(exponents):
    return torch.exp2(exponents.double().clamp(-127, 127)).float()


def _exact_scales(amax, scheme, global_scale):
    largest = torch.tensor(LARGEST[scheme.type])
    if scheme.rule in (ScaleRule.MX_FLOOR, ScaleRule.MX_ROUNDED):
        doubles = (amax.frexp().mantissa >= 0.875) & (scheme.rule == ScaleRule.MX_ROUNDED)
        return _power_of_two(amax.double().log2().floor() - largest.log2().floor() + doubles)
    if scheme.rule == ScaleRule.POW2_EPSILON:
        return _power_of_two((amax / largest).double().log2().float().ceil())
    plain = amax / largest
    scales = plain / global_scale if scheme.global_scale == GlobalScale.MULTIPLIES else plain * global_scale
    rounds_up = scheme.rule == ScaleRule.POW2 or scheme.scale_type == Type.E8M0
    return _power_of_two(scales.double().log2().ceil()) if rounds_up else scales


def reference_global_scales(values, scheme):
    if scheme.global_value is not None:
        return torch.full((len(values), 1, 1), scheme.global_value)
    amax, span = values.abs().amax((1, 2), keepdim=True), torch.tensor(448 * LARGEST[scheme.type])
    return torch.where(amax == 0, 1, span / amax if scheme.global_scale == GlobalScale.DIVIDES else amax / span)


def reference_quantize(values, scheme, scale_codes=None):
    """The element and scale codes of f32 values."""
    global_scale = reference_global_scales(values, scheme)
    if scheme.rule == ScaleRule.RECIPROCAL:
        factors = (torch.tensor(LARGEST[scheme.type]) / _block_amax(values, scheme)).clamp_max(1 / F32_LEAST_NORMAL)
        return encode(values * scheme.spread(factors, values.shape), scheme.type), encode(1 / factors, Type.F32)
    if scheme.rule != ScaleRule.GIVEN:
        exact = _exact_scales(_block_amax(values, scheme), scheme, global_scale)
        scale_codes = encode(exact.clamp_min(LEAST_SCALES.get(scheme.scale_type, 0)), scheme.scale_type)
    scales = _spread_scales(scale_codes, scheme, values.shape)
    if scheme.rule == ScaleRule.POW2_EPSILON:
        return encode(values / (scales + 1e-8), scheme.type), scale_codes
    factors = 1 / (scales * global_scale) if scheme.global_scale == GlobalScale.MULTIPLIES else global_scale / scales
    return encode(values * factors.clamp_max(F32_LARGEST), scheme.type), scale_codes


def reference_quantize_with_zero_points(values, scheme):
    """The codes of the elements, the scales and the zero points, and the values that they stand for."""
    least, most = INTEGER_RANGES[scheme.type]
    below, above = (_block_amax(side.clamp_min(0), scheme) for side in (-values, values))
    exact = ((below + above) / torch.tensor(float(most - least))).clamp_min(LEAST_SCALES[scheme.scale_type])
    scale_codes = encode(exact, scheme.scale_type)
    scales = decode(scale_codes, scheme.scale_type).float()
    zero_points = ((below * (1 / scales)).round() + least).clamp_max(most)
    scales, zeros = (scheme.spread(each, values.shape) for each in (scales, zero_points))
    codes = encode((values * (1 / scales)).round() + zeros, scheme.type)
    return codes, scale_codes, encode(zero_points, Type.I8), (decode(codes, scheme.type).float() - zeros) * scales


def reference_dequantize(codes, scale_codes, global_scale, scheme):
    scales = _spread_scales(scale_codes, scheme, codes.shape)
    factors = scales / global_scale if scheme.global_scale == GlobalScale.DIVIDES else scales * global_scale
    return decode(codes, scheme.type).float() * factors


def _spread_scales(scale_codes, scheme, shape):
    return (
        torch.ones(()) if scale_codes is None else scheme.spread(decode(scale_codes, scheme.scale_type).float(), shape)
    )
