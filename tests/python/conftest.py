import pytest
import torch
from support.hopper_layouts import packs  # noqa: F401 - a fixture.


@pytest.fixture(autouse=True)
def _same_random_data():
    torch.manual_seed(0)
