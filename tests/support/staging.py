"""Checks a case whose inputs and oracle stay on the CPU.

The GPU sees one copy each way and the product, where check() would send it hundreds of small kernels. That matters
when many processes take turns on one card.
"""

import torch

from support import binding, gpu
from support.problem import Problem
from support.relocation import relocated


def check_staged(case, device):
    problem = Problem(case, "cpu", planned_for=device)
    outputs = [*problem.outputs(), problem.workspace]
    arrays = [*outputs, *problem.inputs()]
    # The length of each array's memory keeps the next one aligned.
    parts = [*(array.memory for array in arrays), problem.counts.view(torch.uint8)]
    sizes = [len(part) for part in parts]
    before = torch.cat(parts)
    staged = before.to(device, copy=True)
    *copies, counts = staged.split(sizes)
    moves = {array.address: copy.data_ptr() + array.start for array, copy in zip(arrays, copies, strict=True)}
    moves[problem.counts.data_ptr()] = counts.data_ptr()

    problem.plan.run(binding.GemmArgs.from_buffer_copy(relocated(problem.args(), moves)), gpu.current_stream(device))
    if device != "cpu":
        gpu.synchronize(problem)

    after, written = staged.cpu(), sum(sizes[: len(outputs)])
    assert torch.equal(after[written:], before[written:]), f"{problem}\nan input was written"
    for array, contents in zip(outputs, after.split(sizes), strict=False):
        array.memory[:] = contents
    return problem.check()
