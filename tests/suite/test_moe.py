"""What only the C interface of a layer of experts has. tests/python/test_moe.py checks its values."""

from dataclasses import replace

import pytest
from support.binding import Type
from support.layers import Layer, LayerCase, contents_of


@pytest.mark.parametrize(
    "case",
    [
        LayerCase(50),
        LayerCase(50, block=(1, 128), has_map=True),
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
