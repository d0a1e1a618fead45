"""include/scalemm.h as ctypes, made from what cffi reads in it.

The library is taken from $SCALEMM_LIBRARY_DIR, or else from build/. The structs are ctypes' because those
take a tensor's address as a plain number and keep a string alive.
"""

import contextlib
import ctypes
import enum
import functools
import os
import re
from ctypes import byref, c_void_p
from pathlib import Path

import cffi

ROOT = Path(__file__).resolve().parents[2]

_SOURCE = re.sub(r"#ifdef __cplusplus.*?#endif", "", (ROOT / "include/scalemm.h").read_text(), flags=re.DOTALL)
_HEADER = cffi.FFI()
_HEADER.cdef(re.sub(r"^#.*|^SMM_API", "", _SOURCE, flags=re.MULTILINE))


class _Enum(enum.IntEnum):
    def __repr__(self):
        return f"{type(self).__name__}.{self.name}"


def _enum(name, c_name, prefix):
    values = _HEADER.typeof(c_name).relements
    return _Enum(name, sorted(((key.removeprefix(prefix), value) for key, value in values.items()), key=lambda p: p[1]))


Status = _enum("Status", "smm_status", "SMM_")
DeviceKind = _enum("DeviceKind", "smm_device_kind", "SMM_DEVICE_")
Type = _enum("Type", "smm_type", "SMM_TYPE_")
ScaleLayout = _enum("ScaleLayout", "smm_scale_layout", "SMM_SCALES_")
RowOrder = _enum("RowOrder", "smm_row_order", "SMM_ROWS_")
GlobalScale = _enum("GlobalScale", "smm_global_scale", "SMM_GLOBAL_SCALE_")
ScaleRule = _enum("ScaleRule", "smm_scale_rule", "SMM_SCALE_")
Grouping = _enum("Grouping", "smm_grouping", "SMM_GROUPING_")
Activation = _enum("Activation", "smm_activation", "SMM_ACTIVATION_")


class _Struct(ctypes.Structure):
    """Fills its own `size`, if it has one, and refuses a name that is no field."""

    __slots__ = ()

    def __init__(self, **values):
        super().__init__(**values)
        if hasattr(self, "size"):
            self.size = ctypes.sizeof(self)


@functools.cache
def _struct_with(fields):
    return type("Struct", (_Struct,), {"_fields_": fields, "__slots__": ()})


def _ctype(c_type):
    match c_type.kind:
        case "void":
            return None
        case "enum":
            return ctypes.c_int
        case "pointer":
            return ctypes.c_char_p if c_type.item.cname == "char" else c_void_p
        case "array":
            return _ctype(c_type.item) * c_type.length
        case "struct":
            return _struct_with(tuple((name, _ctype(field.type)) for name, field in c_type.fields))
    return getattr(ctypes, "c_" + re.sub(r"(?<=\d)_t$|^_", "", c_type.cname).lower())


def _struct(c_name):
    struct = _ctype(_HEADER.typeof(c_name))
    assert ctypes.sizeof(struct) == _HEADER.sizeof(c_name), c_name
    return struct


Device = _struct("smm_device")
Scales = _struct("smm_scales")
Operand = _struct("smm_operand")
Matrix = _struct("smm_matrix")
Broadcast = _struct("smm_broadcast")
GemmDesc = _struct("smm_gemm_desc")
OperandArgs = _struct("smm_operand_args")
GemmArgs = _struct("smm_gemm_args")
MoeDesc = _struct("smm_moe_desc")
MoeArgs = _struct("smm_moe_args")
PlanInfo = _struct("smm_plan_info")
KernelInfo = _struct("smm_kernel_info")
QuantizeDesc = _struct("smm_quantize_desc")
QuantizeInfo = _struct("smm_quantize_info")
QuantizeArgs = _struct("smm_quantize_args")
DequantizeArgs = _struct("smm_dequantize_args")
RepackDesc = _struct("smm_repack_desc")
RepackArgs = _struct("smm_repack_args")
PackInfo = _struct("smm_pack_info")
PackArgs = _struct("smm_pack_args")


@functools.cache
def library():
    path = str(Path(os.environ.get("SCALEMM_LIBRARY_DIR") or ROOT / "build") / "libscalemm.so")
    loaded, declared = ctypes.CDLL(path), _HEADER.dlopen(path)
    for name in re.findall(r"^SMM_API .*?(\w+)\(", _SOURCE, flags=re.MULTILINE):
        function, signature = getattr(loaded, name), _HEADER.typeof(getattr(declared, name))
        function.restype, function.argtypes = _ctype(signature.result), [_ctype(each) for each in signature.args]
    return loaded


class LibraryError(Exception):
    """A status other than SMM_OK."""


class InvalidError(LibraryError):
    """SMM_ERROR_INVALID."""


class UnsupportedError(LibraryError):
    """SMM_ERROR_UNSUPPORTED."""


def raise_for(status):
    if status != Status.OK:
        errors = {Status.ERROR_INVALID: InvalidError, Status.ERROR_UNSUPPORTED: UnsupportedError}
        raise errors.get(status, LibraryError)(library().smm_last_error().decode())


@functools.cache
def query_device(name):
    """The smm_device of "cpu", "cuda" or "cuda:N"."""
    kind, _, index = name.partition(":")
    device = Device()
    raise_for(library().smm_device_query(DeviceKind[kind.upper()], int(index or 0), byref(device)))
    return device


@functools.cache
def kernel_table():
    table = [KernelInfo() for _ in range(library().smm_kernel_count())]
    for index, info in enumerate(table):
        raise_for(library().smm_kernel_query(index, byref(info)))
    return table


def query_packing(desc):
    """The smm_pack_info of a product on Hopper, whose layouts any device can make."""
    info, hopper = PackInfo(), Device(kind=DeviceKind.CUDA, capability=90, processors=1)
    raise_for(library().smm_pack_query(byref(desc), byref(hopper), byref(info)))
    return info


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

    @property
    def kernel_info(self):
        return next(info for info in kernel_table() if info.name == self.info.kernel)


def _linked(contents, layer_struct, product_struct):
    """The bytes of a layer's struct, then those of gate_up, down and any up, as one block whose pointers join them."""
    block = ctypes.create_string_buffer(contents, len(contents))
    starts = range(ctypes.sizeof(layer_struct), len(contents), ctypes.sizeof(product_struct))
    for name, start in zip(("gate_up", "down", "up"), starts, strict=False):
        setattr(layer_struct.from_buffer(block), name, ctypes.addressof(block) + start)
    return block


@contextlib.contextmanager
def layer_plan(desc, device, kernel=None):
    """`kernel` is forced on the first product."""
    plan, block = c_void_p(), _linked(desc, MoeDesc, GemmDesc)
    first = GemmDesc.from_buffer(block, ctypes.sizeof(MoeDesc))
    first.kernel = kernel
    raise_for(library().smm_moe_plan_create(block, byref(device), byref(plan)))
    try:
        yield plan
    finally:
        library().smm_plan_destroy(plan)


def run_layer(desc, device, args, kernel=None):
    with layer_plan(desc, device, kernel) as plan:
        raise_for(library().smm_moe(plan, _linked(args, MoeArgs, GemmArgs), None))
