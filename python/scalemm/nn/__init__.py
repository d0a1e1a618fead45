"""Quantised PyTorch layers for inference, and the checkpoints that hold them."""

from scalemm.nn._checkpoints.checkpoint import Checkpoint as Checkpoint
from scalemm.nn._checkpoints.families import family_of as family_of
from scalemm.nn._checkpoints.families.family import Family as Family
from scalemm.nn._checkpoints.families.family import Scheme as Scheme
from scalemm.nn._checkpoints.loading import load_checkpoint as load_checkpoint
from scalemm.nn._checkpoints.saving import save_checkpoint as save_checkpoint
from scalemm.nn._experts import Experts as Experts
from scalemm.nn._layers import GroupedLinear as GroupedLinear
from scalemm.nn._layers import Linear as Linear
from scalemm.nn._parallel import ColumnParallelLinear as ColumnParallelLinear
from scalemm.nn._parallel import ParallelExperts as ParallelExperts
from scalemm.nn._parallel import RowParallelLinear as RowParallelLinear
from scalemm.nn._plain import Plain as Plain
from scalemm.nn._plain import join_rows as join_rows
from scalemm.nn._plain import stack_matrices as stack_matrices
from scalemm.nn._quantizing import quantize_model as quantize_model
from scalemm.nn._stepwise import StepwiseQuantizer as StepwiseQuantizer
from scalemm.nn._uploading import upload as upload
