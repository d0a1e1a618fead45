import pytest
import torch
from support.hopper_layouts import packs  # noqa: F401 - a fixture.


@pytest.fixture(autouse=True)
def _inference_on_the_same_data():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
