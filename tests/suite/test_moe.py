"""What only the C interface of a layer of experts has. tests/python/test_moe.py checks its values."""

from ctypes import byref
from dataclasses import replace

import pytest
from support import binding
from support.binding import Type
from support.layers import Layer, LayerCase, contents_of


@pytest.mark.parametrize(
    "case",
    [
        LayerCase(50),
        LayerCase(50, block=(1, 128), has_map=True),
        LayerCase(50, block=(1, 128), has_fp8_tokens=True),
        LayerCase(50, block=(1, 0), has_fp8_tokens=True),
        LayerCase(50, top_k=1, block=(1, 128), has_fp8_tokens=True, weights_on_input=True),
        LayerCase(50, has_fp8_weights=True),
        LayerCase(23, type=Type.F32, block=(1, 0), has_up=True, weights_on_input=True),
    ],
)
@pytest.mark.parametrize("slice_tokens", [1, 16])
def test_slices_of_tokens_give_the_result_of_the_whole(device, case, slice_tokens):
    whole, sliced = Layer(case, "cpu"), Layer(replace(case, slice_tokens=slice_tokens), device)
    assert sliced.workspace_for(device).nbytes < whole.workspace_for(device).nbytes
    found, expected = sliced.run(), whole.run()
    assert expected.any()
    whole.assert_near(contents_of(found), expected)


@pytest.mark.skipif(not any(info.device_kind for info in binding.kernel_table()), reason="a build without CUDA")
@pytest.mark.parametrize("block", [(1, 128), (1, 0)])
@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (16, 3), (17, 5), (4096, 5)])
@pytest.mark.parametrize("has_fp8_tokens", [False, True])
def test_launches_on_hopper(block, tokens, launches, has_fp8_tokens):
    layer = Layer(LayerCase(tokens, block=block, has_fp8_tokens=has_fp8_tokens), "cpu")
    hopper = binding.Device(kind=binding.DeviceKind.CUDA, capability=90, processors=132, l2_bytes=50 << 20)
    with binding.layer_plan(layer.desc, hopper) as plan:
        info = binding.PlanInfo()
        binding.raise_for(binding.library().smm_plan_query(plan, byref(info)))
    assert info.launches == launches
