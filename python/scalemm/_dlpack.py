"""NumPy, CuPy and JAX: frameworks with NumPy's interface, whose arrays reach the library as DLPack capsules."""

from __future__ import annotations

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from numbers import Integral
from typing import Any

from scalemm._arrays import DType, Framework, New, Tensor, dtype_name
from scalemm._library import Form, library

_ONE_BYTE_FLOATS = ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
_NARROW_DTYPES = ("bfloat16", *_ONE_BYTE_FLOATS)
_DLPACK_CUDA = 2


def _import(array: Tensor, **settings: Any) -> Any:
    """For a framework whose DLPack knows only NumPy's own dtypes: those of ml_dtypes travel as integers."""
    foreign = array.dtype.type.__module__ != "numpy"
    plain = array.view(f"u{array.itemsize}") if foreign else array
    tensor = import_module("tvm_ffi").from_dlpack(plain.__dlpack__(**settings))
    return library().retype(tensor, array.dtype.name) if foreign else tensor


class _LikeNumPy(Framework):
    def __init__(self) -> None:
        self._numpy = import_module("numpy")

    def _dtype(self, dtype: DType) -> DType:
        name = dtype_name(dtype)
        return getattr(import_module("ml_dtypes") if name in _NARROW_DTYPES else self._numpy, name)

    @abstractmethod
    def _run(self, function: Callable[..., None], like: Tensor, args: Sequence[Any]) -> None:
        """Calls a bound function of the library, giving it a source of workspace before `args`."""

    @abstractmethod
    def _check_output(self, out: Tensor, name: str) -> None: ...

    def view(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.view(self._dtype(dtype))

    def convert(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.astype(self._dtype(dtype))

    def move(self, tensor: Tensor, device: Any) -> Tensor:
        return tensor.to_device(device)

    def keep_rows(self, matrix: Tensor, start: Tensor, stop: Tensor) -> Tensor:
        rows = self.full(matrix, (matrix.shape[0], 1), 1, "int32").cumsum(0) - 1
        bits = matrix.view(f"u{matrix.itemsize}")  # A NaN times zero would stay NaN.
        return (bits * ((rows >= start) & (rows < stop))).view(matrix.dtype)

    def call(self, form: Form, like: Tensor, args: Sequence[Any], written: Sequence[int] = ()) -> list[Any]:
        for index in written:
            self._check_output(args[index], form.out_name)
        filled = [self.allocate(like, arg) if type(arg) is New else arg for arg in args]
        self._run(form.function, like, filled)
        return filled

    def multiply(self, form: Form, out: Tensor | None, shape: Sequence[int], dtype: str, args: Sequence[Any]) -> Tensor:
        is_new = out is None
        if is_new:
            out = self.empty(args[0], shape, dtype)
        else:
            self._check_output(out, form.out_name)
        self._run(form.function, args[0], (is_new, out, *args))
        return out


class NumPy(_LikeNumPy):
    def empty(self, like: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
        return self._numpy.empty(shape, self._dtype(dtype))

    def full(self, like: Tensor, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        return self._numpy.full(shape, value, self._dtype(dtype))

    def wait(self, like: Tensor) -> None:
        """Its work is done when a call returns."""

    def _check_output(self, out: Tensor, name: str) -> None:
        if not isinstance(out, self._numpy.ndarray):
            raise ValueError(f"{name} is a {type(out).__name__} but must be a NumPy array, as the first operand is")
        if not out.flags.writeable:
            raise ValueError(f"{name} is read-only but must be writeable")

    def _export(self, value: Any) -> Any:
        if not isinstance(value, (self._numpy.ndarray, self._numpy.generic)):
            return value
        return _import(self._numpy.asarray(value), max_version=(1, 0))

    def _run(self, function: Callable[..., None], like: Tensor, args: Sequence[Any]) -> None:
        function(None, *map(self._export, args))


class _WithStreams(_LikeNumPy):
    """A framework that may be on a GPU, where the library must be told its stream and lent its allocator."""

    _array_type: type

    @abstractmethod
    def _export(self, array: Tensor) -> Any: ...

    def _argument(self, value: Any) -> Any:
        if value is None or isinstance(value, Integral):
            return value
        # Another framework's array would be ordered by another stream.
        if not isinstance(value, self._array_type):
            kind = f"{type(value).__module__}.{type(value).__name__}"
            raise ValueError(f"an argument is a {kind} but must be of the same framework as the first operand")
        return self._export(value)

    def _launch(self, function: Callable[..., None], like: Tensor, args: Sequence[Any], stream: int) -> list[Tensor]:
        """Returns the workspace that the call took."""
        tvm_ffi = import_module("tvm_ffi")
        taken = []

        def workspace(size: int) -> Any:
            taken.append(self.empty(like, (size,), "uint8"))
            return self._export(taken[-1])

        exported = [self._argument(arg) for arg in args]
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", like.__dlpack_device__()[1]), stream):
            function(workspace, *exported)
        return taken


class CuPy(_WithStreams):
    def __init__(self) -> None:
        super().__init__()
        self._cupy = import_module("cupy")
        self._array_type = self._cupy.ndarray

    def _dtype(self, dtype: DType) -> DType:
        # CuPy has no one-byte floats, so a Quantized holds their bytes.
        return super()._dtype("uint8" if dtype_name(dtype) in _ONE_BYTE_FLOATS else dtype)

    def empty(self, like: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
        with like.device:
            return self._cupy.empty(tuple(shape), self._dtype(dtype))

    def full(self, like: Tensor, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        with like.device:
            return self._cupy.full(tuple(shape), value, self._dtype(dtype))

    def move(self, tensor: Tensor, device: Any) -> Tensor:
        with self._cupy.cuda.Device(device):
            return self._cupy.asarray(tensor)

    def is_capturing(self, like: Tensor) -> bool:
        with like.device:
            return bool(self._cupy.cuda.get_current_stream().is_capturing())

    def wait(self, like: Tensor) -> None:
        with like.device:
            self._cupy.cuda.get_current_stream().synchronize()

    def _check_output(self, out: Tensor, name: str) -> None:
        """Every CuPy array can be written."""

    def _export(self, array: Tensor) -> Any:
        # The launch goes to CuPy's own stream, so there is nothing to wait for.
        return _import(array, stream=-1, max_version=(1, 0))

    def _run(self, function: Callable[..., None], like: Tensor, args: Sequence[Any]) -> None:
        with like.device:
            self._launch(function, like, args, self._cupy.cuda.get_current_stream().ptr)


@cache
def _cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _finish_default_stream(ordinal: int) -> None:
    def driver(name: str, *args: Any) -> None:
        if status := getattr(_cuda_driver(), name)(*args):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    device, context = ctypes.c_int(), ctypes.c_void_p()
    driver("cuDeviceGet", ctypes.byref(device), ordinal)
    with ExitStack() as undo:
        driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        undo.callback(driver, "cuDevicePrimaryCtxRelease_v2", device)
        driver("cuCtxPushCurrent_v2", context)
        undo.callback(driver, "cuCtxPopCurrent_v2", ctypes.byref(context))
        driver("cuStreamSynchronize", None)


class Jax(_WithStreams):
    """JAX lends no stream and cannot be told of work in flight, so a call waits for its inputs and for its result."""

    mutable = False

    def __init__(self) -> None:
        super().__init__()
        self._jax = import_module("jax")
        self._array_type = self._jax.Array
        self._filler = cache(self._compile_filler)

    def _device(self, array: Tensor) -> Any:
        if isinstance(array, self._jax.core.Tracer):
            raise ValueError("an array is being traced, but scalemm must be called outside jax.jit, grad and vmap")
        device, *others = array.devices()
        if others:
            raise ValueError(f"an array is on {1 + len(others)} devices but must be on one")
        return device

    def _compile_filler(self, device: Any) -> Any:
        # What a compiled function returns is a buffer of its own, which is safe to write before anyone has seen it.
        sharding = self._jax.sharding.SingleDeviceSharding(device)
        return self._jax.jit(self._jax.numpy.full, static_argnums=(0, 2), out_shardings=sharding)

    def empty(self, like: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
        return self.full(like, shape, 0, dtype)

    def full(self, like: Tensor, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        return self._filler(self._device(like))(tuple(shape), value, self._dtype(dtype))

    def wait(self, like: Tensor) -> None:
        """Every call waits for its inputs."""

    def _check_output(self, out: Tensor, name: str) -> None:
        raise ValueError(f"{name} is given but must be None: JAX arrays cannot be written")

    def _export(self, array: Tensor) -> Any:
        self._device(array)
        return import_module("tvm_ffi").from_dlpack(array.block_until_ready().__dlpack__())

    def _run(self, function: Callable[..., None], like: Tensor, args: Sequence[Any]) -> None:
        workspace = self._launch(function, like, args, 0)
        kind, ordinal = like.__dlpack_device__()
        if kind == _DLPACK_CUDA:
            _finish_default_stream(ordinal)
        del workspace  # Any sooner, and JAX could hand it out while the kernel still runs.
