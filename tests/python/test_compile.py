"""The public calls under torch.compile, torch.export and CUDA graphs, and the operators that they become."""

import io
import sys

import pytest
import torch
from operands import BF16, E4M3, F32, FORMATS, assert_same_bits, int32, normal, offsets, scaled, tile
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch._subclasses import FakeTensorMode
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import scalemm
from scalemm import deep_gemm
from scalemm.ops import cache_keys

N, K, GROUPS = 64, 256, 3


class Operands:
    """What does not depend on M."""

    def __init__(self, device):
        self.w, self.stack, self.bias = normal(device, N, K), normal(device, GROUPS, N, K), normal(device, N)
        self.q = {name: scalemm.quantize(self.w, name) for name in FORMATS}
        self.experts = scalemm.quantize(self.stack, "fp8_128x128")
        self.fp8, self.fp8_stack = (scaled(device, shape, "fp8_128x128").pair for shape in ((N, K), (GROUPS, N, K)))
        self.nv, self.mx = scaled(device, (N, K), "nvfp4").pair, scaled(device, (N, K), "mxfp8").pair
        self.nv_tiles, self.mx_tiles = tile(self.nv[1]), tile(self.mx[1])
        self.indptr, self.mask = offsets(device, (2, 0, 2)), int32(device, (2, 0, 4))
        self.one, self.ones = torch.ones((), device=device), torch.ones(GROUPS, device=device)
        self.nv_stack = scalemm.scaled_fp4_grouped_quantize(self.stack, int32(device, [N] * GROUPS), self.ones)


def through(format_):
    return lambda x, o: scalemm.linear(scalemm.quantize(x, format_), o.q[format_], o.bias, activation="swiglu")


def cast(x):
    return deep_gemm.per_token_cast_to_fp8(x, False)


def parts(q):
    return q.data, q.scales


def into(write, dtype=BF16):
    def call(x, o):
        out = x[:, :N].to(dtype, copy=True)  # Inductor cannot fill FP8 with a constant.
        write(x, o, out)
        return out

    return call


def grouped_quantized_out(x, o):
    out = scalemm.quantize(x[:, :N], "fp8_1x128")
    scalemm.grouped_linear(x, o.experts, o.indptr, out=out)
    return parts(out)


def groupwise(x, o):
    a, a_scale = cast(x)
    return scalemm.gemm_fp8_nt_groupwise(a, o.fp8[0], a_scale, o.fp8[1], "K")


def group_groupwise(x, o):
    (a, a_scale), (b, b_scale) = cast(x), o.fp8_stack
    return scalemm.group_gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, o.indptr, scale_major_mode="K")


def mm_fp4(x, o):
    a, a_scales = scalemm.nvfp4_quantize(x, o.one, sfLayout=scalemm.SfLayout.layout_8x4)
    return scalemm.mm_fp4(a, o.nv[0].T, a_scales, o.nv_tiles, 0.5, use_8x4_sf_layout=True)


def mm_mxfp8(x, o):
    a, a_scales = scalemm.mxfp8_quantize(x)
    return scalemm.mm_mxfp8(a, o.mx[0].T, a_scales, o.mx_tiles, out_dtype=F32)


def masked_fp4(x, o):
    rows = torch.full_like(o.mask, x.shape[0])
    lhs = scalemm.scaled_fp4_grouped_quantize(x.expand(GROUPS, -1, -1), rows, o.ones)
    out = x.new_zeros(GROUPS, x.shape[0], N).permute(1, 2, 0)
    types = {"ab_dtype": "float4_e2m1fn", "sf_dtype": "float8_e4m3fn", "c_dtype": "bfloat16", "sf_vec_size": 16}
    return scalemm.grouped_gemm_nt_masked(lhs, o.nv_stack, out, o.mask, **types)


