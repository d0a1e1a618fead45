"""FlashInfer's quantisers, layout helpers and test utilities."""

import itertools

import pytest
import torch
from operands import BF16, E4M3, F16, F32, assert_same_bits, int32, normal, shuffle, tile, values_of

import scalemm
from scalemm import SfLayout
from scalemm.testing.utils import bench_gpu_time, bench_gpu_time_with_cudagraph, dequantize_fp8, quantize_fp8

LINEAR = SfLayout.layout_linear
E8M0 = torch.float8_e8m0fnu


def global_scale_of(x):
    return 448 * 6 / x.float().abs().max()


# Each format's quantiser and inverse for a given layout, its scales' dtype, and its block.
FAMILIES = {
    "nvfp4": (
        lambda x, layout: scalemm.nvfp4_quantize(x, 64.0, layout),
        lambda data, scales, layout: 64 * scalemm.nvfp4_dequantize(data, scales, 64.0, layout),
        E4M3,
        16,
    ),
    "mxfp4": (lambda x, layout: scalemm.mxfp4_quantize(x, sfLayout=layout), scalemm.mxfp4_dequantize, E8M0, 32),
    "mxfp8": (
        lambda x, layout: scalemm.mxfp8_quantize(x, sf_swizzle_layout=layout),
        lambda data, scales, layout: scalemm.mxfp8_dequantize(data, scales, sf_swizzle_layout=layout),
        E8M0,
        32,
    ),
}


def test_a_block_of_nvfp4_worked_by_hand(device):
    x = torch.zeros(1, 16, device=device)
    x[0, :6] = torch.tensor([1, -0.5, 0.3, 0.1, -0.02, 0.7])
    for scale, inversed in ((256.0, False), (1 / 256, True)):
        scale_tensor = torch.tensor([scale], device=device)
        data, scales = scalemm.fp4_quantize(x.half(), scale_tensor, 16, False, False, False, inversed)
        assert (data.tolist(), scales.tolist()) == ([[0xD7, 0x13, 0x68, 0, 0, 0, 0, 0]], [[0x63]])


@pytest.mark.parametrize("format_", FAMILIES)
@pytest.mark.parametrize(("layout", "tile_rows"), [(SfLayout.layout_128x4, 128), (SfLayout.layout_8x4, 8), (LINEAR, 1)])
def test_layouts_and_inverses(device, format_, layout, tile_rows):
    quantize, dequantize, scale_dtype, block = FAMILIES[format_]
    x = normal(device, 3, 67, 96)
    plain_data, plain_scales = quantize(x.cpu().flatten(0, 1), LINEAR)
    plain_scales = plain_scales.view(201, -1)
    data, scales = quantize(x, layout)
    expected = plain_scales if layout == LINEAR else tile(plain_scales, tile_rows)
    assert_same_bits(data.cpu(), plain_data.view(3, 67, -1))
    assert_same_bits(scales.cpu(), expected.view(-1 if format_ == "mxfp8" else (201 + -201 % tile_rows, -1)))
    values = values_of(plain_data, plain_scales.view(scale_dtype), 1, block)
    assert torch.equal(dequantize(data, scales, layout).cpu().double(), values.view(x.shape))


def test_mx_formats_agree_with_torchao():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = normal("cpu", 128, 256) * torch.logspace(-6, 6, 128)[:, None].to(BF16)
    for format_, dtype in (("mxfp4", torch.float4_e2m1fn_x2), ("mxfp8", E4M3)):
        their_scales, their_data = mx.to_mx(x, dtype, 32, mx.ScaleCalculationMode.RCEIL)
        data, scales = FAMILIES[format_][0](x, LINEAR)
        assert torch.equal(scales.flatten(), their_scales.view(torch.uint8).flatten())
        assert torch.equal(data.view(torch.uint8), their_data.view(torch.uint8))


