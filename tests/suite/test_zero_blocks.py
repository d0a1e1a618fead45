"""A block of zeros through each peer-shaped quantiser. Those of the C API are in test_quantize.py."""

import pytest
import torch

import scalemm
from scalemm import deep_gemm, testing

SIZE = 256


def global_scale(x):
    return torch.full((1,), 448.0, device=x.device)


def nvfp4(quantize):
    return lambda x: scalemm.nvfp4_dequantize(*quantize(x, global_scale(x)), global_scale(x))


def grouped_nvfp4(x, scale):
    data, scales = scalemm.scaled_fp4_grouped_quantize(x[None], x.new_full((1,), SIZE, dtype=torch.int32), scale)
    return data[:, :, 0], scales.permute(5, 2, 4, 0, 1, 3).view(torch.uint8).reshape(SIZE, -1)


def block_cast(cast, use_ue8m0):
    def round_trip(x):
        data, scales = cast(x, use_ue8m0)
        rows, k = (SIZE // count for count in scales.shape)
        return data.float() * scales.repeat_interleave(rows, 0).repeat_interleave(k, 1)

    return round_trip


CASTS = (deep_gemm.per_token_cast_to_fp8, deep_gemm.per_block_cast_to_fp8, deep_gemm.per_channel_cast_to_fp8)
ROUND_TRIPS = {
    "fp4_quantize": nvfp4(scalemm.fp4_quantize),
    "nvfp4_quantize": nvfp4(scalemm.nvfp4_quantize),
    "scaled_fp4_grouped_quantize": nvfp4(grouped_nvfp4),
    "mxfp4_quantize": lambda x: scalemm.mxfp4_dequantize(*scalemm.mxfp4_quantize(x)),
    "mxfp8_quantize": lambda x: scalemm.mxfp8_dequantize(*scalemm.mxfp8_quantize(x)),
    "quantize_fp8": lambda x: testing.dequantize_fp8(*testing.quantize_fp8(x, (2, 2), (128, 128), "K"), "K"),
    **{f"{cast.__name__}-{pow2}": block_cast(cast, pow2) for cast in CASTS for pow2 in (False, True)},
}


@pytest.mark.parametrize("round_trip", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_a_block_of_zeros_comes_back_as_zeros(device, round_trip):
    """Zero times a scale is zero only if that scale is finite."""
    x = torch.full((SIZE, SIZE), 3, dtype=torch.bfloat16, device=device)
    x[128:, :128] = 0
    torch.testing.assert_close(round_trip(x).float().to(device), x.float(), rtol=2**-4, atol=0)
