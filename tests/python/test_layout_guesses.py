"""No call guesses a layout wrongly. Each way of calling is swept over the sizes at which two layouts have one shape."""

import itertools
import random

import pytest
import torch
from operands import BF16, F32, int32, normal, offsets, scaled, tile, values_of

import scalemm
from scalemm import SfLayout, deep_gemm
from scalemm.testing import dequantize_fp8, quantize_fp8


def outcome(call, expected):
    try:
        found = call().double()
    except ValueError:
        return "refused"
    if found.is_cuda and found.isnan().all():  # How a GPU refuses what depends on offsets.
        return "refused"
    return "right" if (found - expected).norm() < 0.01 * expected.norm() else "wrong"


def row_major(x):
    return x.clone(memory_format=torch.contiguous_format)


# Ways to pass scales whose values are (rows, K blocks).
ORDERS = {
    "K": row_major,
    "MN": lambda s: row_major(s.mT),
    "K shape, MN memory": lambda s: row_major(s.mT).mT,
    "MN shape, K memory": lambda s: row_major(s).mT,
    "padded K": lambda s: torch.nn.functional.pad(s, (0, -s.shape[-1] % 4))[..., : s.shape[-1]],
    "padded MN": lambda s: row_major(torch.nn.functional.pad(s.mT, (0, -s.shape[-2] % 4)))[..., : s.shape[-2]],
}
K_SHAPES, MN_SHAPES = ("K", "K shape, MN memory", "padded K"), ("MN", "MN shape, K memory", "padded MN")


def grouped(a, b, a_scale, b_scale, *settings):
    rows = offsets(a.device, [len(a)])
    return scalemm.group_gemm_fp8_nt_groupwise(a, b[None], a_scale, b_scale[None], rows, (1, 128, 128), *settings)


def dense(mode, backend="cutlass"):
    return lambda *operands: scalemm.gemm_fp8_nt_groupwise(*operands, mode, backend=backend)


# A call, the rows of a block of A, and the orders of A's and B's scales that must be right at every size.
F32_CALLS = {
    "K": (dense("K"), 1, K_SHAPES, K_SHAPES),
    "MN": (dense("MN"), 1, MN_SHAPES, MN_SHAPES),
    "no mode": (dense(None), 1, (), ()),
    "cutile": (dense(None, "cutile"), 1, K_SHAPES, K_SHAPES),
    "trtllm": (dense(None, "trtllm"), 1, ("MN", "K shape, MN memory"), ("K", "MN shape, K memory")),
    "trtllm MN": (dense("MN", "trtllm"), 1, ("MN",), ("K",)),
    "trtllm K": (dense("K", "trtllm"), 1, K_SHAPES, K_SHAPES),
    "blockscaled": (scalemm.gemm_fp8_nt_blockscaled, 128, MN_SHAPES, MN_SHAPES),
    "grouped": (grouped, 1, MN_SHAPES, MN_SHAPES),
    "grouped K": (lambda *operands: grouped(*operands, "K"), 1, K_SHAPES, K_SHAPES),
    "sm90": (scalemm.fp8_blockscale_gemm_sm90, 1, ("K shape, MN memory",), ("K",)),
}


@pytest.mark.parametrize("name", F32_CALLS)
def test_no_order_of_f32_scales_is_right_at_some_sizes_and_wrong_at_others(device, name):
    call, block_rows, a_orders, b_orders = F32_CALLS[name]
    seen = {orders: set() for orders in itertools.product(ORDERS, repeat=2)}
    for row_blocks, n_blocks, k_blocks in [(3, 2, 3), (2, 3, 3), (3, 3, 3), (2, 2, 2), (2, 4, 3), (4, 3, 2)]:
        a = scaled(device, (block_rows * (row_blocks - 1) + 1, 128 * k_blocks), f"fp8_{block_rows}x128")
        b = scaled(device, (128 * n_blocks - 120, 128 * k_blocks), "fp8_128x128")
        expected = a.values @ b.values.T
        for (a_order, b_order), outcomes in seen.items():
            operands = a.data, b.data, ORDERS[a_order](a.scales), ORDERS[b_order](b.scales)
            found = outcome(lambda operands=operands: call(*operands), expected)
            # An order that a call refuses at all other sizes cannot be told from the one it reads, when square.
            outcomes.add(found if found != "right" or k_blocks not in (row_blocks, n_blocks) else "right if square")
            if a_order in a_orders and b_order in b_orders:
                assert found == "right", (a_order, b_order, row_blocks, n_blocks, k_blocks)
    assert [orders for orders, outcomes in seen.items() if {"right", "wrong"} <= outcomes] == []
    assert any("right" in outcomes for outcomes in seen.values())


