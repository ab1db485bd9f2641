"""LoRA through peft. Several roles keep their adapters in one base, and each pass names the one that it uses."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.config.schema import Lora
from surefoot.errors import InputError, first_line
from surefoot.models import adapter_files
from surefoot.models.active_adapter import follow_passes
from surefoot.models.spec import ModelSpec

_MATRICES = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")


def add_new(lm: Any, name: str, settings: Lora, excluded: Sequence[str] = ()) -> None:
    """The modules inside those that are `excluded` get no adapter."""
    from peft import LoraConfig
    from transformers.pytorch_utils import Conv1D

    unsupported = _unsupported_layers(lm)
    for layer, reason in unsupported.items():
        if any(f".{layer}".endswith(f".{target}") for target in settings.targets):
            raise InputError(f"LoRA cannot adapt {layer}, because {reason}. Leave it out of lora.targets.")
    excluded_patterns = [f"{re.escape(module)}(\\..*)?" for module in (*excluded, *unsupported)]
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=list(settings.targets) or "all-linear",
        exclude_modules="|".join(excluded_patterns) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in lm.modules()),
    )
    try:
        _inject(lm, name, config)
    except ValueError as error:
        raise InputError(f"lora.targets={settings.targets} does not suit this model. {first_line(error)}") from None


def _unsupported_layers(lm: Any) -> dict[str, str]:
    """Layers that are `nn.Linear`, but whose adapter would fail or be bypassed, each with the reason."""
    unsupported = {}
    for name, module in lm.named_modules():
        if isinstance(module, nn.Linear) and "Router" in type(module).__name__:
            unsupported[name] = "it is a router, which returns more than its product"
        if "Mamba" in type(module).__name__ and hasattr(module, "out_proj"):
            unsupported[f"{name}.out_proj"] = "Mamba's kernels read its weight without calling it"
    return unsupported


def add_saved(lm: Any, name: str, spec: ModelSpec) -> None:
    config, weights = adapter_files.read_for(lm, spec)
    weights.pop(adapter_files.HEAD, None)
    if config.peft_type != "LORA" or not _drop_base_copies(lm, weights):
        raise InputError(
            f"{spec.given} holds more than plain LoRA matrices. Fold it into its base with `surefoot export "
            f"{spec.adapter} --to DIR --merge`, and use DIR."
        )
    config.modules_to_save = None
    config.task_type = None
    config.init_lora_weights = True
    mismatch = f"{spec.given} does not fit its base model {spec.base}"
    try:
        _inject(lm, name, config, as_written=bool(config.target_parameters))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{mismatch}. {first_line(error)}") from None
    for key, weight in _adapter_weights(lm, name).items():
        saved = weights.pop(adapter_files.stored_key(key, name), None)
        if saved is None or saved.shape != weight.shape:
            raise InputError(f"{mismatch}: see {key}.")
        weight.data.copy_(saved)
    if weights:
        raise InputError(f"{mismatch}: see {min(weights)}.")


def _drop_base_copies(lm: Any, weights: dict[str, Tensor]) -> bool:
    """Removes the base's own tensors from `weights`, and returns whether all the rest are LoRA matrices.

    Beside an embedding's adapter, peft saves the embedding itself.
    """
    for key in list(weights):
        if key.endswith(_MATRICES):
            continue
        if not _equals_base_weight(lm, key, weights.pop(key)):
            return False
    return True


def _equals_base_weight(lm: Any, key: str, saved: Tensor) -> bool:
    name = key.removeprefix(adapter_files.PREFIX).replace(".base_layer.", ".")
    try:
        base_weight = lm.get_parameter(name)
    except AttributeError:
        return False
    return torch.equal(base_weight.cpu(), saved.to(base_weight.dtype))


def adapts(module: Any) -> bool:
    return any("lora_" in name for name, _ in module.named_parameters())


def check_continues(lm: Any, name: str, settings: Lora, spec: ModelSpec) -> None:
    saved = lm.peft_config[name]
    if saved.r != settings.rank or settings.alpha not in (None, saved.lora_alpha):
        raise InputError(
            f"{spec.given} is an adapter of rank {saved.r} and alpha {saved.lora_alpha}. Set lora.rank={saved.r} "
            "and no other lora.alpha to train it further, or merge it first with `surefoot export --merge`."
        )


def train_only(lm: Any, names: list[str]) -> None:
    lm.requires_grad_(False)
    for name in names:
        for weight in _adapter_weights(lm, name).values():
            weight.requires_grad_(True)


def _inject(lm: Any, name: str, config: Any, as_written: bool = False) -> None:
    """If `as_written`, the config already names fused experts by their parameters."""
    import warnings

    from peft import inject_adapter_in_model
    from peft.tuners.lora import LoraLayer

    target = lm
    if as_written and hasattr(lm, "peft_config"):
        # peft would translate it again, and take a dense `down_proj` that has an adapter for an expert's. It leaves
        # alone the config of a module that is no transformers model.
        target = nn.Module()
        target._modules = lm._modules
        target.peft_config = lm.peft_config
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About a second adapter in one model, which is the point.
        inject_adapter_in_model(config, target, name)
    if isinstance(lm.get_output_embeddings(), LoraLayer):
        raise InputError("LoRA on the output layer is not supported. Leave it out of lora.targets, or merge first.")
    lm.eval()
    follow_passes(lm)
    for layer in lm.modules():
        if isinstance(layer, LoraLayer):
            layer.cast_input_dtype_enabled = False  # Autocast does it, without a detour through fp32.
    for weight in _adapter_weights(lm, name).values():
        weight.data = weight.data.to(torch.float32)


def _adapter_weights(lm: Any, name: str) -> dict[str, Tensor]:
    return {key: weight for key, weight in lm.named_parameters() if "lora_" in key and name in key.split(".")}