def masked_deep_gemm(x, o):
    out = x.new_zeros(GROUPS, x.shape[0], N)
    deep_gemm.m_grouped_bf16_gemm_nt_masked(x.expand(GROUPS, -1, -1), o.stack, out, o.mask, x.shape[0] // 2)
    return out


def scale_layouts(x, o):
    _, scales = scalemm.mxfp4_quantize(x, sfLayout=scalemm.SfLayout.layout_linear)
    tiles = scalemm.block_scale_interleave(scales)
    shuffled = scalemm.shuffle_matrix_sf_a(scales.repeat(32, 1), 128)
    return tiles, scalemm.block_scale_deinterleave(tiles, scales.shape), shuffled


CALLS = {
    **{f"linear_{name}": through(name) for name in FORMATS},
    "linear_folded": lambda x, o: scalemm.linear(x.view(1, -1, K), weight=o.q["nvfp4"], bias=o.bias),
    "linear_stack": lambda x, o: scalemm.linear(scalemm.quantize(torch.stack([x, -x]), "nvfp4"), o.q["nvfp4"]),
    "linear_out": into(lambda x, o, out: scalemm.linear(x, o.w[:8], out=out[:, 8:16])),
    "linear_fp8_out": into(lambda x, o, out: scalemm.linear(x, o.w, out=out), E4M3),
    "grouped_linear": lambda x, o: scalemm.grouped_linear(scalemm.quantize(x, "fp8_1x128"), o.experts, o.indptr),
    "linear_casts": lambda x, o: scalemm.linear(x.float()[None], o.q["nvfp4"], input_format="nvfp4", out_dtype=BF16),
    "linear_static": lambda x, o: scalemm.linear(x, o.q["fp8"], input_format="fp8", input_scale=o.one / 64),
    "grouped_casts": lambda x, o: scalemm.grouped_linear(x, o.experts, o.indptr, input_format="fp8"),
    "linear_out_format": lambda x, o: parts(scalemm.linear(x, o.w[:40], activation="swiglu", out_format="fp8_1x128")),
    "grouped_quantized_out": grouped_quantized_out,
    "silu_and_mul_nvfp4_quantize": lambda x, o: scalemm.silu_and_mul_nvfp4_quantize(x, o.one),
    "quantize_ragged": lambda x, o: parts(scalemm.quantize(x[:, :200], "mxfp4")),
    "dequantize": lambda x, o: scalemm.dequantize(scalemm.quantize(x.half(), "nvfp4")),
    "pack_weight": lambda x, o: scalemm.linear(x, scalemm.pack_weight(*o.nv, format="nvfp4", global_scale=0.5)),
    "matmul": lambda x, o: scalemm.matmul(x, o.stack.mT, bias=o.bias, activation="gelu", out_dtype=F32),
    "matmul_fp8": lambda x, o: scalemm.matmul_fp8(x, o.w.T, scale_a=0.25),
    "scaled_mm": lambda x, o: scalemm.scaled_mm(x.to(E4M3), o.fp8[0].T, o.one, o.one, scale_result=o.one / 8),
    "scaled_mm_blocks": lambda x, o: scalemm.scaled_mm(cast(x)[0], o.fp8[0].T, cast(x)[1], o.fp8[1].T, None, None, F32),
    "gemm_fp8_nt_groupwise": groupwise,
    "group_gemm_fp8_nt_groupwise": group_groupwise,
    "fp8_blockscale_gemm_sm90": lambda x, o: scalemm.fp8_blockscale_gemm_sm90(x, o.fp8[0], None, o.fp8[1]),
    "bmm_fp8": lambda x, o: scalemm.bmm_fp8(x.to(E4M3)[None], o.fp8_stack[0].mT, o.one, o.ones, BF16),
    "grouped_mm_bf16": lambda x, o: scalemm.grouped_mm_bf16(x, o.stack, o.indptr),
    "mm_fp4": mm_fp4,
    "mm_mxfp8": mm_mxfp8,
    "grouped_gemm_nt_masked": masked_fp4,
    "mxfp4_dequantize": lambda x, o: scalemm.mxfp4_dequantize(*scalemm.mxfp4_quantize(x), to_host=False),
    "scale_layouts": scale_layouts,
    "deep_gemm_accumulates": into(lambda x, o, d: deep_gemm.fp8_gemm_nt(cast(x), o.fp8, d, c=d), F32),
    "deep_gemm_nn": into(lambda x, o, d: deep_gemm.bf16_gemm_nn(x, o.w.T, d)),
    "deep_gemm_masked": masked_deep_gemm,
    "deep_gemm_scales": lambda x, o: deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(cast(x)[1]),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


def assert_same_results(actual, expected):
    for one, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_same_bits(one, other)


def rows_of_any_count(device, m):
    x = normal(device, m, K)
    torch._dynamo.mark_dynamic(x, 0)
    return x


@every_call
def test_one_graph_serves_every_m(device, call):
    operands, counter = Operands(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, backend=counter, fullgraph=True)
    # PyTorch may compile once more where an axis, such as a count of 128-row blocks, has a size of one.
    for m, most_graphs in [(131, 1), (200, 1), (390, 1), (5, 2), (33, 2)]:
        x = rows_of_any_count(device, m)
        assert_same_results(compiled(x, operands), call(x, operands))
        assert 0 < counter.frame_count <= most_graphs


def test_inductor(device):
    names = [
        "linear_mxfp4",
        "linear_stack",
        "linear_out",
        "grouped_linear",
        "quantize_ragged",
        "deep_gemm_accumulates",
        "linear_fp8_out",
        "linear_out_format",
        "grouped_quantized_out",
    ]

    def calls(x, o):
        return [CALLS[name](x, o) for name in names]

    operands, compiled = Operands(device), torch.compile(calls, fullgraph=True)
    for m in (5, 131):
        x = rows_of_any_count(device, m)
        assert_same_results(compiled(x, operands), calls(x, operands))


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "scalemm":
            self.seen.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("linear_mxfp4", ["quantize", "gemm"]),
        ("grouped_linear", ["quantize", "gemm"]),
        ("quantize_ragged", ["quantize"]),
        ("pack_weight", ["repack", "gemm"]),
        ("linear_out", ["gemm_out"]),
        ("linear_out_format", ["gemm"]),
    ],
)
def test_opcheck(device, name, operators):
    x, operands = normal(device, 5, K), Operands(device)
    with OperatorCalls() as calls:
        CALLS[name](x, operands)
    assert [operator.name() for operator, _ in calls.seen] == [f"scalemm::{each}" for each in operators]
    for operator, args in calls.seen:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_a_graph_of_dynamos_can_be_pickled():
    """vLLM stores it so, and otherwise traces its model at every start."""

    def backend(graph, inputs):
        stored = GraphPickler.dumps(graph, Options(ops_filter=None, node_metadata_key_filter=lambda key: False))
        loaded = GraphPickler.loads(stored, FakeTensorMode(shape_env=ShapeEnv()))
        loaded.recompile()
        return loaded

    x = normal("cpu", 4, 128)
    weight = scalemm.quantize(x, "fp8_row")
    compiled = torch.compile(lambda x: scalemm.linear(x, weight), fullgraph=True, backend=backend)
    assert_same_bits(compiled(x), scalemm.linear(x, weight))


