"""A call prepared on the CPU for another process to make, with the check of what that process sends back."""

import ctypes

import torch
from support import binding, quantizing
from support.binding import OperandArgs, Type
from support.formats import decode
from support.layers import Layer
from support.problem import Problem
from support.schemes import given_scales, random_codes

from sanitizer.replay import Buffer, Call


def _buffer(array, is_output=False):
    address, size = (array.data_ptr(), array.nbytes) if torch.is_tensor(array) else (array.address, array.bytes)
    return Buffer(address, size, ctypes.string_at(address, size), is_output)


class Product:
    """Checked against the oracle."""

    def __init__(self, case, device):
        self._problem = problem = Problem(case, "cpu", planned_for=device)
        self._passed = None
        self.kernel = problem.plan.kernel
        buffers = [_buffer(array, is_output=True) for array in problem.outputs()]
        buffers += map(_buffer, [*problem.inputs(), problem.counts])
        buffers.append(Buffer(problem.workspace.address, problem.workspace.bytes, None))
        desc = problem.case.descriptor()
        label = f"{'; '.join(str(problem.plan).splitlines())}: {problem.case!r}"
        self.call = Call(label, "smm_gemm", bytes(desc), desc.kernel, bytes(problem.args()), buffers)

    def check(self, outputs):
        if outputs != self._passed:
            for array, contents in zip(self._problem.outputs(), outputs, strict=True):
                ctypes.memmove(array.address, contents, array.bytes)
            self._problem.check()
            self._passed = outputs


class Experts:
    """Checked against the result that the CPU gives. `kernel` is forced on the first product."""

    def __init__(self, case, device, kernel=None):
        self.kernel, forced = kernel, kernel and kernel.encode()
        self._layer = layer = Layer(case, "cpu")
        self._workspace = workspace = layer.workspace_for(device, forced)  # Kept, so that its address stays its own.
        buffers = [_buffer(layer.d, is_output=True), *map(_buffer, layer.inputs)]
        buffers.append(Buffer(workspace.data_ptr(), workspace.nbytes, None))
        self.call = Call(f"smm_moe {kernel} {case}", "smm_moe", layer.desc, forced, layer.args(workspace), buffers)
        self._expected = layer.run()

    def check(self, outputs):
        self._layer.assert_near(*outputs, self._expected)


class _Conversion:
    """Checked against the bits that the CPU gives."""

    kernel = None

    def __init__(self, label, function, desc, args, inputs, outputs, workspace=()):
        buffers = [*map(_buffer, inputs), *(_buffer(array, is_output=True) for array in outputs), *workspace]
        self.call = Call(f"{function} {label}", function, bytes(desc), None, bytes(args), buffers)
        quantizing.call(function, desc, "cpu", args)
        self._expected = [_buffer(array).contents for array in outputs]

    def check(self, outputs):
        assert outputs == self._expected, f"{self.call.label}\ndiffers from the CPU's result"


def round_trip(scheme, shape, real_type, device, layout=None, counts=None):
    """The quantising of random values, and the dequantising of the result."""
    codes, given = random_codes(shape, real_type), given_scales(scheme, shape)
    conversion = quantizing.Conversion(scheme, codes, real_type, "cpu", layout, counts, given)
    desc, real, label = conversion.desc, conversion.real, f"{scheme} {shape} {real_type!r} {layout} {counts=}"
    quantized = [conversion.buffers.data, conversion.buffers.scales, conversion.global_scale]
    pointers = {"real": real.address, "counts": conversion.counts.data_ptr()}

    workspace = torch.empty(quantizing.query(desc, device).workspace_bytes, dtype=torch.uint8)
    args = binding.QuantizeArgs(**pointers, **conversion.addresses())
    args.workspace, args.workspace_bytes = workspace.data_ptr(), workspace.nbytes
    scratch = [Buffer(workspace.data_ptr(), workspace.nbytes, None)]
    yield _Conversion(label, "smm_quantize", desc, args, [real, conversion.counts], quantized, scratch)

    args = binding.DequantizeArgs(quantized=OperandArgs(**conversion.addresses()), **pointers)
    yield _Conversion(label, "smm_dequantize", desc, args, [*quantized, conversion.counts], [real])


def repacking(scheme, shape, before, after):
    values = decode(random_codes(shape, Type.F32), Type.F32).float()
    codes = quantizing.reference_quantize(values, scheme, given_scales(scheme, shape))
    source = quantizing.Buffers(scheme, before, shape, "cpu", *codes)
    target = quantizing.Buffers(scheme, after, shape, "cpu")
    desc, args = quantizing.repack_call(source, target, shape)
    inputs, outputs = ([each.data, each.scales] for each in (source, target))
    return _Conversion(f"{scheme} {shape} {before} {after}", "smm_repack", desc, args, inputs, outputs)
