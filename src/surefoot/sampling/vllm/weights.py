"""Writes the policy as files for vLLM, a part at a time, so that no worker holds all of a sharded model."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from surefoot.errors import InputError
from surefoot.internals import as_stored
from surefoot.models.lora import adapter_files
from surefoot.models.model import Model
from surefoot.parallel.shard import full_tensor
from surefoot.sampling.vllm.client import HEAD_COLUMNS, WeightUpdate
from surefoot.sampling.vllm.protocol import masked_ids

PART_BYTES = 2**29
_TAKE_FUSED_ADAPTERS = ("gpt_oss", "qwen3_vl_moe", "qwen3_5_moe")
"""The model families whose fused expert LoRA vLLM loads. For others it expects an adapter per expert."""


def check_adapter(model: Model) -> None:
    """Refuses a LoRA adapter that vLLM would refuse at the first weight update."""
    lm = model.backbone.lm
    if not model.adapter or lm.config.model_type.startswith(_TAKE_FUSED_ADAPTERS):
        return
    if lm.peft_config[model.adapter].target_parameters:
        raise InputError(
            "vLLM cannot load LoRA on this model's fused experts or its router. Adapt only the attention, as in "
            "lora.targets=[q_proj,k_proj,v_proj,o_proj], or set rollout.engine=native."
        )


def write_update(
    model: Model, weight_overrides: Mapping[str, Tensor], base: str, version: str, folder: Path | None
) -> WeightUpdate:
    """Writes the weights for vLLM. All workers call this together, and those with no `folder` only send shards."""
    backbone = model.backbone
    current = model.trained_weights() if model.adapter else backbone.weights
    weights = {**current, **weight_overrides}
    head_name = _head_name(model)
    head_sum = 0.0
    files = []
    unwritten: dict[str, Tensor] = {}
    for count, (name, weight) in enumerate(weights.items(), 1):
        full = full_tensor(weight, backbone.placement.dtype)
        if folder is None:
            continue
        unwritten[name.removeprefix("lm.")] = full.cpu().contiguous()
        if name == head_name:
            head_sum = full[:, :HEAD_COLUMNS].double().sum().item()
        if model.adapter:
            continue  # An adapter is written as one file.
        unwritten_bytes = sum(tensor.nbytes for tensor in unwritten.values())
        if count == len(weights) or unwritten_bytes >= PART_BYTES:
            file = folder / f"{count}.safetensors"
            save_file(as_stored(backbone.lm, unwritten), file)
            files.append(file)
            unwritten = {}

    adapter_folder = None
    if model.adapter:
        adapter_folder = folder or Path()
        if folder:
            adapter_files.save(backbone.lm, model.adapter, unwritten, base, folder)
    return WeightUpdate(version, tuple(files), head_sum, adapter_folder, masked_ids(model))


def _head_name(model: Model) -> str:
    """Returns the name of the LM head's weight, which is the embedding's name if the two are tied."""
    lm = model.backbone.lm
    names = []
    for layer in (lm.get_output_embeddings(), lm.get_input_embeddings()):
        for name, module in lm.named_modules():
            if module is layer:
                names.append(f"lm.{name}.weight")
    return next(name for name in names if name in model.backbone.weights)
