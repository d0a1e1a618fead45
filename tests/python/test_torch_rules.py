"""Eager calls pass PyTorch's dispatcher by, but must keep its rules."""

import numpy as np
import pytest
import torch
from operands import BF16, E4M3, F16, F32, assert_same_bits, int32, normal, offsets
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import scalemm
from scalemm import deep_gemm

M, K = 6, 128


def accumulate(x):
    out = torch.ones(M, M, device=x.device)
    deep_gemm.bf16_gemm_nt(x, x, out, c=out)
    return out


CALLS = {
    "linear": lambda x: scalemm.linear(x, x.detach().abs(), input_format="fp8_row"),
    "matmul": lambda x: scalemm.matmul(x, x.T.abs()),
    "matmul_fp8": lambda x: scalemm.matmul_fp8(x, x.T.abs()),
    "bias": lambda x: scalemm.linear(x.detach().abs(), x.detach().abs(), x[0, :M]),
    "quantize": lambda x: scalemm.dequantize(scalemm.quantize(x, "nvfp4")),
    "scale": lambda x: scalemm.quantize(x.detach().abs(), "fp8", scale=x[0, 0]).scales,
    "flashinfer": lambda x: scalemm.mm_bf16(x, x.T.abs()),
    "flashinfer_quantizer": lambda x: scalemm.mxfp8_quantize(x)[0],
    "deep_gemm": accumulate,
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@every_call
def test_a_lazily_negated_tensor_has_its_values(device, call):
    x = normal(device, M, K)
    assert_same_bits(call(torch._neg_view(x)), call(-x))


def test_lazy_negation_from_a_conjugate_and_in_out(device):
    x, z = normal(device, M, K), torch.randn(M, dtype=torch.complex64, device=device)
    assert_same_bits(scalemm.linear(x, x, z.conj().imag), scalemm.linear(x, x, -z.imag))
    with pytest.raises(ValueError, match="out is a negated view"):
        scalemm.linear(x, x, out=torch._neg_view(normal(device, M, M)))


@every_call
@pytest.mark.filterwarnings("ignore")
def test_tracers_and_tangents_that_would_lose_the_call_are_refused(device, call):
    x = normal(device, M, K)
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace"):
        torch.jit.trace(call, x)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(call)(x[None])
    with forward_ad.dual_level():
        call(x)
        for primal in (x, x.clone().requires_grad_()):
            with pytest.raises((NotImplementedError, ValueError), match=r"has a tangent|requires grad"):
                call(forward_ad.make_dual(primal, x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: FlopCounterMode(display=False)])
def test_autograd_sees_a_write(device, mode):
    x, out, q = normal(device, M, K), normal(device, M, M), scalemm.quantize(normal(device, M, M), "fp8_1x128")
    for written, write in [
        (out, lambda: scalemm.matmul(x, x.T, out=out)),
        (out, lambda: scalemm.linear(x[1:], x, out=out[1:])),
        (out, lambda: deep_gemm.bf16_gemm_nt(x, x, out)),
        (q.scales, lambda: scalemm.linear(x, x, out=q)),
    ]:
        loss = (torch.ones_like(written, requires_grad=True) * written).sum()
        with mode():
            write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_autocast(device, dtype):
    x, w, indptr = normal(device, M, K, dtype=F32), normal(device, 2, 8, K), offsets(device, (2, 4))
    q = scalemm.quantize(w, "nvfp4")
    for call in (
        lambda x, w: scalemm.linear(x, w[0]),
        lambda x, w: scalemm.linear(x, q.matrices(0), input_format="fp8_row"),
        lambda x, w: scalemm.grouped_linear(x, q, indptr),
        lambda x, w: scalemm.matmul(x, w.mT),
        lambda x, w: scalemm.matmul_fp8(x, w.mT),
    ):
        with torch.autocast(device, dtype):
            result = call(x, w)
        assert_same_bits(result, call(x.to(dtype), w.to(dtype)))
    with torch.autocast(device, dtype):
        assert scalemm.linear(scalemm.quantize(x, "fp8"), q.matrices(0)).dtype == dtype
        assert scalemm.linear(x, w[0], out_dtype=F32).dtype == F32
        scalemm.linear(x.requires_grad_(), q.matrices(0)).sum().backward()
    assert x.grad.dtype == F32


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.int8, torch.uint8, torch.uint32])
def test_counts_of_another_integer_type_are_refused(device, dtype):
    x, indptr = normal(device, M, K), int32(device, (0, M)).to(dtype)
    for input_format in (None, "fp8"):
        with pytest.raises(ValueError, match=r"m_indptr has dtype .* but must be int32"):
            scalemm.grouped_linear(x, x[None], indptr, input_format=input_format)


