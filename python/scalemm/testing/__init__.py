"""FlashInfer's test utilities. They need PyTorch."""

from scalemm.testing import utils as utils
from scalemm.testing.utils import *  # noqa: F403
