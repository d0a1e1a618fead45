"""A case with its buffers: run it, and check all that it wrote and did not write."""

import os

import torch

from support import binding, gpu, oracle, packing
from support.binding import GlobalScale, Grouping, ScaleRule, Type
from support.case import K_GROUPINGS
from support.checker import (
    ELEMENTS_SHOWN,
    FP8_TENSOR_CORE_TOLERANCE,
    SUM_TOLERANCE,
    Expected,
    expected_product,
    explain,
    find_wrong,
)
from support.data import Source
from support.formats import DTYPES, decode, encode
from support.groups import rows_reached, segments_of
from support.storage import Array, pad_rows_per_group, shuffle_rows, store, store_scales

FAILURES_SHOWN = 3


def _address(array):
    return None if array is None else array.address


def _fill_unused(codes, unused, padding):
    return codes.masked_fill(unused, int.from_bytes([padding] * codes.itemsize, signed=codes.dtype.is_signed))


class Input:
    """A or B. `codes` and `scale_codes` are in logical order; after changing them, call Problem.store()."""

    def __init__(self, format_, shape, groups, source):
        self.format = format_
        self.codes = source.elements(shape, format_.type)
        self.scale_codes = self.global_scale = self.data = self.scales = self.packed = None
        if format_.passes_scales:
            self.scale_codes = source.scales(format_.scale_shape(shape), format_.scale_type)
        self.zero_point_codes = self.zero_points = None
        if format_.zero_points:
            self.zero_point_codes = source.zero_points(format_.scale_shape(shape), format_.type)
        if format_.computes_global_scale:
            found = oracle.find_global_scale(decode(self.codes, format_.type).float(), format_)
            self.global_scale = store(encode(found, Type.F32), Type.F32)
        elif format_.global_scale != GlobalScale.NONE:
            count = groups if format_.global_scale_per_group else 1
            self.global_scale = store(source.scales((count, 1, 1), Type.F32), Type.F32)

    def store(self, case, segments, unused):
        format_, codes, scale_codes = self.format, self.codes, self.scale_codes
        # A scale that the cast finds for a block of rows, or for all of K, depends on the whole block.
        if unused is not None and format_.cast_rule == ScaleRule.GIVEN:
            codes = _fill_unused(codes, unused, case.padding)
            if scale_codes is not None:
                used_blocks = oracle.block_maxima((~unused).expand(codes.shape).to(torch.uint8), format_)
                scale_codes = _fill_unused(scale_codes, used_blocks == 0, case.padding)
        if format_.shuffled:
            codes = shuffle_rows(codes)
        if case.grouping == Grouping.K_PACKED:
            parts = [*(segment.k for segment in segments), slice(segments[-1].k.stop if segments else 0, None)]
            codes = torch.cat([codes[:, :, part].flatten() for part in parts]).view(codes.shape)
        self.data = store(codes, format_.type, format_.layout, case.padding)
        if format_.zero_points:
            self.zero_points = store(self.zero_point_codes, Type.I8, format_.zero_points, case.padding)
        if scale_codes is not None:
            if format_.shuffled and format_.block_rows == 1:
                scale_codes = shuffle_rows(scale_codes)
            if format_.scale_layout == "128x4_per_group":
                scale_codes = pad_rows_per_group(scale_codes, segments, case.groups, case.padding)
            self.scales = store_scales(scale_codes, format_.scale_type, format_.scale_layout, case.padding)
        if format_.prepacked:
            self.packed = packing.pack(case.descriptor(), self)

    def args(self):
        global_scale = None if self.format.computes_global_scale else _address(self.global_scale)
        if self.format.prepacked:
            return binding.OperandArgs(data=self.packed.address, global_scale=global_scale)
        return binding.OperandArgs(data=self.data.address, scales=_address(self.scales), global_scale=global_scale)

    def _global_values(self):
        return None if self.global_scale is None else decode(self.global_scale.codes, Type.F32)

    def values(self):
        return oracle.dequantize(
            self.codes, self.scale_codes, self._global_values(), self.format, self.zero_point_codes
        )

    def global_factor(self):
        values = self._global_values()
        return 1 / values if self.format.global_scale == GlobalScale.DIVIDES else values