def test_numbers_may_be_those_of_numpy(device):
    x = normal(device, M, K)
    assert_same_bits(scalemm.matmul_fp8(x, x.T, scale_a=np.float32(0.5)), scalemm.matmul_fp8(x, x.T, scale_a=0.5))
    assert scalemm.pad_tensor_for_matmul(x, np.int64(0)).shape == (16, K)


def test_a_subclass_gives_results_of_its_own_class(device):
    class Tagged(torch.Tensor):
        pass

    x = normal(device, M, K).as_subclass(Tagged)
    for _ in range(2):  # The second call knows that the class holds its own memory.
        assert type(scalemm.linear(x, x)) is type(scalemm.quantize(x, "fp8_1x128").data) is Tagged


def test_a_tensor_that_dispatches_for_itself(device):
    class Wrapper(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
            wrapper.inner = inner
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            return operator(*torch.utils._pytree.tree_map_only(cls, lambda x: x.inner, args), **(kwargs or {}))

    x = normal(device, M, K)
    assert_same_bits(scalemm.linear(x, Wrapper(x)), scalemm.linear(x, x))


def test_scale_result_divides_as_in_pytorch():
    a, one = torch.randint(-3, 4, (16, 32)).to(E4M3), torch.ones(())
    settings = {"scale_result": 4 * one, "out_dtype": E4M3}
    assert_same_bits(scalemm.scaled_mm(a, a.T, one, one, **settings), torch._scaled_mm(a, a.T, one, one, **settings))


def test_the_profiler_shows_calls_with_their_shapes(device):
    x, w = normal(device, M, K), scalemm.quantize(normal(device, 8, K), "fp8_row")
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True, acc_events=True) as profile:
        scalemm.linear(x, weight=w)
        accumulate(x)
    shapes = {event.name: event.input_shapes for event in profile.events()}
    assert shapes["scalemm::linear"] == [[M, K], [8, K], [8, 1]]
    assert shapes["scalemm::bf16_gemm_nt"] == [[M, K], [M, K], [M, M], [M, M]]


def test_flops_are_counted(device):
    x, w, indptr = normal(device, M, K), scalemm.quantize(normal(device, 2, 8, K), "nvfp4"), offsets(device, (2, 4))
    leaf = x.clone().requires_grad_()
    for call, columns in [
        (lambda: scalemm.linear(x[None], w.matrices(0), activation="swiglu"), 8),
        (lambda: scalemm.linear(scalemm.quantize(x, "mxfp4"), w.matrices(0), out_format="fp8_1x128"), 8),
        (lambda: scalemm.grouped_linear(x, w, indptr, input_format="nvfp4"), 8),
        (lambda: scalemm.matmul(x, x.expand(3, M, K).mT), 3 * M),
        (lambda: accumulate(x), M),
        (lambda: scalemm.linear(leaf, w.matrices(0)).sum().backward(), 2 * 8),
    ]:
        with FlopCounterMode(display=False) as counter:
            call()
        assert counter.get_total_flops() == 2 * M * columns * K
