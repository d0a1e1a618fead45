"""The TVM module, through tvm_ffi and through TVM itself."""

import ctypes
import itertools

import pytest
import torch
from operands import BF16, F16, assert_same_bits, check_groups, offsets, scaled

import scalemm
from scalemm.testing import quantize_fp8
from scalemm.tvm import gen_grouped_gemm_module

E4M3 = "float8_e4m3fn"
PEER_CASES = [
    ((128, 256, 192, 320), 512, 1024),
    ((64, 128), 256, 512),
    ((256, 256, 128), 768, 768),
    ((20, 36), 768, 768),
]
ROWS = (20, 0, 236)


def workspaces(device, count=1 << 22):
    return [torch.empty(count, dtype=dtype, device=device) for dtype in (torch.int32, torch.float32)]


class Call:
    """The ten arguments that both forms begin with. B's scales are square, so only the mode can tell their layout."""

    def __init__(self, device, mode, a_format="fp8_1x128"):
        self.a, self.b = scaled(device, (256, 256), a_format), scaled(device, (3, 256, 256), "fp8_128x128")
        scales = [x.scales if mode == "K" else x.scales.mT.contiguous() for x in (self.a, self.b)]
        self.d = torch.zeros(256, 256, dtype=BF16, device=device)
        self.tensors = [*workspaces(device), self.a.data, self.b.data, *scales, self.d, offsets(device, ROWS)]
        self.args = [*self.tensors, 256, 256]

    def check(self, d=None):
        check_groups(self.d if d is None else d, self.a.values, self.b.values, ROWS)


@pytest.mark.parametrize("mode", ["K", "MN"])
@pytest.mark.parametrize(("rows", "n", "k"), PEER_CASES)
def test_the_cases_of_the_peer(device, mode, rows, n, k):
    x, w = torch.randn(sum(rows), k, device=device), torch.randn(len(rows), n, k, device=device)
    step = 1 if mode == "K" else -1
    a, sfa = quantize_fp8(x, (len(x), k // 128)[::step], (1, 128), mode)
    b, sfb = quantize_fp8(w, (len(w), *(n // 128, k // 128)[::step]), (1, 128, 128), mode)
    exact = torch.cat([part.double() @ matrix.double().T for part, matrix in zip(x.split(rows), w, strict=True)])
    for mma_sm, dtype in ((1, BF16), (2, F16)):
        (old,) = gen_grouped_gemm_module(E4M3, E4M3, dtype, 1, 128, 128, mode, mma_sm, None)
        (new,) = gen_grouped_gemm_module(target=None)
        first, second = torch.zeros(2, len(x), n, dtype=dtype, device=device)
        inputs, sizes = (*workspaces(device, 1 << 25), a, b, sfa, sfb), (offsets(device, rows), n, k)
        old["grouped_gemm_fp8_run"](*inputs, first, *sizes, None)
        new["group_gemm_fp8_nt_groupwise"](*inputs, second, *sizes, 1, 128, 128, mode, mma_sm)
        assert_same_bits(first, second)
        assert 1 - 2 * (first * exact).sum() / (first.double().square() + exact.square()).sum() < 1e-3


def test_each_module_keeps_its_own_scale_layout(device):
    settings = list(itertools.product([(1, "fp8_1x128"), (128, "fp8_128x128")], ["K", "MN"]))
    modules = [gen_grouped_gemm_module(E4M3, E4M3, "bfloat16", rows, 128, 128, mode, 1) for (rows, _), mode in settings]
    for ((_, a_format), mode), (module,) in zip(settings, modules, strict=True):
        call = Call(device, mode, a_format)
        module["grouped_gemm_fp8_run"](*call.args, 0)
        call.check()


def test_bad_input(device):
    call, (module,) = Call(device, "MN"), gen_grouped_gemm_module()
    old, new = module["grouped_gemm_fp8_run"], module["group_gemm_fp8_nt_groupwise"]
    for attempt, message in [
        (lambda: old(*call.args), "has 10 arguments but must have 11"),
        (lambda: old(*call.args, "default"), "stream must be"),
        (lambda: old(*call.tensors, 128, 256, None), "n is 128 but must agree with B"),
        (lambda: old(None, *call.args[1:], None), "int_workspace is None"),
        (lambda: new(*call.args, 1, 128, 128, "row-major", 1), 'scale_major_mode is "row-major"'),
        (lambda: new(*call.args, 1, 64, 128, "MN", 1), r"SFB has shape \(3, 2, 2\) but must have shape \(3, 2, 4\)"),
        (lambda: gen_grouped_gemm_module("int8", E4M3, "float16", 1, 128, 128, "K", 1), "dtype_a is 'int8'"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()
    assert not call.d.any()


@pytest.mark.gpu
@pytest.mark.parametrize("as_handle", [int, ctypes.c_void_p])
def test_the_stream_argument_is_used(as_handle):
    call, stream = Call("cuda", "MN"), torch.cuda.Stream()
    run = gen_grouped_gemm_module()[0]["grouped_gemm_fp8_run"]
    run(*call.args, None)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        call.d.zero_()
    run(*call.args, as_handle(stream.cuda_stream))
    torch.cuda.synchronize()
    call.check()


@pytest.mark.gpu
def test_only_the_given_workspaces_are_used():
    call = Call("cuda", "MN")
    call.args[3] = call.b.data.mT.contiguous().mT  # Needs a realigned copy.
    run = gen_grouped_gemm_module()[0]["grouped_gemm_fp8_run"]
    with scalemm.explain() as plans:
        run(*call.args, None)
    call.check()
    with pytest.raises(ValueError, match=f"workspace holds 4 bytes but this call needs {plans[0].workspace_bytes}"):
        run(*workspaces("cuda", 1), *call.args[2:], None)


def tvm_tensors(tvm, tensors):
    """Copies in memory that TVM owns."""
    views = map(tvm.runtime.from_dlpack, tensors)
    return [view.copyto(tvm.cpu()) for view in views]


def test_tvm_loads_the_library_and_passes_its_own_tensors():
    tvm, call = pytest.importorskip("tvm"), Call("cpu", "MN")
    assert isinstance(gen_grouped_gemm_module()[0], tvm.runtime.Module)
    module = tvm.runtime.load_module(str(scalemm.tvm.library_path()))
    tensors = tvm_tensors(tvm, call.tensors)
    module["grouped_gemm_fp8_run"](*tensors, 256, 256, None)
    call.check(torch.from_dlpack(tensors[6]))


def test_a_compiled_relax_function_calls_the_kernel():
    tvm, call = pytest.importorskip("tvm"), Call("cpu", "K")
    relax = pytest.importorskip("tvm.relax")
    tensors = tvm_tensors(tvm, call.tensors)
    params = [relax.Var(f"x{i}", relax.TensorType(list(x.shape), str(x.dtype))) for i, x in enumerate(tensors)]
    settings = [*map(relax.prim_value, (256, 256, 1, 128, 128)), tvm.ir.StringImm("K"), relax.prim_value(1)]
    builder = relax.BlockBuilder()
    with builder.function("main", params, pure=False):
        builder.emit(relax.Call(relax.ExternFunc("group_gemm_fp8_nt_groupwise"), params + settings))
        builder.emit_func_output(params[6])
    executable = relax.build(builder.get(), target="llvm")
    executable.mod.import_module(gen_grouped_gemm_module()[0])
    d = relax.VirtualMachine(executable.mod, tvm.cpu())["main"](*tensors)
    call.check(torch.from_dlpack(d))
