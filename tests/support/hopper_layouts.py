"""Lets the Python package pack weights on any device, as it would for a Hopper card."""

import pytest
import torch

from scalemm import _prepacked


@pytest.fixture
def packs(device, monkeypatch):
    """The name of a device on which weights are really packed. A CPU multiplies them by unpacking."""
    if device == "cpu":
        monkeypatch.setattr(_prepacked, "assumed_capability", 90)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has packed layouts")
    return device
