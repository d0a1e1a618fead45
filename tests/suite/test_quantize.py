"""The quantisers, bit for bit against one reference in torch, so every device also agrees with every other."""

import dataclasses
import itertools
import random

import pytest
import torch
from support import binding, quantizing, storage
from support.binding import GlobalScale, ScaleRule, Type
from support.formats import BITS, CODE_DTYPES, decode, encode
from support.quantizing import Buffers, Conversion, Layout, Scheme, all_ones
from support.schemes import NVFP4, SCHEMES, given_scales, random_codes, random_layout

every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


def assert_same_memory(got, expected, context):
    for name in ("data", "scales"):
        differs = (getattr(got, name).memory.cpu() != getattr(expected, name).memory.cpu()).nonzero().flatten()
        assert len(differs) == 0, f"{name} differs in {len(differs)} bytes, from {differs[0]}: {context}"


def unless_masked(codes, type_, counts, rows_each=1):
    """Puts back the initial codes wherever a count stops the writing."""
    if counts is None or codes is None:
        return codes
    written = torch.arange(codes.shape[1]) * rows_each < torch.tensor(counts)[:, None]
    return torch.where(written[..., None], codes, all_ones((), type_))


def check(scheme, shape, real_type, device, layout=None, counts=None, sm_limit=0):
    """Quantises and dequantises, and compares all memory, guards and padding included."""
    layout = layout or Layout()
    context = f"{shape} {real_type!r} {layout} {counts=} {sm_limit=}"
    real, given = random_codes(shape, real_type), given_scales(scheme, shape)
    real = unless_masked(real, real_type, counts)  # NaN, which must not be seen.
    values = decode(real, real_type).float().nan_to_num(0)
    codes, scale_codes = quantizing.reference_quantize(values, scheme, given)
    global_scale = quantizing.reference_global_scales(values, scheme)
    restored = encode(quantizing.reference_dequantize(codes, scale_codes, global_scale, scheme), real_type)
    if given is None:
        scale_codes = unless_masked(scale_codes, scheme.scale_type, counts, scheme.block[0] or 1)
    codes = unless_masked(codes, scheme.type, counts)
    expected = Buffers(scheme, layout, shape, "cpu", codes, scale_codes, padding=0 if given is None else 0xFF)

    conversion = Conversion(scheme, real, real_type, device, layout, counts, given, sm_limit)
    assert_same_memory(conversion.quantize(), expected, context)
    assert torch.equal(conversion.global_scale.cpu(), global_scale.flatten()), context
    restored = storage.store(unless_masked(restored, real_type, counts), real_type, layout.real)
    assert torch.equal(conversion.dequantize().memory.cpu(), restored.memory), context


@every_scheme
def test_packed(scheme, device):
    shapes = [(1, 1, 1), (2, 131, 400), (1, 3, 7168), (1, 2, 16400)]
    for shape, real_type in zip(shapes * 2, itertools.cycle([Type.BF16, Type.F16, Type.F32]), strict=False):
        check(scheme, shape, real_type, device)


