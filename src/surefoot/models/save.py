"""Writes a `Model` as a folder that transformers or PEFT loads."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.data.template import Template
from surefoot.errors import log
from surefoot.models import adapter_files
from surefoot.models.model import Model
from surefoot.models.processors import save_processor
from surefoot.models.spec import HEAD_FILE, ModelSpec
from surefoot.models.vision import has_tower
from surefoot.parallel.shard import full_tensor


def as_stored(lm: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights under the names and in the shapes that checkpoints have, which for some families are others."""
    from transformers.core_model_loading import revert_weight_conversion

    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(lm, tensors).items()}


def save_model(model: Model, weights: Mapping[str, Tensor], template: Template, spec: ModelSpec, target: Path) -> None:
    """`weights` stand in for the model's trained ones. All workers call this, and the first one writes."""
    world = model.backbone.placement.world
    if not model.adapter:
        weights = {**model.backbone.weights, **weights}
    tensors = {}
    for name, weight in weights.items():
        full = full_tensor(weight, torch.float32)
        if world.is_main:
            key = "score.weight" if name.startswith("heads.") else name.removeprefix("lm.")
            tensors[key] = full.cpu().contiguous()
    world.on_main(lambda: _write(model, tensors, template, spec, target))


def _write(model: Model, tensors: dict[str, Tensor], template: Template, spec: ModelSpec, target: Path) -> None:
    from safetensors.torch import save_file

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
