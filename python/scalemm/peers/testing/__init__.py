"""FlashInfer's test utilities. They need PyTorch."""

from scalemm.peers.testing import utils as utils
from scalemm.peers.testing.utils import *