@every_scheme
def test_any_layout_mask_and_limit(scheme, device):
    chooser = random.Random(repr(dataclasses.astuple(scheme)))
    for _ in range(12):
        groups, rows, k = chooser.choice([1, 3]), chooser.choice([1, 7, 32, 64, 130]), chooser.choice([5, 32, 131, 528])
        real_type = chooser.choice([Type.BF16, Type.BF16, Type.F16, Type.F32, Type.E4M3])
        counts = chooser.choice([None, [chooser.choice([0, 1, rows // 2, rows]) for _ in range(groups)]])
        layout = random_layout(scheme, rows, chooser)
        check(scheme, (groups, rows, k), real_type, device, layout, counts, chooser.choice([0, 0, 0, 1, 3]))


@pytest.mark.parametrize("name", ["row", "int8_row"])
@pytest.mark.parametrize("k", [16384, 16400, 18944, 49152, 49168])
def test_rows_as_long_as_a_block_can_hold(name, k, device):
    check(SCHEMES[name], (1, 3, k), Type.BF16, device)
    check(SCHEMES[name], (2, 5, k), Type.F16, device, Layout(data="padded"), [5, 2], 3)
    check(SCHEMES[name], (1, 2, k), Type.BF16, device, Layout(real="odd"))


@pytest.mark.parametrize("name", ["unscaled", "given_tensor", "tensor", "tensor_reciprocal", "row"])
def test_transposed_input(name, device):
    for shape, real_type in [((2, 200, 272), Type.BF16), ((1, 8, 16), Type.F16), ((1, 72, 1029), Type.BF16)]:
        check(SCHEMES[name], shape, real_type, device, Layout(real="transposed", data="padded"))


@pytest.mark.parametrize("name", ["int8_row", "int4_1x128", "int4_1x32"])
def test_zero_points(name, device):
    scheme, chooser = SCHEMES[name], random.Random(name)
    for shape, real_type in [((1, 1, 1), Type.F32), ((2, 33, 400), Type.BF16), ((3, 7, 131), Type.F16)] * 2:
        layout = dataclasses.replace(random_layout(scheme, 1, chooser), shuffled=False)
        counts = chooser.choice([None, [chooser.randint(0, shape[1]) for _ in range(shape[0])]])
        values = decode(random_codes(shape, real_type), real_type).float()
        values[:, ::3] = values[:, ::3].abs()
        *parts, restored = quantizing.reference_quantize_with_zero_points(values, scheme)
        types = scheme.type, scheme.scale_type, Type.I8
        codes, scales, zeros = (unless_masked(part, type_, counts) for part, type_ in zip(parts, types, strict=True))
        conversion = Conversion(scheme, encode(values, real_type), real_type, device, layout, counts)
        conversion.with_zero_points(layout.real)
        assert_same_memory(conversion.quantize(), Buffers(scheme, layout, shape, "cpu", codes, scales), layout)
        assert torch.equal(conversion.zero_points.memory.cpu(), storage.store(zeros, Type.I8, layout.real).memory)
        restored = storage.store(unless_masked(encode(restored, real_type), real_type, counts), real_type, layout.real)
        assert torch.equal(conversion.dequantize().memory.cpu(), restored.memory), layout


def check_repack(scheme, shape, before, after, device):
    values = decode(random_codes(shape, Type.F32), Type.F32).float()
    codes = quantizing.reference_quantize(values, scheme, given_scales(scheme, shape))
    source, target = Buffers(scheme, before, shape, device, *codes), Buffers(scheme, after, shape, device)
    desc, args = quantizing.repack_call(source, target, shape)
    quantizing.call("smm_repack", desc, device, args)
    assert_same_memory(target, Buffers(scheme, after, shape, "cpu", *codes, padding=0), f"{shape} {before} {after}")


@every_scheme
def test_repack(scheme, device):
    chooser = random.Random(repr(dataclasses.astuple(scheme)))
    for shape in [(2, 64, 160), (1, 131, 77), (3, 32, 33)]:
        check_repack(scheme, shape, *(random_layout(scheme, shape[1], chooser) for _ in range(2)), device)


@pytest.mark.parametrize(
    "shape", [(1, 1, 64), (3, 200, 576), (1, 256, 1024), (2, 200, 2304), (2, 160, 2304), (3, 32, 576)]
)
def test_scales_move_between_rows_and_tiles(shape, device):
    """Rows of scales are whole vectors where K is a multiple of 256, and only whole words elsewhere."""
    orders = [False] if shape[1] % 32 else [False, True]
    for plain, tiled in itertools.product(orders, repeat=2):
        for before, after in itertools.permutations([Layout(shuffled=plain), Layout(scales="128x4", shuffled=tiled)]):
            check_repack(NVFP4, shape, before, after, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["row", "128x128", "128x1", "mxfp4", "nvfp4"])
def test_more_rows_than_a_gpu_takes_at_once(name):
    check(SCHEMES[name], (2, 700, 4112), Type.BF16, "cuda")
    check(SCHEMES[name], (3, 300, 1040), Type.F16, "cuda", counts=[300, 0, 77], sm_limit=2)


@every_scheme
def test_zeros_stay_zeros(scheme, device):
    shape = (1, 4, 64)
    zeros = torch.zeros(shape, dtype=torch.int16)
    conversion = Conversion(scheme, zeros, Type.BF16, device, scale_codes=given_scales(scheme, shape))
    assert (conversion.quantize().data.codes == (0x88 if scheme.type == Type.I4 else 0)).all()
    assert not conversion.dequantize().codes.any()


@pytest.mark.parametrize(
    "name", ["tensor", "row", "1x128", "128x128", "128x1", "mxfp8", "mxfp4", "nvfp4_computed", "int8_row", "int4_1x32"]
)
def test_nan_and_infinity_spoil_their_own_rows_alone(name, device):
    clean = decode(random_codes((1, 8, 256), Type.BF16), Type.BF16).float()
    clean[0, 2, 3] = clean[0, 5, 200] = 0
    spoiled = clean.clone()
    spoiled[0, 2, 3], spoiled[0, 5, 200] = torch.nan, torch.inf
    results = []
    for values in (clean, spoiled):
        conversion = Conversion(SCHEMES[name], encode(values, Type.BF16), Type.BF16, device)
        conversion.quantize()
        results.append(decode(conversion.dequantize().codes[0].cpu(), Type.BF16))
    others = [0, 1, 3, 4, 6, 7]
    assert torch.equal(results[0][others], results[1][others])
    assert results[1][2, 3].isnan()
    if SCHEMES[name].block[0] == 1:
        assert not results[1][5, 200].isfinite()


@pytest.mark.gpu
@every_scheme
def test_gpu_matches_cpu_on_arbitrary_bits(scheme):
    shape = (1, 130, 1040)
    for real_type in (Type.BF16, Type.F16, Type.F32):
        generator = torch.Generator().manual_seed(2)
        bits = torch.randint(2 ** BITS[real_type], shape, generator=generator)
        bits[:, ::2] >>= torch.arange(65)[:, None] % 12  # Rows of tiny values too.
        codes, given = bits.to(CODE_DTYPES[real_type]), given_scales(scheme, shape)
        on_cpu, on_gpu = (Conversion(scheme, codes, real_type, name, scale_codes=given) for name in ("cpu", "cuda"))
        assert_same_memory(on_gpu.quantize(), on_cpu.quantize(), repr(real_type))
        assert torch.equal(on_gpu.dequantize().memory.cpu(), on_cpu.dequantize().memory)


@pytest.mark.gpu
def test_counts_out_of_range_are_clamped_on_a_gpu():
    codes = random_codes((2, 9, 64), Type.BF16)
    got = Conversion(NVFP4, codes, Type.BF16, "cuda", counts=[-5, 2**31 - 1]).quantize()
    assert_same_memory(got, Conversion(NVFP4, codes, Type.BF16, "cpu", counts=[0, 9]).quantize(), "")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tensor", "row", "1x128", "128x128", "128x1", "mxfp4", "nvfp4"])
def test_over_2_to_the_31_elements(name):
    """The matrix repeats 128 rows, so its last ones must come out as those do alone."""
    scheme, repeats, k = SCHEMES[name], 4097, 4096
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("the card has too little free memory")
    small = Conversion(scheme, random_codes((1, 128, k), Type.BF16), Type.BF16, "cpu")
    expected = small.quantize()
    real = small.real.codes.cuda().repeat(repeats, 1, 1)
    desc = binding.QuantizeDesc(rows=128 * repeats, k=k, rule=scheme.rule, amax_floor=scheme.amax_floor)
    desc.real = binding.Matrix(type=Type.BF16)
    scales = binding.Scales(type=scheme.scale_type, block_rows=scheme.block[0], block_k=scheme.block[1])
    desc.quantized = binding.Operand(type=scheme.type, scales=scales, global_scale=scheme.global_scale)
    info, global_scale = quantizing.query(desc, "cuda"), small.global_scale.cuda()
    data, scales, workspace = (
        torch.zeros(size, dtype=torch.uint8, device="cuda")
        for size in (info.data_bytes, info.scales_bytes, info.workspace_bytes)
    )
    operand = {"data": data.data_ptr(), "scales": scales.data_ptr(), "global_scale": global_scale.data_ptr()}
    args = binding.QuantizeArgs(
        real=real.data_ptr(), workspace=workspace.data_ptr(), workspace_bytes=len(workspace), **operand
    )
    quantizing.call("smm_quantize", desc, "cuda", args)
    for got, array in ((data, expected.data), (scales, expected.scales)):
        period = array.memory[array.start : array.start + array.bytes].cuda()
        assert torch.equal(got.view(-1, len(period)), period.expand(len(got) // len(period), -1))
    args = binding.DequantizeArgs(quantized=binding.OperandArgs(**operand), real=real.data_ptr())
    quantizing.call("smm_dequantize", desc, "cuda", args)
    assert torch.equal(real, small.dequantize().codes.cuda().expand_as(real))
    del real, data, got
    torch.cuda.empty_cache()


# ---- Against torchao ----


def peer_input():
    return torch.randn(256, 512, generator=torch.Generator().manual_seed(3)).mul(3).bfloat16()


def assert_matches_peer(scheme, x, data, scales, device, layout=None):
    got = Conversion(scheme, x.view(torch.int16)[None], Type.BF16, device, layout).quantize()
    assert torch.equal(got.scales.codes.cpu().flatten().view(torch.uint8), scales.flatten().view(torch.uint8))
    assert torch.equal(got.data.codes.cpu().flatten(), data.flatten().view(torch.uint8))


@pytest.mark.parametrize(
    ("type_", "rule", "mode"),
    [
        *itertools.product([Type.E4M3, Type.E5M2, Type.E2M1], [ScaleRule.MX_FLOOR], ["FLOOR"]),
        *itertools.product([Type.E4M3, Type.E5M2, Type.E2M1], [ScaleRule.AMAX], ["RCEIL"]),
        (Type.E2M1, ScaleRule.MX_ROUNDED, "EVEN"),
    ],
)
def test_mx_matches_torchao(type_, rule, mode, device):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    dtype = {Type.E4M3: torch.float8_e4m3fn, Type.E5M2: torch.float8_e5m2, Type.E2M1: torch.float4_e2m1fn_x2}[type_]
    x = peer_input()
    scales, data = mx.to_mx(x, dtype, 32, mx.ScaleCalculationMode[mode])
    scheme = Scheme(type_, Type.E8M0, (1, 32), rule)
    assert_matches_peer(scheme, x, data, mx.to_blocked(scales), device, Layout(scales="128x4"))


def test_nvfp4_matches_torchao(device):
    peer = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    # A power of two, since the two libraries apply a global scale in different orders.
    x, global_scale = peer_input(), 2.0**-7
    scales, data = peer.nvfp4_quantize(x, 16, torch.tensor(global_scale))
    scheme = dataclasses.replace(NVFP4, global_scale=GlobalScale.MULTIPLIES, global_value=global_scale)
    assert_matches_peer(scheme, x, data, scales, device)


def test_tensor_scale_matches_torchao(device):
    peer = pytest.importorskip("torchao.float8.float8_utils")
    x = peer_input()
    factor = peer.tensor_to_scale(x, torch.float8_e5m2)
    data = peer.to_fp8_saturated(x.float() * factor, torch.float8_e5m2)
    assert_matches_peer(SCHEMES["tensor_reciprocal"], x, data, 1 / factor, device)