@pytest.mark.parametrize(("has_keys", "hits"), [(False, 0), (True, 1)])
def test_cache_keys_let_pytorch_reuse_a_graph(has_keys, hits):
    x = normal("cpu", 4, 128)
    weight = scalemm.quantize(x, "fp8_row")
    options = {"unsafe_marked_cacheable_functions": cache_keys() if has_keys else {}}
    before = counters["aot_autograd"]["autograd_cache_hit"]
    with fresh_cache():
        for _ in range(2):
            torch.compiler.reset()
            compiled = torch.compile(lambda x: scalemm.linear(x, weight), fullgraph=True, options=options)
            assert_same_bits(compiled(x), scalemm.linear(x, weight))
    assert counters["aot_autograd"]["autograd_cache_hit"] - before == hits


def test_dynamo_does_not_read_the_table_of_modules(monkeypatch):
    class Modules:
        get = sys.modules.get

        def __contains__(self, name):
            assert not torch.compiler.is_dynamo_compiling()
            return True

    x = normal("cpu", 4, 128)
    weight = scalemm.quantize(x, "fp8_row")
    expected = scalemm.linear(x, weight)
    monkeypatch.setattr("scalemm._tracing.modules", Modules())
    assert_same_bits(torch.compile(lambda x: scalemm.linear(x, weight), fullgraph=True, backend="eager")(x), expected)


