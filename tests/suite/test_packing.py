"""Packed weights: the layouts lose nothing, say when they would, and serve every product."""

import pytest
import torch
from support import binding, packing
from support.binding import Activation, GlobalScale, Grouping, Type
from support.families import BF16, F16, FAMILIES, FP8_1X128, FP8_ROW, case_of
from support.formats import decode
from support.groups import grouped
from support.problem import Problem, check

PACKED = [family for family, (_, b) in FAMILIES.items() if b.prepacked]
HOPPER = binding.Device(kind=binding.DeviceKind.CUDA, capability=90, processors=132, l2_bytes=50 << 20)


def plain_arrays(b):
    return [array for array in (b.data, b.scales, b.zero_points) if array is not None]


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU])
@pytest.mark.parametrize("family", PACKED)
def test_unpacking_gives_the_bytes_that_were_packed(device, family, activation):
    case = case_of(family, 1, 138, 640, grouping=Grouping.BATCHED, groups=3, activation=activation)
    b = Problem(case, device).b
    before = [array.memory.clone() for array in plain_arrays(b)]
    for array in plain_arrays(b):
        array.memory.fill_(case.padding)
    packing.unpack(case.descriptor(), b.packed, b)
    assert all(torch.equal(array.memory, memory) for array, memory in zip(plain_arrays(b), before, strict=True))
    assert (b.packed.guards() == 0xFF).all()


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU])
@pytest.mark.parametrize("family", PACKED)
def test_unpacking_to_values_rounds_each_once(device, family, activation):
    case = case_of(family, 1, 138, 640, grouping=Grouping.BATCHED, groups=3, activation=activation)
    problem = Problem(case.but(b=case.b.but(global_scale=GlobalScale.NONE)), device)
    for type_, dtype in [(Type.BF16, torch.bfloat16), (Type.F16, torch.float16)]:
        values = packing.values(problem.case.descriptor(), problem.b, type_)
        assert torch.equal(decode(values.codes, type_), problem.b.values().float().to(dtype).double())
        assert (values.guards() == 0xFF).all()


@pytest.mark.gpu
@pytest.mark.parametrize("family", PACKED)
def test_the_cpu_and_the_gpu_pack_alike(family):
    on_cpu, on_gpu = (Problem(case_of(family, 1, 200, 384), device) for device in ("cpu", "cuda"))
    for name in ("codes", "scale_codes", "zero_point_codes"):
        if (codes := getattr(on_cpu.b, name)) is not None:
            setattr(on_gpu.b, name, codes.cuda())
    on_gpu.store()
    assert torch.equal(on_cpu.b.packed.memory, on_gpu.b.packed.memory.cpu())


@pytest.mark.parametrize("family", ["bf16_by_packed_nvfp4", "f16_by_packed_nvfp4"])
def test_every_finite_e4m3_scale_keeps_its_values(device, family):
    problem = Problem(case_of(family, 5, 256, 64), device)
    codes = torch.arange(256, device=device)
    finite = torch.where(codes % 128 == 127, 0, codes).to(problem.b.scale_codes.dtype)
    problem.b.scale_codes[0] = finite[:, None]
    problem.store()
    problem.run().check()
    values = decode(packing.values(problem.case.descriptor(), problem.b, Type.BF16).codes, Type.BF16)
    torch.testing.assert_close(values, problem.b.values() * problem.b.global_factor(), rtol=2**-8, atol=0)


def with_scales(family, device, first_block, others):
    problem = Problem(case_of(family, 3, 64, 256, data="exact"), device)
    problem.b.scale_codes[:] = others
    problem.b.scale_codes[0, 9, 0] = first_block
    problem.store()
    return problem


@pytest.mark.parametrize("family", ["bf16_by_packed_mxfp4", "f16_by_packed_mxfp4", "fp8_row_by_packed_mxfp4"])
class TestMxfp4Scales:
    @pytest.mark.parametrize("largest", [40, 127, 200])
    def test_the_farthest_that_fits_is_exact(self, device, family, largest):
        problem = with_scales(family, device, largest - 24, largest)
        problem.b.codes[0, 9, 32:] = 0
        problem.store()
        problem.run().check()
        assert decode(problem.d.codes, Type.F32)[0, :, 9].any()

    def test_one_farther_is_reported(self, device, family):
        assert with_scales(family, device, 102, 127).b.packed is None

    def test_a_block_of_zeros_may_have_any(self, device, family):
        problem = with_scales(family, device, 0, 127)
        problem.b.codes[0, 9, :32] = 0
        problem.store()
        problem.run().check()

    def test_nan_is_reported(self, device, family):
        assert with_scales(family, device, 255, 255).b.packed is None


def bf16_code(value):
    return torch.tensor(value, dtype=torch.bfloat16).view(torch.int16).item()


