"""Reads and writes the weight files of a whole model."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from surefoot.models.base_files import read_json, write_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SMALL_BYTES = 2**31


def files_in(folder: Path) -> list[Path]:
    """Returns the weight files that transformers would load, with their index last if they have one."""
    for single in (SINGLE, "pytorch_model.bin"):
        if (folder / single).is_file():
            return [folder / single]
        index = folder / f"{single}.index.json"
        if index.is_file():
            names = sorted(set(read_json(index)["weight_map"].values()))
            return [*(folder / name for name in names), index]
    return []


def mapped_tensors(folder: Path) -> dict[str, Tensor]:
    """Returns the folder's tensors, memory-mapped. It has none if its files cannot be read in that way."""
    with suppress(FileNotFoundError, SafetensorError, pickle.UnpicklingError, RuntimeError):
        tensors: dict[str, Tensor] = {}
        for file in files_in(folder):
            if file.suffix == ".safetensors":
                tensors |= load_file(file)
            elif file.suffix == ".bin":
                tensors |= torch.load(file, "cpu", weights_only=True, mmap=True)
        return tensors
    return {}


def write_part(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Writes one shard of a model's weights. Call `join_parts` after the last one."""
    folder.mkdir(parents=True, exist_ok=True)
    number = len(list(folder.glob("model-part-*")))
    save_file(dict(tensors), folder / f"model-part-{number:05}.safetensors", {"format": "pt"})


def add_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Adds tensors to the safetensors files that transformers has saved. A small model stays in one file."""
    # They may share memory, which safetensors refuses.
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    single = folder / SINGLE
    if single.is_file() and single.stat().st_size < _SMALL_BYTES:
        write_part(load_file(single) | copies, folder)
        single.unlink()
    else:
        write_part(copies, folder)


def join_parts(folder: Path) -> None:
    """Renames a folder's safetensors files as the numbered shards of one model, and writes their index."""
    parts = sorted(folder.glob("model*.safetensors"))
    if len(parts) == 1:
        parts[0].rename(folder / SINGLE)
        return
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, part in enumerate(parts, 1):
        shard = part.rename(folder / f"model-{number:05}-of-{len(parts):05}.safetensors")
        tensors = load_file(shard)
        weight_map |= dict.fromkeys(tensors, shard.name)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
