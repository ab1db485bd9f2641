"""Gives vLLM the policy a part at a time, so that no worker holds all of a sharded model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from surefoot.internals import as_stored
from surefoot.models.lora import adapter_files
from surefoot.models.model import Model
from surefoot.parallel.shard import full_tensor
from surefoot.sampling.vllm.client import HEAD_COLUMNS, WeightUpdate
from surefoot.sampling.vllm.protocol import masked_ids

PART_BYTES = 2**29


def has_fused_adapter(model: Model) -> bool:
    """Returns whether the model's LoRA adapts fused experts, which vLLM must be told."""
    return bool(model.adapter and model.backbone.lm.peft_config[model.adapter].target_parameters)


def send_weights(
    model: Model, weight_overrides: Mapping[str, Tensor], send: Callable[[dict[str, Tensor]], None]
) -> float:
    """Gathers the whole model, and gives `send` each part as checkpoints name it. All workers call this together.

    It returns the sum of the head's first columns.
    """
    backbone = model.backbone
    weights = {**backbone.weights, **weight_overrides}
    head_name = _head_name(model)
    head_sum = 0.0
    # vLLM has some stored buffers as parameters, such as DeepSeek's routing bias.
    stored = backbone.lm.state_dict().keys()
    part = {name: buffer for name, buffer in backbone.lm.named_buffers() if name in stored}
    for count, (name, weight) in enumerate(weights.items(), 1):
        full = full_tensor(weight, backbone.placement.dtype)
        part[name.removeprefix("lm.")] = full
        if name == head_name:
            head_sum = full[:, :HEAD_COLUMNS].double().sum().item()
        if count == len(weights) or sum(tensor.nbytes for tensor in part.values()) >= PART_BYTES:
            send(as_stored(backbone.lm, part))
            part = {}
    return head_sum


def write_update(
    model: Model, weight_overrides: Mapping[str, Tensor], base: str, version: str, folder: Path | None
) -> WeightUpdate:
    """Writes the weights or the adapter as files. All workers call this. Those with no `folder` only send shards."""
    update = WeightUpdate(version, masked_ids=masked_ids(model))
    if model.adapter:
        tensors = {}
        for name, weight in {**model.trained_weights(), **weight_overrides}.items():
            tensors[name.removeprefix("lm.")] = full_tensor(weight, model.backbone.placement.dtype).cpu().contiguous()
        if folder:
            adapter_files.save(model.backbone.lm, model.adapter, tensors, base, folder)
        return replace(update, adapter=folder or Path(), is_fused=has_fused_adapter(model))

    files: list[Path] = []

    def write(part: dict[str, Tensor]) -> None:
        if folder:
            files.append(folder / f"{len(files)}.safetensors")
            save_file({name: tensor.to("cpu", copy=True) for name, tensor in part.items()}, files[-1])

    head_sum = send_weights(model, weight_overrides, write)
    return replace(update, parts=tuple(files), head_sum=head_sum)


def _head_name(model: Model) -> str:
    """Returns the name of the LM head's weight, which is the embedding's name if the two are tied."""
    lm = model.backbone.lm
    names = []
    for layer in (lm.get_output_embeddings(), lm.get_input_embeddings()):
        for name, module in lm.named_modules():
            if module is layer:
                names.append(f"lm.{name}.weight")
    return next(name for name in names if name in model.backbone.weights)
