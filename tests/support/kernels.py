"""The kernels of the table, and cases that force each."""

import pytest

from support import binding
from support.binding import DeviceKind
from support.families import FAMILIES, case_of
from support.problem import check, check_all


class Kernel:
    def __init__(self, info):
        self.name = info.name.decode()
        self.device = DeviceKind(info.device_kind).name.lower()
        # A kernel without tiles still needs shapes of some size.
        self.m, self.n, self.k = max(info.tile_m, 8), max(info.tile_n, 16), max(info.tile_k, 32)

    def accepts(self, case):
        try:
            plan = case.plan(binding.query_device(self.device))
        except binding.UnsupportedError:
            return False
        assert plan.kernel == self.name, f"{case!r} planned {plan.kernel}"
        return True

    def case(self, family, m, n, k, settings="", **options):
        return case_of(family, m, n, k, kernel=self.name + settings, **options)

    def one_each(self, *makers):
        """A case from each maker, a function of the family. The families take turns, and skip what is refused."""
        families = list(FAMILIES)
        cases = []
        for seed, make in enumerate(makers):
            family = next((family for family in families if self.accepts(make(family))), None)
            if family:
                cases.append(make(family).but(seed=seed))
                families.append(families.pop(families.index(family)))
        return cases

    def shaped(self, m, n, k, **options):
        return lambda family: self.case(family, m, n, k, **options)

    def check(self, cases, check=check):
        if not cases:
            pytest.skip(f"{self.name} takes none of these cases on this device")
        check_all(cases, self.device, check)


def each_of(kernels):
    return pytest.mark.parametrize(
        "kernel",
        [pytest.param(each, id=each.name, marks=[pytest.mark.gpu] * (each.device == "cuda")) for each in kernels],
    )


_TABLE = [Kernel(info) for info in binding.kernel_table()]
GATHERING = [each for each in _TABLE if "_gathering_" in each.name]
"""Only a layer of experts launches these."""
QUANTIZING = [each for each in _TABLE if "_quantizing_" in each.name]
"""These take only products whose result has scales."""
KERNELS = [each for each in _TABLE if each not in GATHERING + QUANTIZING]
each_kernel = each_of(KERNELS)