def test_nvfp4_and_its_tiles_agree_with_torchao():
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    x = normal("cpu", 200, 96, dtype=F32)
    their_scales, their_data = nv.nvfp4_quantize(x, 16, torch.tensor(1 / 256))
    data, scales = scalemm.nvfp4_quantize(x, 256.0)
    assert torch.equal(scales.flatten(), to_blocked(their_scales.view(torch.uint8)).flatten())
    assert torch.equal(data, their_data.view(torch.uint8))


def test_shuffling(device):
    x = normal(device, 128, 96, dtype=F16)
    scale = global_scale_of(x)
    plain_data, plain_scales = scalemm.nvfp4_quantize(x, scale, LINEAR)
    data, scales = scalemm.nvfp4_quantize(x, scale, do_shuffle=True)
    assert_same_bits(data, shuffle(plain_data))
    assert_same_bits(scales.flatten(), tile(shuffle(plain_scales)))
    assert_same_bits(scalemm.shuffle_matrix_a(plain_data, 128), data)
    assert_same_bits(scalemm.shuffle_matrix_sf_a(plain_scales, 128), scales.flatten())
    assert_same_bits(scalemm.unshuffle_matrix_a(data, 128), plain_data)
    unshuffled = scalemm.nvfp4_dequantize(data, scales, scale, do_shuffle=True)
    assert_same_bits(unshuffled, scalemm.nvfp4_dequantize(plain_data, plain_scales, scale, LINEAR))
    order = scalemm.shuffle_matrix_a(torch.arange(16, device=device)[:, None], 64)
    assert order.flatten().tolist() == [*range(0, 16, 2), *range(1, 16, 2)]


@pytest.mark.parametrize("shape", [(200, 6), (3, 5, 9)])
def test_interleaving(device, shape):
    scales = torch.randint(256, shape, dtype=torch.uint8, device=device)
    tiled = scalemm.block_scale_interleave(scales)
    assert_same_bits(tiled, tile(scales))
    assert_same_bits(scalemm.block_scale_deinterleave(tiled, shape), scales)
    out = torch.empty_like(tiled, dtype=BF16)
    assert scalemm.block_scale_interleave(scales.to(BF16), out=out) is out
    assert_same_bits(out, tiled.to(BF16))


@pytest.mark.parametrize("shape", [(160, 144), (32, 36), (64, 7), (0, 16), (32, 0)])
def test_scales_are_shuffled_and_tiled_at_once(device, shape):
    rows, blocks = shape
    wide = torch.randint(256, (rows, blocks + 16), dtype=torch.uint8, device=device)
    views = wide[:, :blocks], wide[:, 4 : blocks + 4], wide[:, 1 : blocks + 1], wide.T.contiguous().T[:, :blocks]
    for scales, dtype, tile_m in itertools.product(views, (torch.uint8, E4M3, E8M0), (64, 128)):
        expected = scalemm.block_scale_interleave(scalemm.shuffle_matrix_a(scales, tile_m))
        assert_same_bits(scalemm.shuffle_matrix_sf_a(scales.view(dtype), tile_m), expected.view(dtype))


def test_a_column_major_input_is_quantised_down_its_columns(device):
    x = normal(device, 24, 64)
    for found, expected in zip(scalemm.fp4_quantize(x.T), scalemm.fp4_quantize(x), strict=True):
        assert_same_bits(found, expected.T)


def test_mxfp8_pads_to_the_alignment(device):
    x = normal(device, 5, 96)
    padded = scalemm.mxfp8_quantize(torch.nn.functional.pad(x, (0, 32)), False)
    for found, expected in zip(scalemm.mxfp8_quantize(x, False, 128), padded, strict=True):
        assert_same_bits(found, expected)


def test_global_scales_of_other_dtypes_and_an_fp8_input(device):
    x, scale = normal(device, 8, 64).to(E4M3), torch.tensor(96.0, dtype=BF16)
    expected = scalemm.nvfp4_quantize((x.float() * (6 / 96)).half(), 96.0)
    for found, wanted in zip(scalemm.nvfp4_quantize(x, scale), expected, strict=True):
        assert_same_bits(found, wanted)


