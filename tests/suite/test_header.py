"""The Python layer repeats some of the header's enums, because it must load without a C parser."""

import pytest
from support import binding

from scalemm import _forms


def values_of(enum):
    return {member.name: member.value for member in enum}


@pytest.mark.parametrize(
    "name", ["Type", "ScaleLayout", "RowOrder", "GlobalScale", "ScaleRule", "Grouping", "Activation"]
)
def test_python_numbers_its_enums_as_the_header_does(name):
    assert values_of(getattr(_forms, name)).items() <= values_of(getattr(binding, name)).items()
