"""Offsets past 2^32 on the CPU, in buffers whose unused pages are never touched."""

import mmap

import pytest
import torch
from support import binding
from support.binding import Grouping, Type
from support.families import case_of
from support.formats import BITS
from support.kernels import KERNELS
from support.problem import Problem

FAR = 2**32 + 64  # In elements, from the first row or group to the last.
MAP_NORESERVE = 0x4000


def spread_out(array, axis):
    """A copy of an Array's codes with the last index of `axis` far from the first, and its stride in elements."""
    stride = FAR // (array.shape[axis] - 1)
    strides = list(array.strides)
    strides[axis] = stride * BITS[array.type] // (8 * array.dtype.itemsize)
    memory = mmap.mmap(-1, FAR * array.dtype.itemsize + array.bytes, mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=array.dtype).as_strided(array.shape, strides).copy_(array.codes), stride


@pytest.mark.parametrize("kernel", [each for each in KERNELS if each.device == "cpu"], ids=lambda each: each.name)
@pytest.mark.parametrize("family", ["groupwise", "nvfp4", "cast_groupwise"])
@pytest.mark.parametrize("m", [3, 17])
@pytest.mark.parametrize(("axis", "field"), [(0, "group_stride"), (1, "row_stride")])
def test_rows_and_groups_far_apart(kernel, family, m, axis, field):
    options = {"grouping": Grouping.BATCHED, "groups": 2, "d_type": Type.BF16, "d_layout": "padded"}
    case = case_of(family, m, 33, 256, kernel=kernel.name, **options)
    case = case.but(a=case.a.but(layout="padded"), b=case.b.but(layout="padded"))
    if not kernel.accepts(case):
        pytest.skip(f"this processor cannot run {kernel.name}")
    problem = Problem(case, "cpu")
    desc, args, copies = case.descriptor(), problem.args(), []
    for matrix, array in ((desc.a, problem.a.data), (desc.b, problem.b.data), (desc.d, problem.d)):
        copy, stride = spread_out(array, axis)
        setattr(matrix, field, stride)
        copies.append(copy)
    args.a.data, args.b.data, args.d = (copy.data_ptr() for copy in copies)
    binding.Plan(desc, binding.query_device("cpu")).run(args)
    problem.d.codes.copy_(copies[-1])
    problem.check()
