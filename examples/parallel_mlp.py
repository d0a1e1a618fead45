"""Cuts a quantised SwiGLU MLP across ranks, and compares it with the whole one.

torchrun --nproc-per-node 2 examples/parallel_mlp.py

It uses a GPU for each rank where there are enough of them, and otherwise the CPU.
"""

import os
import sys

import torch
import torch.distributed as dist

from scalemm import nn

HIDDEN, INNER = 512, 2048


def main() -> None:
    if not dist.is_torchelastic_launched():
        sys.exit("start this with torchrun")
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    torch.manual_seed(0)  # Every rank must start from the same layers and input.
    gate_up = nn.Linear.from_float(torch.randn(2 * INNER, HIDDEN), "nvfp4", activation="swiglu")
    down = nn.Linear.from_float(torch.randn(HIDDEN, INNER), "nvfp4")
    x = torch.randn(16, HIDDEN, dtype=torch.bfloat16)

    mlp = torch.nn.Sequential(nn.ColumnParallelLinear(gate_up), nn.RowParallelLinear(down)).to(device)
    sharded, whole = mlp(x.to(device)).cpu().float(), down(gate_up(x)).float()
    print(f"rank {dist.get_rank()} on {device}: {(sharded - whole).norm() / whole.norm():.1e} from the whole MLP")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
