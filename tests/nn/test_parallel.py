"""The parallel layers, on two gloo ranks started by torchrun."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from scalemm import nn

from .models import experts

ROOT = Path(__file__).resolve().parents[2]


def test_two_ranks_agree_with_one_process(device, tmp_path):
    """On a GPU both ranks share it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    paths = os.pathsep.join([str(ROOT / "python"), str(ROOT / "tests"), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*torchrun, "-m", "nn.two_ranks", device],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rank 0 of 2 agrees" in done.stdout and "rank 1 of 2 agrees" in done.stdout


def test_a_parallel_layer_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        nn.ParallelExperts(experts("cpu", "fp8"))
