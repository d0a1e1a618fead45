"""The forms' enums, which are copied by hand from the headers."""

import re

import pytest
from support import binding

from scalemm import _forms, _prepacked


@pytest.mark.parametrize(
    "name", ["Type", "ScaleLayout", "RowOrder", "GlobalScale", "ScaleRule", "Grouping", "Activation"]
)
def test_enums_agree_with_the_public_header(name):
    ours, header = ({kind.name: int(kind) for kind in getattr(module, name)} for module in (_forms, binding))
    assert ours.items() <= header.items()


@pytest.mark.parametrize(("name", "file", "prefix"), [("Axes", "tensor.h", "AXES"), ("ScaleOrder", "form.h", "SCALES")])
def test_enums_agree_with_the_binding(name, file, prefix):
    header = re.findall(rf"FFI_{prefix}_(\w+) = (\d+)", (binding.ROOT / "src/ffi" / file).read_text())
    assert {(kind.name, str(int(kind))) for kind in getattr(_forms, name)} <= set(header)


def test_the_steps_of_packing_agree_with_the_binding():
    source = re.findall(r"FFI_PACK_(\w+) = (\d+)", (binding.ROOT / "src/ffi/pack.c").read_text())
    assert [(step.name, str(int(step))) for step in _prepacked.PackStep] == source
