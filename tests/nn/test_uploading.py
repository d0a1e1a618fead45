"""`nn.upload`, and the stacks that are made on their way to a device."""

import multiprocessing

import pytest
import torch

import scalemm
from scalemm import nn
from scalemm.nn import _uploading


@pytest.fixture(autouse=True)
def small_loads(monkeypatch):
    monkeypatch.setattr(_uploading, "LOAD_BYTES", 1000)


def random(shape, dtype=torch.uint8, seed=0):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed)).view(dtype)


def bits(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8)


@pytest.mark.parametrize("rows", [(1,), (10,), (11,), (3, 3, 3, 3, 3), (25, 0, 1, 40), (10, 10)])
@pytest.mark.parametrize("columns", [100, 1001])
def test_loads_may_start_and_end_anywhere_in_a_tensor(rows, columns, device):
    tensors = [random((count, columns + 7), seed=seed)[:, 3:-4] for seed, count in enumerate(rows)]
    result = torch.zeros(sum(rows), columns, dtype=torch.uint8, device=device)
    _uploading.carry(tensors, result)
    assert torch.equal(result.cpu(), torch.cat(tensors))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.int32])
@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x,
        lambda x: x[0],
        lambda x: x.flatten(),
        lambda x: x[:, 1:, 5:90],
        lambda x: x.mT,
        lambda x: x[0, 0, 0],
    ],
)
def test_an_upload_keeps_every_bit(dtype, cut, device):
    tensor = cut(random((3, 37, 96), dtype))
    result = nn.upload(tensor, device)
    assert (result.device.type, result.dtype, result.shape) == (device, dtype, tensor.shape)
    assert torch.equal(bits(result), bits(tensor))
    assert nn.upload(result, device) is result


@pytest.mark.parametrize("format", ["fp8", "fp8_128x128", "nvfp4", "int4_1x128"])
def test_a_stack_is_the_same_on_a_device(format, device):
    values = torch.randn(5, 136, 256, generator=torch.Generator().manual_seed(0))
    matrices = [nn.Plain.of(scalemm.quantize(each, format)) for each in values]
    expected, found = nn.stack_matrices(matrices), nn.stack_matrices(matrices, device)
    for want, got in zip(expected[1:], found[1:], strict=True):
        assert (want is None) == (got is None)
        if want is not None:
            assert (got.device.type, got.dtype, got.shape) == (device, want.dtype, want.shape)
            assert torch.equal(bits(got), bits(want))


def test_inference_mode(device):
    tensor = random((64, 100))
    with torch.inference_mode():
        _uploading.carry([tensor], result := torch.empty_like(tensor, device=device))
    assert torch.equal(result.cpu(), tensor)


@pytest.mark.gpu
def test_an_upload_follows_the_work_that_last_used_its_memory():
    tensor = random((64, 100))
    with torch.cuda.stream(torch.cuda.Stream()):
        earlier = torch.empty_like(tensor, device="cuda")
        torch.cuda._sleep(10**8)
        address = earlier.zero_().data_ptr()
        del earlier
        result = nn.upload(tensor, "cuda")
    torch.cuda.synchronize()
    assert result.data_ptr() == address
    assert torch.equal(result.cpu(), tensor)


def carry_a_tensor():
    tensor = random((64, 100))
    _uploading.carry([tensor], result := torch.empty_like(tensor))
    assert torch.equal(result, tensor)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*fork.*:RuntimeWarning")
def test_a_forked_process_does_not_wait_for_its_parents_threads():
    carry_a_tensor()
    child = multiprocessing.get_context("fork").Process(target=carry_a_tensor, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