@pytest.mark.parametrize("order", ["K", "MN", "padded MN"])
def test_the_sm90_call_is_right_or_refuses_a_square(device, order):
    for m, k_blocks in itertools.product(range(1, 6), repeat=2):
        a, b = scaled(device, (m, 128 * k_blocks), "fp8_1x128"), scaled(device, (8, 128 * k_blocks), "fp8_128x128")
        operands = a.data, b.data, ORDERS[order](a.scales), b.scales
        found = outcome(lambda operands=operands: scalemm.fp8_blockscale_gemm_sm90(*operands), a.values @ b.values.T)
        assert found == "right" or (found == "refused" and m == k_blocks), (m, k_blocks)


def varied(device, *shape):
    """Each row and block has its own scale."""
    *rows, k = shape
    return normal(device, *shape) * (4 * torch.rand(*rows, k // 32, device=device)).exp2().repeat_interleave(32, -1)


def batches():
    generator = random.Random(0)
    chosen = [(2, 100), (2, 65), (2, 64), (3, 86), (3, 128), (2, 200), (1, 100), (5, 7)]
    return chosen + [(generator.randint(2, 4), generator.randint(1, 260)) for _ in range(8)]


def ways_to_tile(quantize, x):
    """Each with whether it may be refused."""
    folded, apart = quantize(x)[1], [quantize(matrix)[1] for matrix in x]
    yield folded, False
    yield folded.clone(), True
    yield torch.cat(apart), True
    yield torch.stack(apart), False
    if folded.numel() % (4 * len(x)) == 0:
        yield folded.view(len(x), -1, 4), False


def test_a_batch_may_be_tiled_apart_or_as_one(device):
    for groups, rows in batches():
        x = varied(device, groups, rows, 128)
        data, linear = scalemm.mxfp8_quantize(x, False)
        values = scalemm.mxfp8_dequantize(data, linear, False).double()
        fp4, linear = scalemm.mxfp4_quantize(x, sfLayout=SfLayout.layout_linear)
        fp4_values = scalemm.mxfp4_dequantize(fp4, linear, SfLayout.layout_linear).to(values)
        a = scaled(device, (1, 128), "mxfp8")
        a_args = a.data, fp4, torch.cat([tile(a.scales)] * (groups + 1))
        last_group = offsets(device, [0] * (groups - 1) + [1])
        is_ambiguous = rows % 128 and -(-groups * rows // 128) == groups * -(-rows // 128)
        ways = zip(ways_to_tile(scalemm.mxfp8_quantize, x), ways_to_tile(scalemm.mxfp4_quantize, x), strict=True)
        for (scales, may_refuse), (fp4_scales, _) in ways:
            allowed = ("right", "refused") if may_refuse and is_ambiguous and groups > 1 else ("right",)
            args = data, data.mT, scales, scales, F32
            assert outcome(lambda args=args: scalemm.bmm_mxfp8(*args), values @ values.mT) in allowed, (groups, rows)
            args = *a_args, fp4_scales, last_group
            found = outcome(lambda args=args: scalemm.group_gemm_mxfp4_nt_groupwise(*args), a.values @ fp4_values[-1].T)
            assert found in allowed, (groups, rows)
        apart = torch.stack([scalemm.mxfp4_quantize(matrix)[1] for matrix in x])
        assert outcome(lambda args=(fp4, apart): scalemm.mxfp4_dequantize(*args).to(device), fp4_values) != "wrong"


@pytest.mark.parametrize("rows", [32, 96, 128, 256])
def test_scales_in_another_layout_are_refused(device, rows):
    x = varied(device, rows, 128)
    made = {layout: scalemm.nvfp4_quantize(x, None, layout) for layout in SfLayout}
    made["shuffled"] = scalemm.nvfp4_quantize(x, None, do_shuffle=True)
    data, linear = made[SfLayout.layout_linear]
    made["shuffled for 64"] = scalemm.shuffle_matrix_a(data, 64), scalemm.shuffle_matrix_sf_a(linear, 64)
    values = values_of(data, linear.view(torch.float8_e4m3fn), 1, 16)
    right = set()
    for (a, b), is_8x4, backend in itertools.product(itertools.product(made, made), (False, True), ("auto", "trtllm")):
        args = made[a][0], made[b][0].T, made[a][1], made[b][1].view(-1, 8).T, None, F32, None, 16, is_8x4, backend
        found = outcome(lambda args=args: scalemm.mm_fp4(*args), values @ values.T)
        assert found != "wrong", (a, b, is_8x4, backend)
        right |= {(a, b)} if found == "right" else set()
    assert len(right) == 4
    for layout, read_as in itertools.product(SfLayout, SfLayout):
        found = outcome(lambda args=(*made[layout], None, read_as): scalemm.nvfp4_dequantize(*args), values)
        assert found == ("right" if layout == read_as else "refused")


def test_scales_that_were_written_again_are_taken_as_the_call_says(device):
    data, scales = scalemm.nvfp4_quantize(varied(device, 128, 64), None, SfLayout.layout_linear)
    values = scalemm.nvfp4_dequantize(data, scales, None, SfLayout.layout_linear).double()
    scales.copy_(tile(scales).view(128, 4))
    assert outcome(lambda: scalemm.mm_fp4(data, data.T, scales, scales), values @ values.T) == "right"


@pytest.mark.parametrize("rows", [5, 200])
def test_a_slice_may_keep_the_scales_of_more_rows_but_not_of_a_longer_k(device, rows):
    a = scaled(device, (300, 256), "nvfp4")
    scales = tile(a.scales).view(-1, 16)
    for k, shape in itertools.product((128, 256), [(-1, 16), (-1,)]):
        data, values = a.data[:rows, : k // 2], a.values[:rows, :k]
        args = data, data.T, scales.view(shape), scales.view(shape).t()
        found = outcome(lambda args=args: scalemm.mm_fp4(*args), values @ values.T)
        assert found == ("right" if k == 256 and len(shape) == 2 else "refused")


@pytest.mark.parametrize("rows", [(128, 128), (100, 100), (1, 128), (4, 4), (129, 3), (60, 60, 9), (128,) * 4], ids=str)
def test_the_scales_of_groups_may_end_with_the_last_tile_but_are_not_those_of_one_matrix(device, rows):
    a, b = scaled(device, (sum(rows), 64), "nvfp4"), scaled(device, (len(rows), 128, 64), "nvfp4")
    expected = torch.cat([part @ matrix.T for part, matrix in zip(a.values.split(rows), b.values, strict=True)])
    tiles = torch.zeros(0, dtype=torch.uint8, device=device)
    for group, (start, part) in enumerate(zip(offsets("cpu", rows).tolist(), a.scales.split(rows), strict=False)):
        gap = (start + 127 * group) // 128 * 512 - len(tiles)
        tiles = torch.cat([tiles, tiles.new_zeros(gap), tile(part)])

    def run(scales):
        args = a.data, b.data, scales, tile(b.scales), offsets(device, rows)
        return outcome(lambda: scalemm.group_gemm_nvfp4_nt_groupwise(*args), expected)

    whole = tile(a.scales)
    assert run(tiles) == ("refused" if len(tiles) == len(whole) and not torch.equal(tiles, whole) else "right")
    assert run(torch.cat([tiles, tiles.new_zeros(1024)])) == "right"
    assert run(tiles[:-512]) == "refused"
    assert run(whole) != "wrong"


def test_dequantize_fp8_finds_the_tiles_or_refuses(device):
    for size, step in itertools.product((64, 100, 192, 200, 256, 300, 384), (16, 48, 64, 96, 100, 128, 256)):
        x = normal(device, 2, size, dtype=F32) * torch.logspace(-2, 2, size, device=device)
        data, scales = quantize_fp8(x, (2, -(-size // step)), (1, step), "K")
        expected = values_of(data, scales, 1, step)
        assert torch.equal(dequantize_fp8(data, scales, "K").double(), expected)
        assert torch.equal(dequantize_fp8(data, scales.clone(), "K", tile_shape=(1, step)).double(), expected)
        if size % step == 0 or step.bit_count() == 1:
            args = data, scales.clone(), "K"
            found = outcome(lambda args=args: dequantize_fp8(*args), expected)
            assert found == "right" or (found == "refused" and (size % step or step.bit_count() > 1)), (size, step)


def test_k_groups_are_not_read_from_one_matrix_or_across_a_block(device):
    a, d = scaled(device, (8, 256), "fp8_1x128"), torch.zeros(2, 8, 8, device=device)
    with pytest.raises(ValueError, match=r"a\[0\] has the shape of one matrix"):
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a.pair, a.pair, d, [128, 128], int32(device, [128, 128]))
    pair = a.data.T[:192], a.scales.T
    deep_gemm.set_mk_alignment_for_contiguous_layout(64)
    try:
        with pytest.raises(ValueError, match="each group must start with a block"):
            deep_gemm.k_grouped_fp8_gemm_tn_contiguous(pair, pair, d.to(BF16), [64, 128], int32(device, [64, 128]))
    finally:
        deep_gemm.set_mk_alignment_for_contiguous_layout(128)
