"""NumPy, CuPy and JAX arrays, which must get the very bits that PyTorch tensors do."""

import copy
import os
import pickle
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from operands import BF16, F16, F32, FORMATS, normal, offsets, scaled

import scalemm

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or JAX would take most of the GPU from the other tests.


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    raw = tensor.cpu().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]).numpy()
    array = raw.view(getattr(ml_dtypes, name, None) or name)
    array.flags.writeable = False
    return array


class Arrays(NamedTuple):
    device: str
    """PyTorch's name for where they are."""
    put: Callable
    get: Callable = np.asarray

    def of(self, tensor):
        return self.put(to_numpy(tensor))

    def assert_same(self, array, tensor):
        assert isinstance(array, type(self.of(tensor)))
        actual, expected = self.get(array), to_numpy(tensor)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.tobytes() == expected.tobytes()


def numpy_arrays():
    return Arrays("cpu", np.asarray)


def cupy_arrays():
    cupy = pytest.importorskip("cupy")

    def put(array):
        return cupy.asarray(array.view(f"u{array.itemsize}")).view(array.dtype)

    return Arrays("cuda", put, lambda array: array.view(f"u{array.itemsize}").get().view(array.dtype))


def jax_arrays(device):
    jax = pytest.importorskip("jax")
    try:
        place = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip(f"JAX has no {device} back end")
    return Arrays(device, lambda array: jax.device_put(array, place))


@pytest.fixture(
    params=[
        pytest.param(numpy_arrays, id="numpy"),
        pytest.param(cupy_arrays, id="cupy", marks=pytest.mark.gpu),
        pytest.param(lambda: jax_arrays("cpu"), id="jax-cpu"),
        pytest.param(lambda: jax_arrays("cuda"), id="jax-cuda", marks=pytest.mark.gpu),
    ]
)
def arrays(request):
    return request.param()


def assert_agrees(arrays, call, *tensors):
    arrays.assert_same(call(*map(arrays.of, tensors)), call(*tensors))


@pytest.mark.parametrize("format_", FORMATS)
def test_quantize_and_linear(arrays, format_):
    x, w, bias = (normal(arrays.device, *shape) for shape in ((2, 3, 96), (24, 96), (24,)))

    def weight_only(x, w, bias):
        return scalemm.linear(x, scalemm.quantize(w, format_), bias, activation="swiglu")

    assert_agrees(arrays, weight_only, x, w, bias)
    assert_agrees(arrays, lambda x, w: scalemm.linear(*(scalemm.quantize(each, format_) for each in (x, w))), x, w)


@pytest.mark.parametrize("format_", ["fp8_1x128", "mxfp8", "nvfp4"])
def test_ragged_rows_survive_copies_pickles_and_moves(arrays, format_):
    w = normal(arrays.device, 2, 20, 40, dtype=F16)
    q, expected = scalemm.quantize(arrays.of(w), format_), scalemm.dequantize(scalemm.quantize(w, format_))
    assert (q.shape, q.device) == (w.shape, arrays.of(w).device)
    for other in (q, copy.deepcopy(q), pickle.loads(pickle.dumps(q)), q.to(q.device)):
        arrays.assert_same(scalemm.dequantize(other), expected)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_matmul(arrays, dtype):
    a, b, bias = (normal(arrays.device, *shape, dtype=dtype) for shape in ((2, 2, 5, 40), (40, 9), (9,)))
    assert_agrees(arrays, lambda a, b, bias: scalemm.matmul(a, b, bias=bias, activation="gelu"), a, b, bias)
    assert_agrees(arrays, lambda a, b: scalemm.matmul(a, b, out_dtype="float32"), a[0, 0, :0], b)


def test_a_call_with_a_workspace_and_a_plain_number(arrays):
    a, b = normal(arrays.device, 5, 40), normal(arrays.device, 40, 9)
    with scalemm.explain() as plans:
        assert_agrees(arrays, lambda a, b: scalemm.matmul_fp8(a, b, scale_a=0.5, out_dtype="float32"), a, b)
    assert plans[0].workspace_bytes > 0 or arrays.device == "cpu"


def test_groups_and_a_packed_weight(arrays):
    x, w = normal(arrays.device, 9, 64), scaled(arrays.device, (2, 16, 64), "nvfp4")

    def experts(x, data, scales, indptr):
        return scalemm.grouped_linear(x, scalemm.pack_weight(data, scales, format="nvfp4", global_scale=0.5), indptr)

    assert_agrees(arrays, experts, x, w.data, w.scales.view(torch.uint8), offsets(arrays.device, (3, 4)))


