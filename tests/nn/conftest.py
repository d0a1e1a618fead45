import pytest
import torch


@pytest.fixture(autouse=True)
def _inference_on_the_same_data():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