def test_the_inverses_that_the_peer_has_give_values_on_the_cpu(device):
    x = normal(device, 8, 64)
    nv, mx4, mx8 = (
        scalemm.nvfp4_quantize(x, 64.0),
        scalemm.mxfp4_quantize(x, sfLayout=LINEAR),
        scalemm.mxfp8_quantize(x),
    )
    mx4_values = scalemm.mxfp4_dequantize(*mx4, LINEAR, to_host=False)
    assert mx4_values.device == x.device
    for found, expected in [
        (scalemm.e2m1_and_ufp8sf_scale_to_float(*nv, torch.tensor([1 / 64])), scalemm.nvfp4_dequantize(*nv, 64.0)),
        (scalemm.e2m1_and_ufp8sf_scale_to_float(*mx4, torch.tensor([5.0]), 32, 0, False), mx4_values),
        (scalemm.mxfp4_dequantize(*mx4, LINEAR), mx4_values),
        (scalemm.mxfp4_dequantize_host(*mx4), mx4_values),
        (scalemm.mxfp8_dequantize_host(mx8[0].view(torch.uint8), mx8[1]), scalemm.mxfp8_dequantize(*mx8)),
    ]:
        assert_same_bits(found, expected.cpu())


def test_batched_and_masked_quantisers_tile_each_matrix(device):
    x, masks, scale = normal(device, 2, 130, 96), int32(device, [130, 130]), torch.tensor([64.0], device=device)
    apart = [torch.stack(parts) for parts in zip(*(scalemm.nvfp4_quantize(each, scale) for each in x), strict=True)]
    data, scales = scalemm.nvfp4_batched_quantize(x, scale)
    assert_same_bits(data, apart[0])
    assert_same_bits(scales, apart[1].flatten(1))
    data, scales = scalemm.mxfp8_grouped_quantize(x, masks)
    for group, matrix in enumerate(x):
        wanted_data, wanted_scales = scalemm.mxfp8_quantize(matrix, alignment=128)
        assert_same_bits(data[..., group], wanted_data)
        assert_same_bits(scales[..., group].permute(2, 4, 0, 1, 3).flatten(), wanted_scales)


def test_gated_activations_alone_and_before_quantisers(device):
    x, masks, scale = normal(device, 2, 5, 256), int32(device, [5, 5]), torch.tensor([64.0], device=device)
    gate, up = x.double().chunk(2, -1)
    functional, hidden = torch.nn.functional, scalemm.silu_and_mul(x)
    torch.testing.assert_close(hidden, (functional.silu(gate) * up).to(BF16))
    torch.testing.assert_close(scalemm.gelu_and_mul(x), (functional.gelu(gate) * up).to(BF16))
    torch.testing.assert_close(scalemm.gelu_tanh_and_mul(x), (functional.gelu(gate, approximate="tanh") * up).to(BF16))
    for fused, plain, args in [
        (scalemm.silu_and_mul_nvfp4_quantize, scalemm.fp4_quantize, [scale]),
        (scalemm.silu_and_mul_scaled_nvfp4_experts_quantize, scalemm.scaled_fp4_grouped_quantize, [masks, scale]),
        (scalemm.silu_and_mul_mxfp8_experts_quantize, scalemm.mxfp8_grouped_quantize, [masks]),
    ]:
        for found, expected in zip(fused(x, *args), plain(hidden, *args), strict=True):
            assert_same_bits(found, expected)


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("k", [96, 640])
def test_a_fused_activation_gives_the_bytes_of_two_calls(device, dtype, k):
    x = normal(device, 2, 9, 2 * k + 1, dtype=dtype)[..., 1:]
    x[..., :k] = x[..., :k].round()  # So few gates that none of their products lies by a tie.
    x[..., k:] = (4 * x[..., k:]).round()
    masks, scales = int32(device, [9, 4]), torch.tensor([64.0, 3.0], device=device)
    for source, layout in itertools.product([x, x[0], x[0].T.contiguous().T, x[:, :0]], [(1, 0), (1, 1), (0, 0)]):
        fused = scalemm.silu_and_mul_nvfp4_quantize(source, scales[:1], 16, *layout)
        plain = scalemm.fp4_quantize(scalemm.silu_and_mul(source), scales[:1], 16, False, *layout)
        for found, expected in zip(fused, plain, strict=True):
            assert_same_bits(found, expected)
    for fused, plain, args in [
        (scalemm.silu_and_mul_scaled_nvfp4_experts_quantize, scalemm.scaled_fp4_grouped_quantize, [masks, scales]),
        (scalemm.silu_and_mul_mxfp8_experts_quantize, scalemm.mxfp8_grouped_quantize, [masks]),
    ]:
        found, expected = fused(x, *args), plain(scalemm.silu_and_mul(x), *args)
        assert_same_bits(found[0][:4], expected[0][:4])
        assert_same_bits(found[1][:4], expected[1][:4])


