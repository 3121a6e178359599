"""Finds saved weights, and reads named tensors from their files without an engine."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from shoal import _native

Readers = dict[str, Callable[[], torch.Tensor]]  # By name. Nothing is read until one is called.


def latest_tag(saves: Path) -> str | None:
    latest = saves / "latest"
    return latest.read_text(encoding="utf-8-sig").strip() if latest.is_file() else None


def weight_files(folder: Path) -> list[Path]:
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        if files := sorted(folder.glob(pattern)):
            return files
    raise _native.InputError(
        f"{folder} has no model*.safetensors or pytorch_model*.bin; name a model's folder"
    )


def open_files(files: Iterable[Path]) -> Readers:
    readers: Readers = {}
    for path in files:
        if path.suffix == ".safetensors":
            file = _native.SafetensorsFile(path)
            readers |= {name: functools.partial(file.read, name) for name in file.names()}
        else:
            stored = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            readers |= {name: tensor.clone for name, tensor in stored.items()}
    return readers
