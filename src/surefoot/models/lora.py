"""LoRA through peft. Several roles keep their adapters in one base, and one adapter is active at a time."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.config.schema import Lora
from surefoot.errors import InputError, first_line
from surefoot.models.folders import Folder

_PREFIX = "base_model.model."
_HEAD = _PREFIX + "score.weight"


def activate(lm: Any, adapter: str | None) -> None:
    # peft's set_adapter also changes which weights are trained, which the optimizer and FSDP must not see.
    for layer in getattr(lm, "surefoot_lora_layers", ()):
        layer._active_adapter = [adapter] if adapter else []


def add_new(lm: Any, name: str, settings: Lora, spared: Sequence[str] = ()) -> None:
    """The modules inside those that are `spared` get no adapter."""
    from peft import LoraConfig
    from transformers.pytorch_utils import Conv1D

    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=list(settings.targets) or "all-linear",
        exclude_modules="|".join(f"{re.escape(each)}(\\..*)?" for each in spared) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in lm.modules()),
    )
    try:
        _inject(lm, name, config)
    except ValueError as error:
        raise InputError(f"lora.targets={settings.targets} does not suit this model. {first_line(error)}") from None


def add_saved(lm: Any, name: str, folder: Folder) -> None:
    from peft import PeftConfig

    config, weights = PeftConfig.from_pretrained(folder.adapter), _read(folder)
    weights.pop(_HEAD, None)
    if config.peft_type != "LORA" or any(not key.endswith(("lora_A.weight", "lora_B.weight")) for key in weights):
        raise InputError(
            f"{folder.given} holds more than plain LoRA matrices. Fold it into its base with `surefoot export "
            f"{folder.adapter} --to DIR --merge`, and use DIR."
        )
    config.modules_to_save, config.task_type, config.init_lora_weights = None, None, True
    _inject(lm, name, config)
    for key, weight in _own_weights(lm, name).items():
        saved = weights.get(_PREFIX + key.replace(f".{name}.", "."))
        if saved is None or saved.shape != weight.shape:
            raise InputError(f"{folder.given} does not fit its base model {folder.base}: see {key}.")
        weight.data.copy_(saved)


def adapts(module: Any) -> bool:
    return any("lora_" in name for name, _ in module.named_parameters())


def saved_head(folder: Folder) -> Tensor | None:
    return _read(folder).get(_HEAD)


def check_continues(lm: Any, name: str, settings: Lora, folder: Folder) -> None:
    saved = lm.peft_config[name]
    if saved.r != settings.rank or settings.alpha not in (None, saved.lora_alpha):
        raise InputError(
            f"{folder.given} is an adapter of rank {saved.r} and alpha {saved.lora_alpha}. Set lora.rank={saved.r} "
            "and no other lora.alpha to train it further, or merge it first with `surefoot export --merge`."
        )


def train_only(lm: Any, names: list[str]) -> None:
    lm.requires_grad_(False)
    for name in names:
        for weight in _own_weights(lm, name).values():
            weight.requires_grad_(True)


def merge(lm: Any, folder: Folder) -> Any:
    from peft import PeftConfig, PeftModel

    try:
        config = PeftConfig.from_pretrained(folder.adapter)
        if not folder.is_classifier or folder.has_tower:
            config.task_type = None  # A language model's adapter may start a reward model.
        return PeftModel.from_pretrained(lm, folder.adapter, config=config, torch_device="cpu").merge_and_unload()
    except (ValueError, RuntimeError, KeyError, OSError) as error:
        raise InputError(f"{folder.given} cannot be merged into {folder.base}. {first_line(error)}") from None


def save(lm: Any, name: str, weights: Mapping[str, Tensor], base: str, target: Path) -> None:
    """Writes what `PeftModel.from_pretrained` reads. `weights` has the model's own names, and perhaps a head."""
    from safetensors.torch import save_file

    tensors = {_PREFIX + key.replace(f".{name}.", "."): weight for key, weight in weights.items()}
    config = copy.deepcopy(lm.peft_config[name])
    config.base_model_name_or_path, config.inference_mode = base, True
    config.task_type, config.modules_to_save = ("SEQ_CLS", ["score"]) if _HEAD in tensors else ("CAUSAL_LM", None)
    config.save_pretrained(str(target))
    save_file(tensors, target / "adapter_model.safetensors", {"format": "pt"})


def _inject(lm: Any, name: str, config: Any) -> None:
    import warnings

    from peft import inject_adapter_in_model
    from peft.tuners.lora import LoraLayer

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About a second adapter in one model, which is the point.
        inject_adapter_in_model(config, lm, name)
    if isinstance(lm.get_output_embeddings(), LoraLayer):
        raise InputError("LoRA on the output layer is not supported. Leave it out of lora.targets, or merge first.")
    lm.eval()
    lm.surefoot_lora_layers = [module for module in lm.modules() if isinstance(module, LoraLayer)]
    for layer in lm.surefoot_lora_layers:
        layer.cast_input_dtype_enabled = False  # Autocast does it, without a detour through fp32.
    for weight in _own_weights(lm, name).values():
        weight.data = weight.data.to(torch.float32)


def _own_weights(lm: Any, name: str) -> dict[str, Tensor]:
    return {key: weight for key, weight in lm.named_parameters() if "lora_" in key and name in key.split(".")}


def _read(folder: Folder) -> dict[str, Tensor]:
    from peft import load_peft_weights

    try:
        return dict(load_peft_weights(folder.adapter, device="cpu"))
    except Exception as error:
        raise InputError(f"{folder.given}: cannot read the adapter's weights. {first_line(error)}") from None