def test_a_fused_activation_leaves_no_arithmetic_to_pytorch(device):
    x, masks, scale = normal(device, 2, 5, 256), int32(device, [5, 5]), torch.tensor([64.0], device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        scalemm.silu_and_mul_nvfp4_quantize(x, scale)
        scalemm.silu_and_mul_scaled_nvfp4_experts_quantize(x, masks, scale)
        scalemm.silu_and_mul_mxfp8_experts_quantize(x, masks)
    names = {event.name for event in profile.events()}
    assert "scalemm::silu_and_mul_nvfp4_quantize" in names
    assert not names & {"aten::silu", "aten::mul", "aten::copy_", "aten::fill_"}


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (torch.int8, 127)])
@pytest.mark.parametrize("group_size", [8, 64])
def test_groups_of_a_token(device, dtype, largest, group_size):
    x = normal(device, 5, 128) * torch.logspace(-4, 1, 5, device=device)[:, None]
    expected = x.view(5, -1, group_size).abs().amax(-1).clamp(min=1e-3) / largest
    data, scales = scalemm.per_token_group_quant_8bit(x, group_size, 1e-3, dtype, True, True)
    assert (data.dtype, scales.stride()) == (dtype, (1, 8))
    torch.testing.assert_close(scales, expected, rtol=1e-6, atol=0)
    ideal = x / scales.repeat_interleave(group_size, 1)
    torch.testing.assert_close(
        data.float(), ideal, rtol=2**-4 if dtype == E4M3 else 1e-6, atol=1e-3 if dtype == E4M3 else 0.5
    )
    raised = scalemm.per_token_group_quant_8bit(x[None], group_size, 1e-3, dtype, scale_ue8m0=True)[1]
    assert torch.equal(raised[0], expected.log2().ceil().exp2())


@pytest.mark.parametrize("layout", SfLayout)
def test_exact_arithmetic_changes_only_near_ties(device, layout, monkeypatch):
    x = normal(device, 2, 32, 96, dtype=F32)
    settings = {"sfLayout": layout, "do_shuffle": layout == SfLayout.layout_128x4}
    expected = scalemm.nvfp4_quantize(x, 256.0, **settings)
    monkeypatch.setenv("FLASHINFER_DISABLE_FP4_QUANT_FAST_MATH", "1")
    for found, wanted in zip(scalemm.nvfp4_quantize(x, 256.0, **settings), expected, strict=True):
        assert_same_bits(found, wanted)


