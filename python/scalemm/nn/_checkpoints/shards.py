"""Writing tensors into safetensors files, of which no more than one is ever held in memory."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from scalemm.nn._checkpoints.families.family import Config
from scalemm.nn._checkpoints.files import INDEX, NOTES, SCALES_SUFFIX, WEIGHTS, Notes

DEFAULT_SHARD_SIZE = "5GB"
_MAX_TENSORS = 100_000
"""This keeps a file's header, with its notes, under the 100 MB that safetensors allows."""


def size_in_bytes(size: int | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    count = found and int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " "))
    if not count:
        raise ValueError(f"max_shard_size is {size!r} but must be a count of bytes, or a size such as '5GB'")
    return count


def write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


class Shards:
    """A tensor that is larger than `max_size` gets a file to itself. Notes and scales go with the last tensor."""

    def __init__(self, folder: Path, max_size: int) -> None:
        self._folder, self._max_size = folder, max_size
        self._numbers: dict[str, int] = {}
        self._count = self.total_size = 0
        self.on_written: Callable[[Path], object] = lambda file: None
        self._start()

    def _start(self) -> None:
        self.notes: Notes = defaultdict(dict)
        self._tensors: dict[str, Tensor] = {}
        self._scales: dict[str, Tensor] = {}
        self._size = 0
        self._ends: dict[int, int] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, and so has no values to save")
        if name in self._numbers:
            raise ValueError(f"two tensors would be saved as {name}")
        if self._tensors and (self._size + tensor.nbytes > self._max_size or len(self._tensors) >= _MAX_TENSORS):
            self.end_file()
        self._tensors[name], self._numbers[name] = self._ready(tensor), self._count
        self._size += tensor.nbytes
        self.total_size += tensor.nbytes

    def add_scales(self, name: str, tensor: Tensor) -> None:
        self._scales[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        self._size += tensor.nbytes

    def _ready(self, tensor: Tensor) -> Tensor:
        """safetensors wants tensors that are contiguous and do not overlap. Most need no copy to be so."""
        if tensor.itemsize == 1 and tensor.is_floating_point():  # PyTorch cannot copy each of these on every device.
            return self._ready(tensor.view(torch.uint8)).view(tensor.dtype)
        storage = tensor.untyped_storage().data_ptr()
        if tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr() >= self._ends.get(storage, 0):
            self._ends[storage] = tensor.data_ptr() + tensor.nbytes
            return tensor.detach()
        return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    def end_file(self) -> None:
        if not self._tensors:
            return
        path, notes = self._folder / f"{self._count}.part", {topic: each for topic, each in self.notes.items() if each}
        metadata = {"format": "pt"} | ({NOTES: json.dumps(notes)} if notes else {})
        for file, tensors in ((path, self._tensors), (path.with_suffix(SCALES_SUFFIX), self._scales)):
            if tensors:
                file.touch()
                mode = file.stat().st_mode
                try:
                    save_file(tensors, file, metadata if file == path else None)
                except SafetensorError as error:
                    raise OSError(f"cannot write {self._folder / WEIGHTS}: {error}") from error
                file.chmod(mode)  # safetensors ignores the umask.
                self.on_written(file)
        self._count += 1
        self._start()

    def close(self) -> None:
        """Gives the files their names, which hold their count."""
        self.end_file()
        names = [f"model-{number + 1:05}-of-{self._count:05}.safetensors" for number in range(self._count)]
        for number, name in enumerate(names if self._count > 1 else [WEIGHTS]):
            (self._folder / f"{number}.part").rename(self._folder / name)
            if (scales := self._folder / f"{number}{SCALES_SUFFIX}").exists():
                scales.rename((self._folder / name).with_suffix(SCALES_SUFFIX))
        if self._count > 1:
            weight_map = {name: names[number] for name, number in sorted(self._numbers.items())}
            write_json(self._folder / INDEX, {"metadata": {"total_size": self.total_size}, "weight_map": weight_map})
