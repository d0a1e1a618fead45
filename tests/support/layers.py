"""A small layer of experts for smm_moe, with routes that name no expert among the others."""

import ctypes
from dataclasses import dataclass

import torch

from support import binding
from support.binding import Activation, ScaleRule, Type

_DTYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


@dataclass(frozen=True)
class LayerCase:
    tokens: int
    top_k: int = 3
    experts: int = 5
    hidden: int = 272
    width: int = 144
    type: Type = Type.BF16
    block: tuple[int, int] | None = None
    """The rows and K of a scale, where the layer casts its inputs to FP8."""
    has_fp8_tokens: bool = False
    """They come with scales of that block, which lie column after column."""
    has_fp8_weights: bool = False
    """Even where the layer does not cast its inputs."""
    packs_int4: bool = False
    """Its weights are then packed INT4, in groups of 32 with bf16 scales."""
    has_up: bool = False
    has_map: bool = False
    weights_on_input: bool = False
    slice_tokens: int = 0
    sm_limit: int = 0


class Layer:
    """Its weights are FP8 where its inputs are cast, and otherwise 16-bit by default."""

    def __init__(self, case, device):
        self.case, self.inputs, self._device = case, [], device
        self._generator = torch.Generator().manual_seed(case.tokens)
        a = binding.Operand(type=case.type)
        if case.block:
            a.cast_type, a.cast_rule = Type.E4M3, ScaleRule.AMAX
            a.scales = binding.Scales(type=Type.F32, block_rows=case.block[0], block_k=case.block[1])
        rows = case.width if case.has_up else 2 * case.width
        first, up, down = (self._product(*nk) for nk in ((rows, case.hidden),) * 2 + ((case.hidden, case.width),))
        first[0].a, first[0].activation, down[0].a, down[0].d.type = a, Activation.SWIGLU, a, case.type
        for desc, args in (first, down) if case.packs_int4 else ():
            self._pack_int4(desc, args)
        tokens = self._normal(case.tokens, case.hidden)
        first[1].a.data = self._hold(tokens.to(torch.float8_e4m3fn if case.has_fp8_tokens else _DTYPES[case.type]))
        if case.has_fp8_tokens:
            self._scale_tokens(*first)
        self.d = torch.zeros(case.tokens, case.hidden, dtype=_DTYPES[case.type], device=device)
        down[1].d = self.d.data_ptr()

        named = 2 * case.experts if case.has_map else case.experts
        desc = binding.MoeDesc(
            top_k=case.top_k,
            mapped_experts=named * case.has_map,
            ids_are_64_bit=case.has_map,
            weights_on_input=case.weights_on_input,
            slice_tokens=case.slice_tokens,
        )
        ids = torch.randint(-1, named + 1, (case.tokens, case.top_k), generator=self._generator)
        args = binding.MoeArgs(
            ids=self._hold(ids if case.has_map else ids.int()),
            weights=self._hold(self._normal(case.tokens, case.top_k).sigmoid()),
            expert_map=self._hold(torch.arange(named - 2, -2, -1, dtype=torch.int32)),
        )
        products = [first, down, up] if case.has_up else [first, down]
        self.desc = b"".join(map(bytes, [desc, *(each[0] for each in products)]))
        self._args = [args, *(each[1] for each in products)]

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def _hold(self, tensor):
        self.inputs.append(tensor.to(self._device))
        return self.inputs[-1].data_ptr()

    def _product(self, n, k):
        case, values = self.case, self._normal(self.case.experts, n, k) * k**-0.5
        is_fp8 = case.block or case.has_fp8_weights
        b, dtype = (Type.E4M3, torch.float8_e4m3fn) if is_fp8 else (case.type, _DTYPES[case.type])
        desc = binding.GemmDesc(m=case.tokens, n=n, k=k, groups=case.experts, sm_limit=case.sm_limit)
        desc.b.type = b
        return desc, binding.GemmArgs(b=binding.OperandArgs(data=self._hold(values.to(dtype))))

    def _scale_tokens(self, desc, args):
        desc.a.type, desc.a.cast_type, desc.a.cast_rule = Type.E4M3, Type.NONE, ScaleRule.GIVEN
        desc.a.scales.row_stride, desc.a.scales.k_stride = 1, desc.m
        args.a.scales = self._hold(self._normal(-(-desc.k // (self.case.block[1] or desc.k)), desc.m).exp())

    def _pack_int4(self, desc, args):
        rows, cpu = desc.groups * desc.n, binding.query_device("cpu")
        codes = torch.randint(256, (rows, desc.k // 2), dtype=torch.uint8, generator=self._generator)
        scales = (self._normal(rows, desc.k // 32) * desc.k**-0.5 / 4).bfloat16()
        desc.b.type, desc.b.scales = Type.I4, binding.Scales(type=Type.BF16, block_rows=1, block_k=32)
        desc.grouping = binding.Grouping.OFFSETS
        info = binding.query_packing(desc)
        desc.b_packing = info.packing
        packed, changed = torch.zeros(info.packed_bytes, dtype=torch.uint8), torch.zeros(1, dtype=torch.int32)
        buffers = binding.PackArgs(
            data=codes.data_ptr(), scales=scales.data_ptr(), packed=packed.data_ptr(), changed=changed.data_ptr()
        )
        binding.raise_for(binding.library().smm_pack(*map(ctypes.byref, (desc, cpu, buffers)), None))
        assert not changed.item()
        desc.grouping, args.b.data = binding.Grouping.DENSE, self._hold(packed)

    def workspace_for(self, device, kernel=None):
        """An uninitialised workspace, beside the other buffers, of the size that a plan for `device` needs."""
        with binding.layer_plan(self.desc, binding.query_device(device), kernel) as plan:
            size = binding.library().smm_plan_workspace_bytes(plan)
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def args(self, workspace):
        self._args[0].workspace, self._args[0].workspace_bytes = workspace.data_ptr(), workspace.nbytes
        return b"".join(map(bytes, self._args))

    def run(self):
        workspace = self.workspace_for(self._device).fill_(0xFF)
        binding.run_layer(self.desc, binding.query_device(self._device), self.args(workspace))
        return self.d.cpu().clone()

    def assert_near(self, contents, expected):
        """Devices differ in their last bits, and so now and then by a step of FP8 in a hidden value."""
        found = torch.frombuffer(bytearray(contents), dtype=expected.dtype).view_as(expected).double()
        step = 2**-3 if self.case.block else 2**-6
        assert ((found - expected).norm(dim=-1) <= step * expected.double().norm(dim=-1)).all(), self.case


def contents_of(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