@pytest.mark.parametrize(("mode", "power"), [("MAE", 1), ("MSE", 2)])
def test_4_over_6_takes_the_scale_that_errs_less(device, mode, power, monkeypatch):
    x, config = normal(device, 16, 128, dtype=F32), scalemm.NVFP44Over6Config(256, mode)
    x[0, :32] = torch.tensor([6, 1, 1, 1] * 4 + [4, 3, 3, 3] * 4)
    results = [scalemm.nvfp4_quantize(x, 64.0, LINEAR, nvfp4_4over6=each) for each in (config, None)]
    better, plain = (
        (scalemm.nvfp4_dequantize(*each, 64.0, LINEAR) - x).abs().pow(power).view(-1, 16).sum(1) for each in results
    )
    assert (better <= plain + 1e-6).all()
    assert better[:2].tolist() == [0, 0] != plain[:2].tolist()
    monkeypatch.setenv("FLASHINFER_NVFP4_4OVER6", "1")
    monkeypatch.setenv("FLASHINFER_NVFP4_4OVER6_ERR_MODE", mode)
    assert_same_bits(scalemm.nvfp4_quantize(x, 64.0, LINEAR)[1], results[0][1])
    assert_same_bits(scalemm.nvfp4_batched_quantize(x[None], 64.0)[0][0], results[0][0])
    assert_same_bits(scalemm.nvfp4_quantize(x, 64.0, LINEAR, nvfp4_4over6=None)[1], results[1][1])


def test_a_global_scale_for_each_token(device):
    x = normal(device, 32, 64, dtype=F32) * torch.logspace(-4, 4, 32, device=device)[:, None]
    x[3] = 0
    base = scalemm.make_nvfp4_global_scale(x, True)
    data, scales, multipliers = scalemm.nvfp4_quantize(x, base, LINEAR, per_token_activation=True)
    assert_same_bits(multipliers, x.abs().amax(1) * base)
    for row in (0, 3, 31):
        wanted = scalemm.nvfp4_quantize(x[row, None], scalemm.make_nvfp4_global_scale(x[row], False), LINEAR)
        assert_same_bits(data[row], wanted[0][0])
        assert_same_bits(scales[row], wanted[1][0])
    named = {"expanded_idx_to_permuted_idx": int32(device, [31, -1, 0]), "out_scale": torch.tensor(2.0)}
    found = scalemm.nvfp4_quantize(x, base, do_shuffle=True, per_token_activation=True, **named)[2]
    multipliers[1:31] = 0
    assert_same_bits(found, 2 * shuffle(multipliers[:, None]).flatten())


