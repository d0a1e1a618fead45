"""include/scalemm.h through ctypes. The library is taken from $SCALEMM_LIBRARY_DIR, or else from build/."""

import ctypes
import enum
import functools
import os
from ctypes import (
    POINTER,
    byref,
    c_bool,
    c_char,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_void_p,
)
from pathlib import Path


class _Enum(enum.IntEnum):
    def __repr__(self):
        return f"{type(self).__name__}.{self.name}"


Status = _Enum("Status", "OK INVALID UNSUPPORTED DEVICE MEMORY", start=0)
DeviceKind = _Enum("DeviceKind", "CPU CUDA", start=0)
Type = _Enum("Type", "NONE F32 F16 BF16 E4M3 E5M2 E2M1 E8M0", start=0)
ScaleLayout = _Enum("ScaleLayout", "STRIDED TILED_128X4 TILED_8X4 TILED_128X4_PER_GROUP", start=0)
GlobalScale = _Enum("GlobalScale", "NONE MULTIPLIES DIVIDES", start=0)
ScaleRule = _Enum("ScaleRule", "GIVEN AMAX POW2", start=0)
Grouping = _Enum("Grouping", "DENSE BATCHED OFFSETS ALIGNED_ENDS MASKED ROW_INDEX K_SIZES K_PACKED", start=0)
Activation = _Enum("Activation", "NONE RELU GELU GELU_TANH SILU SWIGLU SWIGLU_OSS", start=0)


def _struct(name, /, **fields):
    """A structure whose `size` field, if it has one, fills itself."""

    def initialise(self, **values):
        ctypes.Structure.__init__(self, **values)
        if "size" in fields:
            self.size = ctypes.sizeof(self)

    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items()), "__init__": initialise})


def _all(ctype, names):
    return dict.fromkeys(names.split(), ctype)


Device = _struct(
    "Device",
    size=c_size_t,
    **_all(c_int32, "kind index capability processors"),
    **_all(c_int64, "shared_memory_bytes l2_bytes memory_bytes memory_bytes_per_s"),
    name=c_char * 96,
)
Scales = _struct(
    "Scales", type=c_int, layout=c_int, **_all(c_int64, "block_rows block_k row_stride k_stride group_stride")
)
Operand = _struct(
    "Operand",
    **_all(c_int, "type row_order"),
    **_all(c_int64, "row_stride k_stride group_stride"),
    **_all(c_int32, "alignment scales_alignment"),
    scales=Scales,
    global_scale=c_int,
    global_scale_per_group=c_bool,
    **_all(c_int, "cast_type cast_rule"),
)
Matrix = _struct("Matrix", type=c_int, **_all(c_int64, "row_stride column_stride group_stride"))
GemmDesc = _struct(
    "GemmDesc",
    size=c_size_t,
    **_all(c_int64, "m n k groups"),
    **_all(c_int32, "grouping group_alignment"),
    **_all(Operand, "a b"),
    **_all(Matrix, "alpha bias c d"),
    activation=c_int,
    **_all(c_bool, "has_output_scale batch_invariant b_is_constant zero_unused_rows"),
    sm_limit=c_int32,
    expected_rows=c_int64,
    kernel=c_char_p,
)
OperandArgs = _struct("OperandArgs", **_all(c_void_p, "data scales global_scale"))
GemmArgs = _struct(
    "GemmArgs",
    size=c_size_t,
    **_all(OperandArgs, "a b"),
    **_all(c_void_p, "counts alpha bias c output_scale d workspace"),
    workspace_bytes=c_size_t,
)
PlanInfo = _struct(
    "PlanInfo",
    size=c_size_t,
    kernel=c_char_p,
    launches=c_int32,
    **_all(c_size_t, "workspace_bytes a_bytes a_scales_bytes b_bytes b_scales_bytes d_bytes"),
)
KernelInfo = _struct("KernelInfo", size=c_size_t, name=c_char_p, **_all(c_int32, "device_kind tile_m tile_n tile_k"))

_SIGNATURES = {
    "smm_last_error": (c_char_p,),
    "smm_device_query": (c_int, c_int, c_int32, POINTER(Device)),
    "smm_gemm_validate": (c_int, POINTER(GemmDesc)),
    "smm_plan_create": (c_int, POINTER(GemmDesc), POINTER(Device), POINTER(c_void_p)),
    "smm_plan_destroy": (None, c_void_p),
    "smm_plan_query": (c_int, c_void_p, POINTER(PlanInfo)),
    "smm_plan_describe": (c_size_t, c_void_p, c_char_p, c_size_t),
    "smm_gemm": (c_int, c_void_p, POINTER(GemmArgs), c_void_p),
    "smm_kernel_count": (c_int32,),
    "smm_kernel_query": (c_int, c_int32, POINTER(KernelInfo)),
}


@functools.cache
def library():
    directory = os.environ.get("SCALEMM_LIBRARY_DIR") or Path(__file__).resolve().parents[2] / "build"
    loaded = ctypes.CDLL(str(Path(directory) / "libscalemm.so"))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


class LibraryError(Exception):
    """A status other than SMM_OK."""


class InvalidError(LibraryError):
    """SMM_ERROR_INVALID."""


class UnsupportedError(LibraryError):
    """SMM_ERROR_UNSUPPORTED."""


def raise_for(status):
    if status != Status.OK:
        error = {Status.INVALID: InvalidError, Status.UNSUPPORTED: UnsupportedError}.get(status, LibraryError)
        raise error(library().smm_last_error().decode())


@functools.cache
def query_device(name):
    """The smm_device of "cpu", "cuda" or "cuda:N"."""
    kind, _, index = name.partition(":")
    device = Device()
    raise_for(library().smm_device_query(DeviceKind[kind.upper()], int(index or 0), byref(device)))
    return device


def kernel_table():
    table = [KernelInfo() for _ in range(library().smm_kernel_count())]
    for index, info in enumerate(table):
        raise_for(library().smm_kernel_query(index, byref(info)))
    return table


class Plan:
    """Owns an smm_plan."""

    def __init__(self, desc, device):
        self._handle = c_void_p()
        self._destroy = library().smm_plan_destroy
        raise_for(library().smm_plan_create(byref(desc), byref(device), byref(self._handle)))
        self.info = PlanInfo()
        raise_for(library().smm_plan_query(self._handle, byref(self.info)))
        self.kernel = self.info.kernel.decode()

    def __del__(self):
        self._destroy(self._handle)

    def __str__(self):
        text = ctypes.create_string_buffer(library().smm_plan_describe(self._handle, None, 0) + 1)
        library().smm_plan_describe(self._handle, text, len(text))
        return text.value.decode().rstrip()

    def run(self, args, stream=None):
        raise_for(library().smm_gemm(self._handle, byref(args), stream))
