"""Writes a `Model` as a folder that transformers or PEFT loads."""

import copy
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from surefoot.data.template import Template
from surefoot.errors import log
from surefoot.models import adapter_files
from surefoot.models.model import Model
from surefoot.models.processors import save_processor
from surefoot.models.spec import HEAD_FILE, ModelSpec
from surefoot.models.vision import has_tower
from surefoot.parallel.shard import full_tensor

PART_BYTES = 2**31


def as_stored(lm: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights under the names and in the shapes that checkpoints have, which for some families are others."""
    from transformers.core_model_loading import revert_weight_conversion

    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(lm, tensors).items()}


def save_model(model: Model, weights: Mapping[str, Tensor], template: Template, spec: ModelSpec, target: Path) -> None:
    """`weights` stand in for the model's trained ones. All workers call this, and the first one writes."""
    world = model.backbone.placement.world
    if not model.adapter:
        weights = {**model.backbone.weights, **weights}
    # The first worker may not have room for a large sharded model, so all but its last part is written as it comes.
    is_in_parts = model.backbone.sharded and not model.adapter
    earlier_parts: list[dict[str, int]] = []
    tensors: dict[str, Tensor] = {}
    unwritten_bytes = 0

    def write_part() -> None:
        target.mkdir(parents=True, exist_ok=True)
        stored = as_stored(model.backbone.lm, tensors)
        save_file(stored, target / _part_name(len(earlier_parts)), {"format": "pt"})
        earlier_parts.append({name: tensor.nbytes for name, tensor in stored.items()})
        tensors.clear()

    def write() -> None:
        _write(model, tensors, template, spec, target)
        if earlier_parts:
            _write_index(earlier_parts, target)

    for name, weight in weights.items():
        is_head = name.startswith("heads.")  # Heads come last, and stay in the last part.
        if is_in_parts and unwritten_bytes >= PART_BYTES and not is_head:
            world.on_main(partial(_with_os_errors, write_part))
            unwritten_bytes = 0
        full = full_tensor(weight, torch.float32)
        unwritten_bytes += full.nbytes
        if world.is_main:
            tensors["score.weight" if is_head else name.removeprefix("lm.")] = full.cpu().contiguous()
    world.on_main(partial(_with_os_errors, write))


def _with_os_errors(write: Callable[[], None]) -> None:
    try:
        write()
    except SafetensorError as error:  # Its name for a full disk.
        raise OSError(str(error)) from None


def _part_name(index: int) -> str:
    return f"model-{index + 1:05}.safetensors"


def _write_index(earlier_parts: list[dict[str, int]], target: Path) -> None:
    """The last part is the file that transformers has just written. Each part is given by its tensors' bytes."""
    last_file = (target / "model.safetensors").rename(target / _part_name(len(earlier_parts)))
    last_part = {name: tensor.nbytes for name, tensor in load_file(last_file).items()}
    parts = [*earlier_parts, last_part]
    files = {name: _part_name(index) for index, part in enumerate(parts) for name in part}
    index = {"metadata": {"total_size": sum(sum(part.values()) for part in parts)}, "weight_map": files}
    (target / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write(model: Model, tensors: dict[str, Tensor], template: Template, spec: ModelSpec, target: Path) -> None:
    lm = model.backbone.lm
    vision = model.backbone.vision
    target.mkdir(parents=True, exist_ok=True)
    if has_tower(lm):
        save_processor(spec, vision.image_processor if vision else None, target)
    if model.head and lm.get_output_embeddings() is not None:  # It is no classifier, so it has no place for a head.
        save_file({"score.weight": tensors.pop("score.weight")}, target / HEAD_FILE)
    if model.adapter:
        adapter_files.save(lm, model.adapter, tensors, spec.base, target, portable=True, revision=spec.revision)
    else:
        buffers = dict(lm.named_buffers())
        stored = {name: buffers[name] for name in lm.state_dict() if name in buffers}
        drop_invalid_sampling_defaults(lm)
        lm.save_pretrained(target, state_dict=stored | tensors)
    if not model.head:
        added = save_generation_config(lm, template, target)
        if added and model.adapter:
            log.info(
                f"transformers and PEFT take an adapter's stop tokens from its base, which lacks {template.end}. Give "
                "`generate` the adapter folder's generation_config.json, or use `surefoot export --merge`."
            )
    template.tokenizer.save_pretrained(target)


def save_generation_config(lm: Any, template: Template, target: Path) -> bool:
    """So that `generate` stops where the sampler did. Returns whether the model's own lacked the end of a turn."""
    from transformers import GenerationConfig

    drop_invalid_sampling_defaults(lm)
    settings = copy.deepcopy(getattr(lm, "generation_config", None) or GenerationConfig())
    configured = settings.eos_token_id
    if isinstance(configured, int):
        configured = [configured]
    configured = list(configured or ())
    added = sorted(template.stop_ids(configured) - set(configured))
    if added:
        settings.eos_token_id = configured + added
    settings._from_model_config = False  # Or transformers may make it anew from config.json.
    settings.save_pretrained(target)
    return bool(template.end) and template.tokenizer.convert_tokens_to_ids(template.end) in added


def drop_invalid_sampling_defaults(lm: Any) -> None:
    """transformers loads, but refuses to save, settings such as a `top_k` without `do_sample`."""
    from transformers import GenerationConfig

    settings = getattr(lm, "generation_config", None) or GenerationConfig()
    try:
        settings.validate(strict=True)
    except ValueError:
        lm.generation_config = GenerationConfig(eos_token_id=settings.eos_token_id)
