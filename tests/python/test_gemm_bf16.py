"""FlashInfer's GEMMs on 16-bit operands that write a given tensor or take segments."""

import pytest
import torch
from operands import F16, F32, check, check_groups, normal

import scalemm


def test_small_products(device):
    x, w, bias = normal(device, 3, 64), normal(device, 24, 64), normal(device, 24)
    out, logits = x.new_empty(3, 24), x.new_empty(3, 24, dtype=F32)
    scalemm.tinygemm_bf16(x, w, out, bias)
    scalemm.mm_M1_16_K7168_N256(x, w.T, logits)
    check(out, x, w, add=[bias], narrow=False)
    check(logits, x, w, narrow=False)
    check(
        scalemm.tgv_gemm_sm100(x.half(), w.T.half(), bias.half()), x.half(), w.half(), add=[bias.half()], narrow=False
    )
    with pytest.raises(ValueError, match="out is a NoneType"):
        scalemm.tinygemm_bf16(x, w, None)


@pytest.mark.parametrize("is_column_major", [False, True])
@pytest.mark.parametrize("indices", [None, [3, 0, 3]])
def test_segments(device, is_column_major, indices):
    rows, x, w = (2, 0, 17), normal(device, 21, 32, dtype=F16), normal(device, 4, 24, 32, dtype=F16)
    wrapper = scalemm.SegmentGEMMWrapper(torch.empty(0, device=device))
    settings = {"seg_lens": torch.tensor(rows), "weight_indices": indices and torch.tensor(indices, device=device)}
    out = wrapper.run(x, w if is_column_major else w.mT.contiguous(), 3, is_column_major, **settings)
    assert out.dtype == F16
    check_groups(out, x, w[indices] if indices else w, rows, narrow=False)
    assert not out[19:].any()
