"""Quantised PyTorch layers for inference, and the checkpoints that hold them."""

from scalemm.nn._checkpoint import Checkpoint as Checkpoint
from scalemm.nn._experts import Experts as Experts
from scalemm.nn._layers import GroupedLinear as GroupedLinear
from scalemm.nn._layers import Linear as Linear
from scalemm.nn._loading import load_checkpoint as load_checkpoint
from scalemm.nn._parallel import ColumnParallelLinear as ColumnParallelLinear
from scalemm.nn._parallel import ParallelExperts as ParallelExperts
from scalemm.nn._parallel import RowParallelLinear as RowParallelLinear
from scalemm.nn._quantizing import quantize_model as quantize_model
from scalemm.nn._saving import save_checkpoint as save_checkpoint
