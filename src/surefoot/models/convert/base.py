"""What a converter returns, and the rewriting of weight files, one at a time."""

import json
import pickle
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

NamedTensors = Iterable[tuple[str, Tensor]]


class Unmappable(Exception):
    """The checkpoint cannot be converted. The message is the reason, which follows "... cannot be mapped:"."""


@dataclass
class Conversion:
    config: Any
    tokenizer: Any
    tensors: Callable[[str, Tensor], NamedTensors]
    """Maps one original tensor to the named transformers tensors that it holds."""
    extras: Sequence[Any] = ()
    """Other objects to save with `save_pretrained`, such as an image processor."""
    files: Mapping[str, Any] = field(default_factory=dict)
    version: int = 1
    """The mapping's version. Raise it when the mapping changes, so that no older copy is taken from the cache."""


def renamed(name: str, rules: Mapping[str, str]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def split_attention(name: str, fused: str, parts: Sequence[Tensor]) -> NamedTensors:
    query, key, value = parts
    return [
        (name.replace(fused, "q_proj"), query),
        (name.replace(fused, "k_proj"), key),
        (name.replace(fused, "v_proj"), value),
    ]


def write_weights(files: Sequence[Path], tensors: Callable[[str, Tensor], NamedTensors], target: Path) -> None:
    weight_map: dict[str, str] = {}
    for number, file in enumerate(files, 1):
        try:
            if file.suffix == ".safetensors":
                original = load_file(file)
            else:
                original = torch.load(file, "cpu", weights_only=True, mmap=True)
        except (SafetensorError, pickle.UnpicklingError, RuntimeError):
            raise Unmappable(f"{file.name} is damaged, or holds more than tensors") from None
        mapped = {}
        for name, tensor in original.items():
            for new_name, part in tensors(name, tensor):
                mapped[new_name] = part.clone()
        shard = f"model-{number:05d}-of-{len(files):05d}.safetensors"
        save_file({name: tensor.contiguous() for name, tensor in mapped.items()}, target / shard, {"format": "pt"})
        weight_map |= dict.fromkeys(mapped, shard)
    (target / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