class Problem:
    """Random inputs for a case. The same seed gives the same values whatever the layouts.

    With `planned_for`, the plan is for that device, and the buffers have to be copied there to run it.
    """

    def __init__(self, case, device, planned_for=None):
        self.planned_for = planned_for or device
        if self.planned_for != "cpu" and case.kernel is None:
            case = case.but(kernel=os.environ.get("SCALEMM_TEST_GPU_KERNEL"))
        self.case, self.device = case, device
        self.plan = case.plan(binding.query_device(self.planned_for))
        source = Source(case.data, case.seed, device)
        self.a = Input(case.a, case.a_shape, case.groups, source)
        self.b = Input(case.b, case.b_shape, case.groups, source)
        self.alpha = self.bias = self.c = self.c_codes = self.output_scale = self.d_scales = None
        if case.alpha:
            self.alpha = store(source.scales(case.spread_shape(case.alpha), case.alpha.type), case.alpha.type)
        if case.bias:
            self.bias = store(source.elements(case.spread_shape(case.bias), case.bias.type), case.bias.type)
        if case.c_type != Type.NONE:
            self.c_codes = source.elements(case.c_shape, case.c_type)
        if case.output_scale is not None:
            value = torch.full((1, 1, 1), float(case.output_scale), device=device)
            self.output_scale = store(encode(value, Type.F32), Type.F32)
        self.counts = torch.tensor(case.counts, dtype=torch.int32, device=device)
        self.d = Array(case.d_shape, case.d_type, case.d_layout, device)
        if case.d_rule:
            self.d_scales = Array(case.d_format.scale_shape(case.d_shape), Type.F32, case.d_scale_layout, device)
        self.workspace = self._new_workspace()
        self.store()

    def __str__(self):
        return f"{self.case!r}\n{self.plan}"

    def _group_of_rows(self):
        """For each row of D, its group or -1."""
        groups = torch.full(self.case.d_shape[:2], -1)
        for group, rows, _ in segments_of(self.case):
            groups[min(group, len(groups) - 1), rows] = group
        return groups.to(self.device, non_blocking=True)

    def store(self):
        """Lays the inputs out in new buffers, with padding in every part that no group uses."""
        case, segments = self.case, segments_of(self.case)
        unused_a = unused_b = None
        if case.grouping in K_GROUPINGS:
            unused_a = unused_b = torch.arange(case.k, device=self.device) >= (segments[-1].k.stop if segments else 0)
        elif case.grouping not in (Grouping.DENSE, Grouping.BATCHED):
            unused_a = self._group_of_rows()[:, :, None] < 0
        self.a.store(case, segments, unused_a)
        self.b.store(case, segments, unused_b)
        if self.c_codes is not None:
            self.c = self.d if case.c_layout == "in_place" else store(self.c_codes, case.c_type, case.c_layout)
        self.clear_output()

    def replan(self, desc):
        """Takes a descriptor that a Case cannot express, for the same buffers."""
        self.plan = binding.Plan(desc, binding.query_device(self.planned_for))
        if self.plan.info.workspace_bytes > self.workspace.bytes:
            self.workspace = self._new_workspace()
        return self

    def _new_workspace(self):
        return Array((1, 1, self.plan.info.workspace_bytes), Type.E8M0, "packed", self.device)

    def clear_output(self):
        for array in self.outputs():
            array.memory.fill_(0xFF)
        if self.c is self.d:
            self.d.write(self.c_codes)
        self._before = [array.memory.clone() for array in self.outputs()]

    def args(self):
        names = "alpha", "bias", "c", "output_scale", "d", "d_scales"
        optional = {name: _address(getattr(self, name)) for name in names}
        return binding.GemmArgs(
            a=self.a.args(),
            b=self.b.args(),
            b_zero_points=_address(self.b.zero_points),
            counts=self.counts.data_ptr(),
            workspace=self.workspace.address,
            workspace_bytes=self.workspace.bytes,
            **optional,
        )

    def inputs(self):
        """Each Array that a run only reads."""
        operands = [array for each in (self.a, self.b) for array in (each.data, each.scales, each.global_scale)]
        arrays = [*operands, self.b.packed, self.b.zero_points, self.alpha, self.bias, self.c, self.output_scale]
        return [array for array in arrays if array is not None and array is not self.d]

    def outputs(self):
        return [array for array in (self.d, self.d_scales) if array is not None]

    def launch(self):
        """Queues the product on the current stream."""
        self.plan.run(self.args(), gpu.current_stream(self.device))

    def wait(self):
        if self.device != "cpu":
            gpu.synchronize(self)

    def run(self):
        self.launch()
        self.wait()
        return self

    @property
    def output(self):
        return self.d.codes.view(DTYPES[self.case.d_type])

    @property
    def tolerance(self):
        return FP8_TENSOR_CORE_TOLERANCE if self.plan.kernel_info.sums_in_fp8_tensor_cores else SUM_TOLERANCE

    def _expected_product(self):
        a, b = self.a.values(), self.b.values()
        if self.case.grouping in (Grouping.DENSE, Grouping.BATCHED, Grouping.MASKED):
            return expected_product(a, b, self.tolerance)
        value, error = a.new_zeros((2, *self.case.c_shape))
        for group, rows, k in segments_of(self.case):
            place = min(group, len(value) - 1), rows
            value[place], error[place] = expected_product(
                a[0, rows, k], b[min(group, len(b) - 1), :, k], self.tolerance
            )
        return Expected(value, error)

    def expected(self):
        """What D should hold, and which of its rows are to be written."""
        case, groups = self.case, self._group_of_rows()

        def by_row(values):
            rows = torch.arange(case.m, device=self.device)
            return values.expand(case.groups, case.m, -1)[groups.clamp_min(0), rows]

        factors = [
            self.a.global_factor(),
            self.b.global_factor(),
            self.alpha and decode(self.alpha.codes, self.alpha.type),
        ]
        alpha = None
        for factor in (by_row(factor) for factor in factors if factor is not None):
            alpha = factor if alpha is None else alpha * factor
        addends = [by_row(decode(self.bias.codes, self.bias.type))] if self.bias else []
        addends += [decode(self.c_codes, case.c_type)] if self.c else []
        output_scale = self.output_scale and decode(self.output_scale.codes, Type.F32)
        expected = oracle.apply_epilogue(
            self._expected_product(), alpha, addends, case.activation, output_scale, case.gate_limit
        )
        computed = groups[:, :, None] >= 0
        if case.zero_unused_rows:
            written = torch.zeros_like(computed)
            for rows in rows_reached(case):
                written[:, rows] = True
            return Expected(*(part * computed for part in expected)), written
        return expected, computed

    def _faults_in_values(self, expected, written):
        if self.d_scales is None:
            wrong = find_wrong(self.output, expected, self.case.is_exact) & written
            return [explain(self.output, expected, wrong)] if wrong.any() else []
        format_, scales = self.case.d_format, decode(self.d_scales.codes, Type.F32)
        wrong = oracle.find_wrong_scales(scales, expected, format_, self.case.d_rule) & written
        if wrong.any():
            places = wrong.nonzero()[:ELEMENTS_SHOWN].tolist()
            return [
                f"{int(wrong.sum())} of D's scales are wrong: {scales[wrong][:ELEMENTS_SHOWN].tolist()} at {places}"
            ]
        scales = oracle.spread_scales(scales, format_, self.case.d_shape)
        expected = Expected(expected.value / scales, expected.error / scales)
        wrong = find_wrong(self.output, expected) & written
        return [explain(self.output, expected, wrong)] if wrong.any() else []

    def _stray_writes(self, written):
        for name, array, before in zip(("D", "D's scales"), self.outputs(), self._before, strict=False):
            after = array.memory.clone()
            view = array.view_of(after)
            view.copy_(torch.where(written, array.view_of(before), view))
            if not torch.equal(after, before):
                offsets = (((after != before).nonzero()[:, 0] - array.start) // array.dtype.itemsize).unique().tolist()
                yield (
                    f"{len(offsets)} elements outside the result were written, at offsets {offsets[:8]} to "
                    f"{offsets[-1]} from {name}, whose shape is {array.shape} and strides are {array.strides}"
                )
        if (self.workspace.guards() != 0xFF).any():
            yield "bytes outside the workspace were written"

    def check(self):
        expected, written = self.expected()
        if reports := [*self._faults_in_values(expected, written), *self._stray_writes(written)]:
            raise AssertionError("\n".join([str(self), *reports]))
        return self


def check(case, device):
    return Problem(case, device).run().check()


def check_all(cases, device, check=check):
    """Checks many cases, and reports the first few that fail: together they say more than one does."""
    failures, count = [], 0
    for count, case in enumerate(cases, 1):
        try:
            check(case, device)
        except AssertionError as error:
            failures.append(f"case {count}: {error}")
        except binding.LibraryError as error:
            failures.append(f"case {count}: {case!r}\n{error!r}")
        if len(failures) == FAILURES_SHOWN:
            break
    assert count, "there are no cases"
    if failures:
        raise AssertionError("\n\n".join([f"{len(failures)} of the first {count} cases failed", *failures]))
