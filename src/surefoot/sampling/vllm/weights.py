"""Writes the policy as files for vLLM, a part at a time, so that no worker holds all of a sharded model."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from surefoot.models import adapter_files
from surefoot.models.model import Model
from surefoot.models.save import as_stored
from surefoot.parallel.shard import whole
from surefoot.sampling.vllm.client import HEAD_COLUMNS, Update

PART_BYTES = 2**29


def write_update(model: Model, instead: Mapping[str, Tensor], base: str, version: str, folder: Path | None) -> Update:
    """All workers call this together. Those with no `folder` only give their shards."""
    network, parts, head_sum = model.network, [], 0.0
    weights = {**(model.trained_weights() if model.adapter else network.weights), **instead}
    head = _head_name(model)
    part: dict[str, Tensor] = {}
    for count, (name, weight) in enumerate(weights.items(), 1):
        full = whole(weight, network.placement.dtype)
        if folder is None:
            continue
        part[name.removeprefix("lm.")] = full.cpu().contiguous()
        if name == head:
            head_sum = full[:, :HEAD_COLUMNS].double().sum().item()
        if not model.adapter and (count == len(weights) or sum(each.nbytes for each in part.values()) >= PART_BYTES):
            parts.append(folder / f"{count}.safetensors")
            save_file(as_stored(network.lm, part), parts[-1])
            part = {}
    if folder and model.adapter:
        adapter_files.save(network.lm, model.adapter, part, base, folder)
    return Update(version, tuple(parts), head_sum, (folder or Path()) if model.adapter else None)


def _head_name(model: Model) -> str:
    """A tied head is stored under the embedding's name."""
    lm = model.network.lm
    layers = (lm.get_output_embeddings(), lm.get_input_embeddings())
    names = (f"lm.{name}.weight" for layer in layers for name, module in lm.named_modules() if module is layer)
    return next(name for name in names if name in model.network.weights)
