"""Run by torchrun: each rank compares the parallel layers with the whole ones."""

import copy
import dataclasses
import pickle
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import scalemm
from scalemm import nn

from .models import FORMATS, assert_near, experts, gradients, normal, routed

# The two sums differ in order alone, so the results differ by at most a rounding to bfloat16.
ROUNDING = 2**-8


def held_bytes(layer):
    return sum(part.nbytes for name, part in layer.state_dict().items() if name.endswith("data"))


def check(parallel, whole, *inputs):
    assert_near(parallel(*inputs), whole(*inputs), ROUNDING)
    assert 2 * held_bytes(parallel) == held_bytes(whole)
    assert torch.equal(pickle.loads(pickle.dumps(parallel))(*inputs), parallel(*inputs))
    check_gradients(parallel, whole, *inputs)


def check_gradients(parallel, whole, *inputs):
    for actual, expected in zip(gradients(parallel, *inputs), gradients(whole, *inputs), strict=True):
        assert_near(actual.flatten(), expected.flatten(), 2 * ROUNDING)


def check_format(device, format, input_format=None):
    def linear(n, k, activation=None):
        weight, bias = normal(device, n, k) / 16, normal(device, n)
        return nn.Linear.from_float(weight, format, bias, input_format=input_format, activation=activation)

    x, down = normal(device, 2, 5, 256), linear(72, 256)
    check(nn.RowParallelLinear(down, split_input=True), down, x)
    for up in (linear(256, 256, "gelu"), linear(512, 256, "swiglu"), linear(512, 256, "swiglu_oss")):
        check(nn.ColumnParallelLinear(up, gather_output=True), up, x)
        hidden = nn.ColumnParallelLinear(up, gather_output=True)(x)
        assert_near(nn.RowParallelLinear(down)(nn.ColumnParallelLinear(up)(x)), down(hidden), ROUNDING)
    if input_format is None:
        for mixture in (experts(device, format, 96), experts(device, format, activation="swiglu_oss")):
            x, indices, weights = routed(device, 9)
            check(nn.ParallelExperts(mixture), mixture, x, indices, weights)
            check(nn.ParallelExperts(mixture), mixture, x, (indices % 2).byte(), weights)  # Rank 1 has no work.


def check_shares_that_cut_blocks(device, format):
    """Halves of 202 and of 404 start inside a block of every format, and one of them inside a byte of FP4."""

    def linear(n, k, activation=None):
        weight = normal(device, n, k) * normal(device, n, 1) / 16
        return nn.Linear.from_float(weight, format, normal(device, n), activation=activation)

    x, down, each = normal(device, 5, 202), linear(72, 202), torch.eye(202, device=device)
    unbiased = nn.Linear(down.weight)
    # On a GPU the two shapes may get kernels that round the weight's values differently.
    assert_near(nn.RowParallelLinear(unbiased, split_input=True)(each), unbiased(each), ROUNDING * (device != "cpu"))
    check_gradients(nn.RowParallelLinear(down, split_input=True), down, x)
    for up in (linear(202, 202), linear(404, 202, "swiglu"), linear(404, 202, "swiglu_oss")):
        assert_near(nn.ColumnParallelLinear(up, gather_output=True)(x), up(x), ROUNDING)
        pair = torch.nn.Sequential(nn.ColumnParallelLinear(up), nn.RowParallelLinear(down))
        assert_near(pair(x), down(up(x)), 2 * ROUNDING)
    check_gradients(pair, torch.nn.Sequential(up, down), x)


def check_zero_points_and_an_order(device):
    x, weight = normal(device, 5, 192), scalemm.quantize(normal(device, 192, 192) / 16, "int4_1x64", zero_points=True)
    for k_order in (None, torch.randperm(192).int().to(device)):
        whole = nn.Linear(dataclasses.replace(weight, k_order=k_order), normal(device, 192))
        pair = torch.nn.Sequential(nn.ColumnParallelLinear(whole), nn.RowParallelLinear(whole))
        assert_near(pair(x), whole(whole(x)), 2 * ROUNDING)
        check_gradients(pair, torch.nn.Sequential(whole, whole), x)
        check_gradients(nn.RowParallelLinear(whole, split_input=True), whole, x)


def check_compiled(device):
    up, down = (nn.Linear.from_float(normal(device, n, k) / 16, "nvfp4") for n, k in ((48, 64), (64, 48)))
    pair = torch.nn.Sequential(
        nn.ColumnParallelLinear(up, gather_output=True), nn.RowParallelLinear(down, split_input=True)
    )
    compiled, x = torch.compile(pair, fullgraph=True, backend="aot_eager"), normal(device, 5, 64)
    check_gradients(compiled, torch.nn.Sequential(up, down), x)


def check_a_subgroup(device):
    groups = [dist.new_group([rank]) for rank in range(2)]
    whole = nn.Linear.from_float(normal(device, 40, 48), "fp8_128x128")
    x = normal(device, 3, 48) * (1 + dist.get_rank())
    assert_near(copy.deepcopy(nn.RowParallelLinear(whole, groups[dist.get_rank()]))(x), whole(x), ROUNDING)
    with pytest.raises(ValueError, match="group must include this process"):
        nn.RowParallelLinear(whole, groups[1 - dist.get_rank()])


def check_refusals(device):
    whole = nn.Linear.from_float(normal(device, 385, 384), "fp8_128x128")
    sharded = torch.nn.Sequential(nn.ParallelExperts(experts(device, "fp8")))
    for call, message in [
        (lambda: nn.ColumnParallelLinear(whole), "out_features is 385 but must divide among 2 ranks"),
        (lambda: nn.RowParallelLinear(whole)(normal(device, 2, 256)), "x has 256 features but must have 192"),
        (lambda: nn.RowParallelLinear(nn.Linear(whole.weight, activation="relu")), "activation .* is 'relu'"),
        (lambda: nn.ParallelExperts(whole), "must be a scalemm.nn.Experts"),
        (lambda: nn.save_checkpoint(sharded, "unwritten"), "0 holds one rank's share"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@torch.no_grad()
def main(device):
    dist.init_process_group("gloo", timeout=timedelta(seconds=100))
    torch.manual_seed(0)
    check_zero_points_and_an_order(device)
    for format in [*FORMATS, "int8_row", "int4_row", "int4_1x32"]:
        check_format(device, format)
        check_shares_that_cut_blocks(device, format)
    check_format(device, "fp8_128x128", "fp8_1x128")
    check_compiled(device)
    check_a_subgroup(device)
    check_refusals(device)
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} agrees")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
