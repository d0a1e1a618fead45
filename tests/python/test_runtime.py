"""Options, threads, streams and graphs."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from operands import BF16, assert_same_bits, check, check_groups, normal, offsets, scaled

import scalemm


def kernel_used(a):
    with scalemm.explain() as plans:
        scalemm.matmul(a, a.T)
    return plans[0].kernel


def test_forcing_a_kernel_nests_and_ends():
    a = normal("cpu", 8, 32)
    default = kernel_used(a)
    with scalemm.options(kernel="reference"):
        assert kernel_used(a) == "reference" != default
        with scalemm.options(kernel="cpu_plain"):
            assert kernel_used(a) == "cpu_plain"
        with scalemm.options(sm_count=1):
            assert kernel_used(a) == "reference"
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(kernel_used, a).result() == default
    assert kernel_used(a) == default


def test_a_kernel_that_cannot_do_a_call_raises_not_implemented(device):
    a, refusals = normal(device, 8, 32), []
    for kernel in (each for each in scalemm.kernels() if each.device == device):
        try:
            with scalemm.options(kernel=kernel.name), scalemm.explain(dry_run=True):
                scalemm.matmul(a, a.T)
        except RuntimeError as error:
            refusals.append(type(error))
    if not refusals:
        pytest.skip("every kernel of this device can do the call")
    assert set(refusals) == {NotImplementedError}


def test_bad_options_are_refused_and_leave_no_trace():
    a = normal("cpu", 8, 32)
    default = kernel_used(a)
    with pytest.raises((ValueError, NotImplementedError), match="no_such"), scalemm.options(kernel="no_such"):
        kernel_used(a)
    for bad, message in [({"sm_count": 0}, "sm_count is 0"), ({"kernel": 3}, "kernel must be a string")]:
        with pytest.raises(ValueError, match=message), scalemm.options(**bad):
            kernel_used(a)
    assert kernel_used(a) == default


def test_a_dry_run_plans_and_writes_nothing(device):
    a, out = normal(device, 8, 32), torch.zeros(8, 8, dtype=BF16, device=device)
    with scalemm.explain(dry_run=True) as plans:
        scalemm.matmul(a, a.T, out=out)
    (plan,) = plans
    assert not out.any()
    assert plan.kernel in plan.text
    assert plan.kernel in [kernel.name for kernel in scalemm.kernels() if kernel.device == device]


def test_more_shapes_than_a_thread_keeps_plans_for():
    ones = torch.ones(40, 40, dtype=BF16)
    for m, k in list(itertools.product(range(1, 41), repeat=2)) * 2:
        assert scalemm.matmul(ones[:m, :k], ones[:k, :1]).flatten().tolist() == [k] * m


@pytest.mark.parametrize("format_", ["fp8_128x128", "nvfp4"])
def test_batch_invariance(device, format_):
    x, w = normal(device, 300, 1024), scalemm.quantize(normal(device, 64, 1024), format_)
    with scalemm.options(batch_invariant=True):
        rows = [scalemm.linear(x[:m], w)[0] for m in (1, 31, 33, 300)]
    for row in rows[1:]:
        assert_same_bits(row, rows[0])


def test_threads_share_the_library(device):
    xs, w = [normal(device, 3 + i, 96) for i in range(8)], normal(device, 40, 96)
    with ThreadPoolExecutor(8) as pool:
        outs = list(pool.map(lambda x: [scalemm.linear(x, w) for _ in range(20)][-1], xs))
    for x, out in zip(xs, outs, strict=True):
        check(out, x, w, narrow=False)


def test_parameters_work_without_grad(device):
    x, w = normal(device, 2, 32), torch.nn.Parameter(normal(device, 8, 32))
    with pytest.raises(ValueError, match=r"shape \(8, 32\) requires grad"):
        scalemm.linear(x, w)
    with torch.no_grad():
        check(scalemm.linear(x, w), x, w, narrow=False)


def test_activations_that_require_grad_are_not_quantised(device):
    x = 2 * torch.nn.Parameter(normal(device, 2, 32))
    for quantize in (lambda: scalemm.quantize(x, "fp8").data, lambda: scalemm.mxfp8_quantize(x)[0]):
        with pytest.raises(ValueError, match=r"shape \(2, 32\) requires grad"):
            quantize()
        with torch.no_grad():
            assert quantize().shape == x.shape


def test_parameters_can_be_quantised_with_gradients_on(device):
    x, w = normal(device, 2, 32), torch.nn.Parameter(normal(device, 8, 32))
    weight = scalemm.quantize(w, "nvfp4")
    check(scalemm.linear(x, weight), x, scalemm.dequantize(weight, torch.float32), narrow=False)
    fp8, scale = scaled(device, (8, 32), "fp8"), torch.nn.Parameter(torch.ones((), device=device))
    packed = scalemm.pack_weight(fp8.data, fp8.scales, format="fp8", global_scale=scale)
    check(scalemm.linear(x, packed), x, fp8.values, narrow=False)


@pytest.mark.gpu
def test_work_follows_the_current_stream():
    source, a = normal("cuda", 64, 256), torch.zeros(64, 256, dtype=BF16, device="cuda")
    scalemm.linear(a, scalemm.quantize(a, "nvfp4"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        a.copy_(source)
        w = scalemm.quantize(a, "nvfp4")
        out = scalemm.linear(a, w)
    torch.cuda.synchronize()
    assert_same_bits(out, scalemm.linear(source, scalemm.quantize(source, "nvfp4")))


@pytest.mark.gpu
def test_work_follows_the_default_stream_of_a_green_context():
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    x, weight = normal("cuda", 32, 512), scalemm.prepack(scalemm.quantize(normal("cuda", 256, 512), "fp8_row"))
    late = torch.zeros_like(x)

    def work(values):
        quantized = scalemm.quantize(values, "fp8_row")
        return scalemm.linear(values, weight), scalemm.linear(quantized, weight), scalemm.dequantize(quantized)

    torch.cuda.synchronize()
    green = contexts.GreenContext.create(16, torch.cuda.current_device())
    green.set_context()
    try:
        # The first round loads every kernel and fills the allocator's pool, either of which may wait for the device.
        for cycles in (1, 200_000_000):
            late.zero_()
            torch.cuda._sleep(cycles)
            late.copy_(x)
            results = [each.cpu() for each in work(late)]
        expected = [each.cpu() for each in work(x)]
    finally:
        torch.cuda.synchronize()
        green.pop_context()
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.gpu
def test_a_graph_is_replayed_with_changing_counts():
    a, b = scaled("cuda", (300, 256), "fp8_1x128"), scaled("cuda", (3, 200, 256), "fp8_128x128")
    indptr, graph = offsets("cuda", (0, 0, 0)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = scalemm.group_gemm_fp8_nt_groupwise(a.data, b.data, a.scales, b.scales, indptr, scale_major_mode="K")
    for rows in [(100, 100, 100), (0, 1, 170), (0, 0, 0), (299, 0, 1)]:
        indptr.copy_(offsets("cuda", rows))
        graph.replay()
        check_groups(out, a.values, b.values, rows)
        assert not out[sum(rows) :].any()


@pytest.mark.gpu
def test_a_graph_keeps_its_own_workspace():
    a, b, graph = normal("cuda", 65, 253), normal("cuda", 253, 70), torch.cuda.CUDAGraph()
    with scalemm.explain() as plans, torch.cuda.graph(graph):
        out = scalemm.matmul_fp8(a, b)
    assert plans[0].workspace_bytes > 0
    scalemm.matmul_fp8(normal("cuda", 1023, 1029), normal("cuda", 1029, 2512))
    sentinels = [
        torch.full((size,), 7, dtype=torch.uint8, device="cuda") for size in (plans[0].workspace_bytes, 1 << 22)
    ]
    graph.replay()
    assert_same_bits(out, scalemm.matmul_fp8(a, b))
    assert all((sentinel == 7).all() for sentinel in sentinels)


@pytest.mark.gpu
@pytest.mark.parametrize(("x_format", "w_format"), [("fp8_1x128", "fp8_128x128"), ("nvfp4", "nvfp4")])
def test_an_unsynchronised_chain_that_reuses_memory(x_format, w_format):
    xs, ws = normal("cuda", 4, 16, 512), normal("cuda", 4, 512, 512) / 16

    def step(i, pause):
        w = pause(scalemm.quantize(ws[i % 4], w_format))
        hidden = pause(scalemm.linear(pause(scalemm.quantize(xs[i % 4], x_format)), w))
        return pause(scalemm.linear(hidden, w))

    expected = torch.stack([step(i, lambda value: (torch.cuda.synchronize(), value)[1]) for i in range(4)])
    results = torch.stack([step(i, lambda value: value) for i in range(1000)])
    assert_same_bits(results, expected.repeat(250, 1, 1))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    a = normal("cuda:1", 65, 253)
    check(scalemm.matmul(a, a.T), a, a, narrow=False)
    assert torch.cuda.current_device() == 0
