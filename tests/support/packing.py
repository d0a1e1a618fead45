"""smm_pack() and smm_unpack() on the buffers of a test's B."""

from ctypes import byref

import torch

from support import binding, gpu
from support.binding import Type
from support.storage import Array


def _run(function, desc, b, packed, changed=None):
    device = packed.memory.device.type
    args = binding.PackArgs(
        data=b.data.address,
        scales=b.scales.address,
        zero_points=b.zero_points and b.zero_points.address,
        packed=packed.address,
        changed=changed,
    )
    place = byref(binding.query_device(device))
    binding.raise_for(function(byref(desc), place, byref(args), gpu.current_stream(device)))


def pack(desc, b):
    """The packed Array, or None if the layout cannot hold the values."""
    device = b.data.memory.device
    packed = Array((1, 1, binding.query_packing(desc).packed_bytes), Type.E8M0, "packed", device)
    changed = torch.zeros(1, dtype=torch.int32, device=device)
    _run(binding.library().smm_pack, desc, b, packed, changed.data_ptr())
    return None if changed.item() else packed


def unpack(desc, packed, b):
    _run(binding.library().smm_unpack, desc, b, packed)


def values(desc, b, type_):
    """The Array that unpacking to 16-bit values gives."""
    device = b.packed.memory.device
    result = Array((len(b.codes), desc.n, desc.k), type_, "packed", device)
    args = binding.PackArgs(
        data=result.address, packed=b.packed.address, values_type=type_, global_scale=b.args().global_scale
    )
    place, stream = byref(binding.query_device(device.type)), gpu.current_stream(device.type)
    binding.raise_for(binding.library().smm_unpack(byref(desc), place, byref(args), stream))
    return result
