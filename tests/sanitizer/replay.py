"""Makes recorded calls, with each buffer in an allocation of its exact size. This is the process that a tool watches.

    python -m sanitizer.replay DEVICE CALLS OUTPUTS

It keeps clear of torch, whose start-up is slow under a tool, and whose allocator would hide the end of a buffer.
"""

import ctypes
import pickle
import sys
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

from support import binding
from support.relocation import relocated

ANNOUNCEMENT = "calling "


class Buffer(NamedTuple):
    address: int  # As the recorded arguments have it.
    size: int
    contents: bytes | None  # None leaves it uninitialised.
    is_output: bool = False


class Call(NamedTuple):
    label: str
    function: str
    desc: bytes
    kernel: bytes | None
    args: bytes
    buffers: list[Buffer]


class HostMemory:
    def __init__(self):
        self._blocks = []

    def allocate(self, size):
        self._blocks.append(ctypes.create_string_buffer(size + 15))
        return (ctypes.addressof(self._blocks[-1]) + 15) & ~15

    def write(self, address, contents):
        ctypes.memmove(address, contents, len(contents))

    def read(self, address, size):
        return ctypes.string_at(address, size)

    def free_all(self):
        self._blocks.clear()


class DeviceMemory:
    def __init__(self):
        self._driver, self._blocks = ctypes.CDLL("libcuda.so.1"), []
        context = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def _call(self, name, *arguments):
        if status := getattr(self._driver, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {status}")

    def allocate(self, size):
        self._blocks.append(c_uint64())
        self._call("cuMemAlloc_v2", byref(self._blocks[-1]), c_size_t(size))
        return self._blocks[-1].value

    def write(self, address, contents):
        self._call("cuMemcpyHtoD_v2", c_uint64(address), contents, c_size_t(len(contents)))

    def read(self, address, size):
        contents = ctypes.create_string_buffer(size)
        self._call("cuCtxSynchronize")
        self._call("cuMemcpyDtoH_v2", contents, c_uint64(address), c_size_t(size))
        return contents.raw

    def free_all(self):
        while self._blocks:
            self._call("cuMemFree_v2", self._blocks.pop())


def _place(buffer, memory):
    lead = buffer.address % 16  # A buffer that started off alignment does so again.
    start = memory.allocate(max(lead + buffer.size, 1))
    if buffer.contents:
        memory.write(start, bytes(lead) + buffer.contents)
    return start + lead


def replay(call, device, memory):
    """The contents of each output buffer after the call."""
    moves = {buffer.address: _place(buffer, memory) for buffer in call.buffers}
    args = relocated(call.args, moves)
    if call.function == "smm_gemm":
        desc = binding.GemmDesc.from_buffer_copy(call.desc)
        desc.kernel = call.kernel
        binding.Plan(desc, device).run(binding.GemmArgs.from_buffer_copy(args))
    elif call.function == "smm_moe":
        binding.run_layer(call.desc, device, args, call.kernel)
    else:
        # Copied, because the library reads these structs as aligned.
        desc, args = (ctypes.create_string_buffer(each) for each in (call.desc, args))
        binding.raise_for(getattr(binding.library(), call.function)(desc, byref(device), args, None))
    outputs = [memory.read(moves[buffer.address], buffer.size) for buffer in call.buffers if buffer.is_output]
    memory.free_all()
    return outputs


def main(device, calls_path, outputs_path):
    memory = HostMemory() if device == "cpu" else DeviceMemory()
    with Path(outputs_path).open("wb") as file:
        for call in pickle.loads(Path(calls_path).read_bytes()):
            print(ANNOUNCEMENT + call.label, flush=True)
            pickle.dump(replay(call, binding.query_device(device), memory), file)
            file.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