@pytest.mark.parametrize("family", ["bf16_by_packed_int4_1x32", "f16_by_packed_int4_1x32"])
class TestRelativeInt4Scales:
    FULL = 255 / 128  # Every bit of the significand is set.

    def assert_kept(self, problem):
        problem.store()
        before = problem.b.scales.memory.clone()
        problem.b.scales.memory.fill_(problem.case.padding)
        packing.unpack(problem.case.descriptor(), problem.b.packed, problem.b)
        assert torch.equal(problem.b.scales.memory, before)
        problem.run().check()

    @pytest.mark.parametrize("largest", [2.0**-100, 1.0, -(2.0**80)])
    def test_the_farthest_that_fits_is_exact(self, device, family, largest):
        problem = with_scales(family, device, bf16_code(self.FULL * largest * 2**-23), bf16_code(largest))
        problem.b.codes[0, 9, 32:] = 8
        self.assert_kept(problem)
        assert decode(problem.d.codes, Type.F32)[0, :, 9].any()

    @pytest.mark.parametrize("scale", [2.0**-24, torch.inf, torch.nan])
    def test_any_other_is_reported(self, device, family, scale):
        assert with_scales(family, device, bf16_code(scale), bf16_code(1.0)).b.packed is None

    @pytest.mark.parametrize("scale", [2.0**-126, -(2.0**-30)])
    def test_a_block_of_zeros_may_have_any_power_of_two(self, device, family, scale):
        problem = with_scales(family, device, bf16_code(scale), bf16_code(1.0))
        problem.b.codes[0, 9, :32] = 8
        self.assert_kept(problem)

    @pytest.mark.parametrize("others", [0.0, 1.0])
    def test_a_scale_may_be_zero(self, device, family, others):
        self.assert_kept(with_scales(family, device, bf16_code(-0.0), bf16_code(others)))


def test_a_nan_e4m3_scale_is_reported(device):
    assert with_scales("bf16_by_packed_nvfp4", device, 0x7F, 0x38).b.packed is None


@pytest.mark.parametrize("family", PACKED)
def test_products(device, family):
    check(case_of(family, 5, 136, 384, activation=Activation.SWIGLU, d_type=Type.BF16), device)
    check(grouped(case_of(family, 0, 70, 128), Grouping.OFFSETS, [3, 0, 20]), device)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bf16_by_packed_mxfp4", {"a": FP8_1X128}),
        ("bf16_by_packed_int4", {"a": FP8_ROW}),
        ("bf16_by_packed_nvfp4", {"a": FP8_ROW}),
        ("fp8_row_by_packed_mxfp4", {"a": BF16}),
        ("bf16_by_packed_nvfp4", {"activation": Activation.SWIGLU}),
        ("f16_by_packed_int4_awq", {"a": F16.but(layout="odd")}),
    ],
)
def test_a_product_that_the_layout_was_not_made_for(device, family, changes):
    made_for = Problem(case_of(family, 7, 128, 256), device)
    problem = Problem(made_for.case.but(b=made_for.case.b.but(prepacked=False), **changes), device)
    problem.b = made_for.b
    desc = problem.case.descriptor()
    desc.b_packing = made_for.case.descriptor().b_packing
    problem.replan(desc).run().check()


@pytest.mark.parametrize("changes", [{"n": 192}, {"k": 512}, {"b": FAMILIES["bf16_by_mxfp4"][1]}])
def test_a_packing_for_another_weight_is_refused(changes):
    case = case_of("bf16_by_packed_nvfp4", 1, 128, 256)
    desc = case.but(**changes).descriptor()
    desc.b_packing = case.descriptor().b_packing
    with pytest.raises(binding.InvalidError, match=r"b_packing .* was not made for"):
        binding.Plan(desc, binding.query_device("cpu"))


@pytest.mark.skipif(not any(info.device_kind for info in binding.kernel_table()), reason="a build without CUDA")
class TestPlans:
    def test_another_card_is_refused(self):
        ampere = binding.Device(kind=binding.DeviceKind.CUDA, capability=80, processors=108)
        with pytest.raises(binding.UnsupportedError, match="b_packing was made for a card"):
            case_of("bf16_by_packed_nvfp4", 1, 128, 256).plan(ampere)

    @pytest.mark.parametrize("batch_invariant", [False, True])
    @pytest.mark.parametrize("family", PACKED)
    def test_one_layout_serves_every_m(self, family, batch_invariant):
        for m in (1, 16, 17, 100, 256, 5000):
            case = case_of(family, m, 2880, 2944, d_type=Type.BF16, batch_invariant=batch_invariant)
            for plan in (case.plan(HOPPER), grouped(case, Grouping.OFFSETS, [m, 3]).plan(HOPPER)):
                assert plan.kernel.startswith("hopper_packed")
                assert plan.info.launches == 1 or case.a not in (BF16, F16)