def test_a_call_quantises_its_input_and_its_result(arrays):
    x, w = normal(arrays.device, 2, 9, 64), normal(arrays.device, 2, 16, 64)

    def layers(x, w, indptr):
        stack = scalemm.linear(scalemm.quantize(x, "nvfp4", scale=0.01), w[0], out_format="fp8_1x128")
        rows = scalemm.dequantize(stack)[1]
        return scalemm.grouped_linear(rows, w[:, :, :16], indptr, input_format="fp8", out_dtype="float32")

    assert_agrees(arrays, layers, x, w, offsets(arrays.device, (3, 4)))


def test_results_are_separate_buffers(arrays):
    xs = [normal(arrays.device, 4, 32) * scale for scale in (1, 64)]
    for q, x in zip([scalemm.quantize(arrays.of(x), "nvfp4") for x in xs], xs, strict=True):
        arrays.assert_same(scalemm.dequantize(q), scalemm.dequantize(scalemm.quantize(x, "nvfp4")))


@pytest.mark.parametrize("make", [numpy_arrays, pytest.param(cupy_arrays, marks=pytest.mark.gpu)])
def test_views_are_read_and_written_in_place(make):
    arrays = make()
    a, out = normal(arrays.device, 16, 64), torch.zeros(16, 32, dtype=F32, device=arrays.device)
    array, out_array = arrays.of(a), arrays.of(out).copy()
    for operand, target in ((a, out), (array, out_array)):
        scalemm.matmul(operand[:, 32:], operand[:, :32].T, out=target[:, 8:24])
    assert out.any()
    arrays.assert_same(out_array, out)
    # CuPy exports a negative stride as a huge positive one.
    with pytest.raises(ValueError, match="a.row_stride is" if make is cupy_arrays else "a has stride -64"):
        scalemm.matmul(array[::-1], array.T)


def test_a_read_only_output_is_refused():
    a, out = to_numpy(normal("cpu", 4, 16)), to_numpy(torch.zeros(4, 4, dtype=BF16))
    with pytest.raises(ValueError, match="out is read-only"):
        scalemm.matmul(a, a.T, out=out)
    assert not out.any()


def test_what_jax_cannot_do_is_refused():
    x = jax_arrays("cpu").of(normal("cpu", 4, 32))
    jax, out = pytest.importorskip("jax"), x[:, :4] * 0
    for call, message in [
        (lambda: scalemm.linear(x, x, out=out), "out is given but must be None"),
        (lambda: scalemm.linear(np.asarray(x), np.asarray(x), out=out), "out is .* but must be a NumPy array"),
        (lambda: scalemm.linear(x, np.asarray(x)), "numpy.ndarray but must be of the same framework"),
        (lambda: jax.jit(scalemm.linear)(x, x), "outside jax.jit"),
        (lambda: jax.jit(lambda w: scalemm.linear(x, w))(x), "outside jax.jit"),
        (lambda: jax.grad(lambda x: scalemm.linear(x, x).sum())(x), "outside jax.jit, grad"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not out.any()


def square(x):
    return scalemm.linear(x, scalemm.quantize(x, "nvfp4"))


@pytest.mark.gpu
def test_cupy_work_follows_its_current_stream():
    arrays, cupy = cupy_arrays(), pytest.importorskip("cupy")
    x = normal("cuda", 64, 256, dtype=F16)
    source, late = arrays.of(x), arrays.of(x * 0)
    late[...] = late * 0
    square(late)  # Loading a kernel may wait for the device, which would hide a wrong stream.
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(200_000_000)
        late[...] = source
        out = square(late)
    torch.cuda.synchronize()
    arrays.assert_same(out, square(x))


def test_jax_waits_for_its_inputs_and_its_result(device):
    arrays, jax = jax_arrays(device), pytest.importorskip("jax")
    x = normal(device, 64, 256)
    late = jax.jit(lambda x, turns: jax.lax.fori_loop(0, turns, lambda _, x: x[::-1], x))
    expected = square(x)
    for _ in range(2):  # The first round is slowed by compiling.
        operand = late(arrays.of(x), 2000)
        if device == "cuda":
            torch.cuda._sleep(200_000_000)  # Holds up the default stream, which the call uses.
        arrays.assert_same(-square(operand), -expected)
