"""Shards, and saves that are stopped at every step."""

import errno
import itertools
import json
import os
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from scalemm import nn
from scalemm.nn._checkpoints import shards

from .folders import contents
from .models import experts, mlp, snapshot

STEPS = ("replace", "rename", "link", "symlink", "unlink", "mkdir", "rmdir")
ONE_FILE, SHARDS = "5GB", 12_000


def saved(folder, format, family, size):
    model = nn.quantize_model(mlp(), format, progress=False)
    nn.save_checkpoint(model, folder, family, max_shard_size=size)
    return snapshot(model)


def read(folder):
    return snapshot(nn.load_checkpoint(mlp(), folder, progress=False))


def before_each_step(monkeypatch, action):
    def watched(step):
        return lambda *args, **kwargs: (action(), step(*args, **kwargs))[1]

    for name in STEPS:
        monkeypatch.setattr(os, name, watched(getattr(os, name)))


@pytest.mark.parametrize(("old_size", "new_size"), itertools.product([ONE_FILE, SHARDS], repeat=2))
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(old_size, new_size, tmp_path, monkeypatch):
    """A kill leaves the folder as it is at that moment, so a copy of it stands for each."""
    folder, states, is_copying = tmp_path / "model", [], []
    old = saved(folder, "nvfp4", "modelopt", old_size)
    (folder / "tokenizer.json").write_text("{}")

    def copy():
        if not is_copying:
            is_copying.append(True)
            states.append(shutil.copytree(folder, tmp_path / str(len(states)), symlinks=True))
            is_copying.pop()

    with monkeypatch.context() as patch:
        before_each_step(patch, copy)
        new = saved(folder, "fp8_row", None, new_size)
    is_new = [[old, new].index(read(state)) for state in states]
    assert is_new == sorted(is_new) and set(is_new) == {0, 1}
    for state in states[::3]:
        assert saved(state, "mxfp4", None, ONE_FILE) == read(state)
        assert contents(state).keys() == {"config.json", "model.safetensors", "tokenizer.json"}
        assert not any(path.is_symlink() for path in state.iterdir())


def test_a_file_system_without_links(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "no links")

    saved(tmp_path, "nvfp4", "modelopt", SHARDS)
    monkeypatch.setattr(os, "link", refuse)
    assert saved(tmp_path, "fp8", None, ONE_FILE) == read(tmp_path)
    assert contents(tmp_path).keys() == {"config.json", "model.safetensors"}


def test_the_files_that_links_lead_to_are_left_alone(tmp_path):
    """As in the hub's cache."""
    saved(tmp_path / "blobs", "nvfp4", None, ONE_FILE)
    before, folder = contents(tmp_path / "blobs"), tmp_path / "snapshot"
    folder.mkdir()
    for name in before:
        (folder / name).symlink_to(Path("../blobs", name))
    assert saved(folder, "fp8", None, SHARDS) == read(folder)
    assert contents(tmp_path / "blobs") == before


def test_shards_keep_their_limit_and_only_one_is_held(device, tmp_path, monkeypatch):
    model, save_file, written = torch.nn.Sequential(*(experts(device, "nvfp4") for _ in range(3))), shards.save_file, []

    def save_and_watch(tensors, *rest):
        assert not any(tensor() is not None for tensor in written)
        written.extend(weakref.ref(tensor) for name, tensor in tensors.items() if name.endswith("_packed"))
        save_file(tensors, *rest)

    monkeypatch.setattr(shards, "save_file", save_and_watch)
    nn.save_checkpoint(model, tmp_path, max_shard_size="50 kB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    files = {path.name: load_file(path) for path in tmp_path.glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file, tensors in files.items() for name in tensors}
    sizes = [sum(tensor.nbytes for tensor in tensors.values()) for tensors in files.values()]
    assert max(sizes) <= 50_000 and sum(sizes) == index["metadata"]["total_size"]
    other = torch.nn.Sequential(*(experts(device, "mxfp4") for _ in range(3)))
    assert snapshot(nn.load_checkpoint(other, tmp_path, progress=False)) == snapshot(model)


@pytest.mark.parametrize("size", [0, -1, "five", "5XB"])
def test_a_bad_shard_size(size, tmp_path):
    with pytest.raises(ValueError, match="max_shard_size is"):
        saved(tmp_path / "model", "fp8", None, size)
    assert not contents(tmp_path)
