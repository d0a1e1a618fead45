"""f16 inputs with MX weights, whose scales can lie further apart than f16 reaches."""

import pytest
import torch
from support.binding import Type
from support.families import case_of
from support.formats import encode
from support.problem import Problem

K = 384


@pytest.mark.parametrize("family", ["f16_by_mxfp4", "f16_by_mxfp8"])
@pytest.mark.parametrize("m", [24, K])
@pytest.mark.parametrize("reach", [10, 12, 100])
def test_each_weight_is_exact_beside_far_larger_ones(device, family, m, reach):
    """Each row of A picks one weight, so no large block hides a small one's error."""
    problem = Problem(case_of(family, m, 200, K, d_type=Type.F32), device)
    scales = problem.b.scale_codes
    scales.copy_(torch.randint(127 - reach, 128 + reach, scales.shape, generator=torch.Generator().manual_seed(reach)))
    problem.a.codes[0] = encode(torch.eye(K, device=device)[:: K // m], Type.F16)
    problem.store()
    problem.run().check()