def test_bad_input(device):
    x = normal(device, 8, 64)
    data, scales = scalemm.mxfp4_quantize(x)
    for call, message in [
        (lambda: scalemm.fp4_quantize(x[:, :40]), r"input has shape \(8, 40\) but K must be a multiple"),
        (lambda: scalemm.fp4_quantize(x, sf_vec_size=32), "sf_vec_size is 32 but must be one of 16"),
        (lambda: scalemm.nvfp4_quantize(x, x[0].float()), r"a_global_sf has shape \(64,\)"),
        (lambda: scalemm.nvfp4_quantize(x, None, do_shuffle=True), "a has 8 rows but do_shuffle needs"),
        (lambda: scalemm.nvfp4_quantize(x, None, 7), "the scale layout is 7"),
        (lambda: scalemm.mxfp4_dequantize(data, scales[:8]), "a_sf holds 32 bytes but the 128x4 layout needs 512"),
        (lambda: scalemm.block_scale_deinterleave(scales, (200, 2)), "swizzled_sf holds 512 bytes"),
        (lambda: scalemm.block_scale_interleave(x.float()), "unswizzled_sf has dtype float32"),
        (lambda: quantize_fp8(x, (8, 2), (1, 128), "K"), r"scale_shape is \(8, 2\) but must be \(8, 1\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_quantize_fp8_worked_by_hand(device):
    x = torch.zeros(1, 256, device=device)
    x[0, :3] = torch.tensor([3, 1, -0.3])
    data, scales = quantize_fp8(x, (2, 1), (1, 128), "MN")
    assert data.view(torch.uint8)[0, :4].tolist() == [0x7C, 0x70, 0xE2, 0]
    assert scales.tolist() == [[2**-7], [2**-22]]


@pytest.mark.parametrize(
    ("shape", "tile_shape", "scale_shape", "mode"),
    [
        ((6, 384), (1, 128), (6, 3), "K"),
        ((200, 384), (128, 128), (3, 2), "MN"),
        ((4, 256, 384), (1, 128, 128), (4, 3, 2), "MN"),
        ((128, 256), (64, 64), (2, 4), "K"),
    ],
)
def test_dequantize_fp8_inverts_it(device, shape, tile_shape, scale_shape, mode):
    x = normal(device, *shape, dtype=F32) * torch.logspace(0, 2, shape[-1], device=device)
    data, scales = quantize_fp8(x, scale_shape, tile_shape, mode)
    values = dequantize_fp8(data, scales, mode)
    assert torch.equal(values.double(), values_of(data, scales if mode == "K" else scales.mT, *tile_shape[-2:]))
    torch.testing.assert_close(values, x, rtol=2**-4, atol=2**-9 * scales.max().item())


@pytest.mark.gpu
@pytest.mark.parametrize(("timer", "calls_a_repeat"), [(bench_gpu_time, 1), (bench_gpu_time_with_cudagraph, 10)])
def test_timers_run_the_function_for_each_repeat(timer, calls_a_repeat):
    def count_calls(repeats):
        calls, one = torch.zeros((), device="cuda"), torch.ones((), device="cuda")
        times = timer(calls.add_, 1, repeats, l2_flush_size_mb=1, input_args=(one,))
        assert len(times) == repeats
        assert min(times) > 0
        return calls.item()

    assert count_calls(5) - count_calls(2) == 3 * calls_a_repeat


@pytest.mark.parametrize("mode", ["K", "MN"])
@pytest.mark.parametrize(
    ("shape", "tile_shape"), [((5, 300), (1, 128)), ((2, 256, 256), (1, 128, 128)), ((9, 70), (4, 8))]
)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_quantize_fp8_follows_its_formula_in_the_dtype_of_its_input(device, shape, tile_shape, mode, dtype):
    x = normal(device, *shape, dtype=dtype) * torch.logspace(-6, 2, shape[-1], device=device).to(dtype)
    grid = [-(-size // step) for size, step in zip(shape, tile_shape, strict=True)]
    data, scales = quantize_fp8(x, grid if mode == "K" else (*grid[:-2], grid[-1], grid[-2]), tile_shape, mode)
    assert scales.is_contiguous()
    scales = scales if mode == "K" else scales.mT
    for index in itertools.product(*map(range, grid)):
        tile = tuple(slice(i * step, (i + 1) * step) for i, step in zip(index, tile_shape, strict=True))
        scale = (x[tile].abs().max().clamp(min=1e-4) / x.new_tensor(448)).log2().ceil().exp2()
        assert scales[index] == scale
        assert torch.equal(data[tile].float(), (x[tile] / (scale + 1e-8)).clamp(-448, 448).to(data.dtype).float())


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_quantize_fp8_rounds_every_16_bit_amax_as_pytorch_does(device, dtype):
    amax = torch.arange(2**15, dtype=torch.int16).view(dtype)
    amax = amax[amax.isfinite(), None]
    x = torch.cat([amax, (amax * (2 * torch.rand(len(amax), 127) - 1)).to(dtype)], 1)
    data, scales = quantize_fp8(x.to(device), amax.shape, (1, 128), "K")
    expected = (amax.clamp(min=1e-4) / x.new_tensor(448)).log2().ceil().exp2()
    assert torch.equal(scales.cpu(), expected.float())
    elements = (x / (expected + 1e-8)).clamp(-448, 448).to(data.dtype)
    assert torch.equal(data.cpu().view(torch.uint8), elements.view(torch.uint8))