def test_an_eager_call_does_not_use_the_dispatcher():
    x, operands = normal("cpu", 5, K), Operands("cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        CALLS["linear_nvfp4"](x, operands)
    names = {event.name for event in profile.events()}
    assert "aten::new_empty" in names
    assert {name for name in names if name.startswith("scalemm")} == {"scalemm::quantize", "scalemm::linear"}


def test_a_quantized_goes_in_and_comes_out(device):
    def requantize(q):
        return scalemm.quantize(scalemm.dequantize(q)[: q.shape[0] - 1], "mxfp8")

    q = scalemm.quantize(normal(device, 9, 72).half(), "nvfp4")
    actual, expected = torch.compile(requantize, backend="aot_eager", fullgraph=True, dynamic=True)(q), requantize(q)
    assert (actual.format, actual.dtype, actual.data.stride()) == ("mxfp8", "float16", expected.data.stride())
    assert_same_results(parts(actual), parts(expected))


def test_numbers_that_change_are_not_baked_in(device):
    def call(x, scale, block):
        return scalemm.matmul_fp8(x, x.T, scale_a=scale), deep_gemm.per_token_cast_to_fp8(x, False, block)

    x, compiled = normal(device, 5, K), torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    for scale, block in [(0.3, 128), (0.7, 128), (0.7, 32)]:
        assert_same_results(compiled(x, scale, block), call(x, scale, block))


def test_deep_gemm_settings_reach_a_compiled_call(device):
    x, operands, ends = normal(device, 40, K), Operands(device), int32(device, (3, 35, 35))
    call = into(lambda x, o, d: deep_gemm.m_grouped_bf16_gemm_nt_contiguous(x, o.stack, d, ends, use_psum_layout=True))
    compiled, original = (
        torch.compile(call, backend="aot_eager", fullgraph=True),
        deep_gemm.get_mk_alignment_for_contiguous_layout(),
    )
    try:
        for alignment in (4, 8, 16):
            deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
            assert_same_bits(compiled(x, operands), call(x, operands))
    finally:
        deep_gemm.set_mk_alignment_for_contiguous_layout(original)


def test_options_around_a_compiled_call_apply():
    x, compiled = normal("cpu", 5, K), torch.compile(scalemm.linear, backend="aot_eager", fullgraph=True)
    compiled(x, x)
    with scalemm.options(kernel="reference"), scalemm.explain() as plans:
        compiled(x, x)
    assert [plan.kernel for plan in plans] == ["reference"]


def test_gradients_are_refused_but_a_parameter_can_be_quantised(device):
    def layer(x, w):
        return scalemm.linear(scalemm.quantize(x, "fp8_1x128"), scalemm.quantize(w, "fp8_128x128"))

    x, w = normal(device, 5, K), torch.nn.Parameter(normal(device, N, K))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(x, w), layer(x, w))
    x.requires_grad_()
    for refused in (layer, compiled, torch.compile(scalemm.matmul, backend="aot_eager", fullgraph=True)):
        with pytest.raises((ValueError, RuntimeError), match=r"shape \(5, 256\) requires grad"):
            refused(x, w)
    with torch.no_grad():
        assert_same_bits(compiled(x, w), layer(x, w))


def test_an_operator_refuses_gradients(device):
    x = normal(device, 5, K)
    with OperatorCalls() as calls:
        scalemm.linear(x, x)
    ((operator, args),) = calls.seen
    x.requires_grad_()
    with pytest.raises(ValueError, match="requires grad"):
        operator(*args)


def test_the_library_checks_a_compiled_call(device):
    x = normal(device, 5, K)
    with pytest.raises(ValueError, match="their K must agree: 256 and 32"):
        torch.compile(scalemm.linear, backend="aot_eager", fullgraph=True)(x, normal(device, N, 32))


@pytest.mark.parametrize("format_", ["fp8_128x128", "mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_loaded(device, format_, strict):
    held = scalemm.quantize(normal(device, N, 200), format_)  # Its rows have gaps between them.

    class Layer(torch.nn.Module):
        def forward(self, x, w):
            made = scalemm.linear(scalemm.quantize(x, format_), scalemm.quantize(w, format_))
            return made + scalemm.linear(x[:, :200], held, input_format=format_)

    x, w, file = normal(device, 200, K), normal(device, N, K), io.BytesIO()
    program = torch.export.export(Layer(), (x, w), dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, None), strict=strict)
    assert all(constant.is_contiguous() for constant in program.constants.values())  # Or a GPU's would be lost.
    torch.export.save(program, file)
    file.seek(0)
    x = normal(device, 300, K)
    assert_same_bits(torch.export.load(file).module()(x, w), Layer()(x, w))


@pytest.mark.gpu
@every_call
def test_a_cuda_graph_replays_the_call(call):
    x, operands, graph = normal("cuda", 33, K), Operands("cuda"), torch.cuda.CUDAGraph()
    call(x, operands)
    with torch.cuda.graph(graph):
        results = call(x, operands)
    x.copy_(normal("cuda", 33, K))
    graph.replay()
    assert_same_results(results, call(x, operands))


@pytest.mark.gpu
def test_inductor_captures_cuda_graphs():
    def calls(x, o):
        return CALLS["grouped_linear"](x, o), CALLS["matmul_fp8"](x, o)

    operands, compiled = Operands("cuda"), torch.compile(calls, mode="reduce-overhead", fullgraph=True)
    for m in (5, 33, 5, 33, 5):
        x = rows_of_any_count("cuda", m)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_results(compiled(x, operands), calls(x, operands))
    # Only a replay reaches no host code, and so reports no plan.
    torch.compiler.cudagraph_mark_step_begin()
    with scalemm.explain() as plans:
        compiled(x, operands)
    assert plans == []
