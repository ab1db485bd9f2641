"""LoRA through peft. Several roles keep their adapters in one base, and each pass names the one that it uses."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot.config.sections import Lora
from surefoot.errors import InputError, first_line
from surefoot.internals import share_children
from surefoot.models.lora import adapter_files
from surefoot.models.lora.active_adapter import follow_passes
from surefoot.models.lora.own_weights import ROWS, WHOLE, add_rows, add_whole, is_own, modules_named, unwrapped
from surefoot.models.moe.experts import expert_weights
from surefoot.models.spec import ModelSpec, without_heads

ALL_LINEAR = "all-linear"
EXPERTS = "experts"
_MATRICES = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")


def add_new(lm: Any, name: str, settings: Lora, excluded: Sequence[str] = (), token_ids: Sequence[int] = ()) -> None:
    """Adds a new LoRA adapter outside the `excluded` modules. It also trains the embeddings of `token_ids`."""
    from peft import LoraConfig
    from transformers.pytorch_utils import Conv1D

    unsupported = _unsupported_layers(lm)
    for layer, reason in unsupported.items():
        if any(f".{layer}".endswith(f".{target}") for target in settings.targets):
            raise InputError(f"LoRA cannot adapt {layer}, because {reason}. Leave it out of lora.targets.")
    whole = without_heads(settings.modules_to_save)
    for module in whole:
        if not modules_named(lm, [module]):
            raise InputError(f"lora.modules_to_save names {module}, which is no module of {type(lm).__name__}.")
        if module in settings.targets:
            raise InputError(f"{module} is in both lora.targets and lora.modules_to_save. Leave it out of one.")
    excluded_patterns = [f"{re.escape(module)}(\\..*)?" for module in (*excluded, *unsupported)]
    excluded_patterns += [f"(.*\\.)?{re.escape(module)}(\\..*)?" for module in whole]
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=_targets(lm, settings.targets),
        target_parameters=_expert_matrices(lm, settings.targets),
        exclude_modules="|".join(excluded_patterns) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in lm.modules()),
    )
    try:
        _inject(lm, name, config)
    except ValueError as error:
        raise InputError(f"lora.targets={settings.targets} does not suit this model. {first_line(error)}") from None
    _add_own_weights(lm, name, whole, token_ids)


def _targets(lm: Any, names: Sequence[str]) -> str | list[str]:
    """Returns PEFT's `target_modules`, expanding `all-linear`, which PEFT knows only when it stands alone."""
    from transformers.pytorch_utils import Conv1D

    others = [name for name in names if name != ALL_LINEAR]
    if not others:
        return ALL_LINEAR
    others = [name for name in others if name != EXPERTS]
    if ALL_LINEAR not in names:
        return others
    linear = set()
    for name, module in lm.named_modules():
        is_linear = isinstance(unwrapped(module), nn.Linear | Conv1D) and not re.search(r"\.(lora_|base_layer)", name)
        if is_linear and module is not lm.get_output_embeddings() and name != "score":
            linear.add(name.rpartition(".")[2])
    return sorted(linear.union(others))


def _expert_matrices(lm: Any, names: Sequence[str]) -> list[str] | None:
    """Returns PEFT's `target_parameters` for fused experts, which are parameters and not modules."""
    if EXPERTS not in names:
        return None
    stacks = [name.replace(".base_layer", "") for name, weight in expert_weights(lm).items() if weight.ndim == 3]
    if not stacks:
        raise InputError(f"lora.targets names {EXPERTS}, but {type(lm).__name__} has no grouped experts. Remove it.")
    return sorted({".".join(name.split(".")[-2:]) for name in stacks})


def _add_own_weights(lm: Any, name: str, whole: Sequence[str], token_ids: Sequence[int]) -> None:
    """Makes a LoRA adapter also train whole modules and some tokens' embeddings, and notes that in its PEFT config."""
    config = lm.peft_config[name]
    whole_modules = modules_named(lm, whole)
    for module_name, module in whole_modules.items():
        add_whole(module, module_name, name)
    config.modules_to_save = list(whole) or None
    if not token_ids:
        return
    layers = _token_layers(lm)
    weights = {id(layer.weight) for layer in layers.values()}
    is_tied = len(weights) < len(layers)
    rest = {key: layer for key, layer in layers.items() if layer not in whole_modules.values()}
    for key, layer in rest.items():
        if name in (*getattr(layer, "lora_A", ()), *getattr(layer, "lora_embedding_A", ())):
            raise InputError(f"PEFT cannot load both add_tokens and LoRA on {key}. Move it to lora.modules_to_save.")
    if is_tied and len(rest) == 1:
        raise InputError(f"With add_tokens, lora.modules_to_save must name both or neither of {' and '.join(layers)}.")
    if is_tied and rest:
        add_rows(list(map(unwrapped, rest.values())), token_ids, name)
        config.trainable_token_indices = list(token_ids)
    elif rest:
        for layer in rest.values():
            add_rows([unwrapped(layer)], token_ids, name)
        config.trainable_token_indices = {key: list(token_ids) for key in rest}


def _token_layers(lm: Any) -> dict[str, Any]:
    """Returns the model's input embeddings and LM head, keyed by the last part of their module names."""
    wanted = (lm.get_input_embeddings(), lm.get_output_embeddings())
    return {name.rpartition(".")[2]: module for name, module in lm.named_modules() if module in wanted}


class TrainedTokenLayers(NamedTuple):
    embeddings: bool
    head: bool


def trained_token_layers(lm: Any, settings: Lora, spec: ModelSpec) -> TrainedTokenLayers:
    """Returns whether the policy's LoRA adapter will train each of the input embeddings and the LM head."""
    from peft import PeftConfig

    targets: Any = settings.targets
    whole = settings.modules_to_save
    if spec.adapter:
        saved = PeftConfig.from_pretrained(spec.adapter, revision=spec.adapter_revision)
        targets = getattr(saved, "target_modules", None) or []
        whole = saved.modules_to_save or []
    trained = list(modules_named(lm, whole).values())
    if isinstance(targets, str):
        trained += [module for name, module in lm.named_modules() if re.fullmatch(targets, name)]
    else:
        trained += modules_named(lm, list(targets)).values()
    return TrainedTokenLayers(lm.get_input_embeddings() in trained, lm.get_output_embeddings() in trained)


def _unsupported_layers(lm: Any) -> dict[str, str]:
    """Returns the `nn.Linear` layers whose adapter would fail or be bypassed, each with the reason."""
    unsupported = {}
    for name, module in lm.named_modules():
        if isinstance(module, nn.Linear) and "Router" in type(module).__name__:
            unsupported[name] = "it is a router, which returns more than its product"
        if "Mamba" in type(module).__name__ and hasattr(module, "out_proj"):
            unsupported[f"{name}.out_proj"] = "Mamba's kernels read its weight without calling it"
    return unsupported


def add_saved(lm: Any, name: str, spec: ModelSpec, token_ids: Sequence[int] = ()) -> None:
    """Loads a saved adapter into the model, and adds embeddings for those `token_ids` that it lacks."""
    config, weights = adapter_files.read_for(lm, spec)
    weights.pop(adapter_files.HEAD, None)
    whole = without_heads(config.modules_to_save)
    saved_ids = _saved_token_ids(config)
    is_retied = getattr(config, "ensure_weight_tying", False) and (whole or lm.config.tie_word_embeddings)
    if config.peft_type != "LORA" or saved_ids is None or is_retied or not _drop_base_copies(lm, weights, whole):
        raise InputError(
            f"{spec.given} holds more than plain LoRA matrices, whole modules and new tokens. Fold it into its base "
            f"with `surefoot export {spec.adapter} --to DIR --merge`, and use DIR."
        )
    config.modules_to_save = None
    config.trainable_token_indices = None
    config.task_type = None
    config.init_lora_weights = True
    mismatch = f"{spec.given} does not fit its base model {spec.base}"
    try:
        _inject(lm, name, config, as_written=bool(config.target_parameters))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{mismatch}. {first_line(error)}") from None
    _add_own_weights(lm, name, whole, list(dict.fromkeys([*saved_ids, *token_ids])))
    for key, weight in adapter_weights(lm, name).items():
        saved = weights.pop(adapter_files.stored_key(key, name), None)
        if ROWS in key and saved is None:
            # A reward model's adapter has no rows for the head of the language model whose base it shares.
            is_head = lm.get_submodule(key.partition(f".{ROWS}.")[0]) is lm.get_output_embeddings()
            if not saved_ids or (is_head and spec.is_classifier):
                continue
        if saved is not None and (ROWS in key or (WHOLE in key and token_ids)):
            weight = weight[: len(saved)]  # The tokens that are new now come last.
        if saved is None or saved.shape != weight.shape:
            raise InputError(f"{mismatch}: see {key}.")
        weight.data.copy_(saved)
    if weights:
        raise InputError(f"{mismatch}: see {min(weights)}.")


def _saved_token_ids(config: Any) -> list[int] | None:
    """Returns the tokens whose rows a saved adapter trains, or None if embeddings and head have different ones."""
    indices = getattr(config, "trainable_token_indices", None) or []
    if not isinstance(indices, dict):
        return indices
    first, *others = indices.values()
    if any(other != first for other in others):
        return None
    return first


def _drop_base_copies(lm: Any, weights: dict[str, Tensor], whole: Sequence[str]) -> bool:
    """Removes the base model's tensors from a LoRA file's `weights`, and returns whether the rest are the adapter's.

    Beside an embedding's adapter, peft saves the embedding itself.
    """
    for key in list(weights):
        if key.endswith((*_MATRICES, adapter_files.TOKEN_ROWS)) or any(f".{module}." in key for module in whole):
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
    return any("lora_" in name or is_own(name) for name, _ in module.named_parameters())


def check_continues(lm: Any, name: str, settings: Lora, spec: ModelSpec) -> None:
    saved = lm.peft_config[name]
    if saved.r != settings.rank or settings.alpha not in (None, saved.lora_alpha):
        raise InputError(
            f"{spec.given} is an adapter of rank {saved.r} and alpha {saved.lora_alpha}. Set lora.rank={saved.r} "
            "and no other lora.alpha to train it further, or merge it first with `surefoot export --merge`."
        )
    if not set(without_heads(settings.modules_to_save)) <= set(saved.modules_to_save or ()):
        raise InputError(
            f"lora.modules_to_save={settings.modules_to_save} is more than the adapter {spec.given} has. Remove the "
            "setting, or merge the adapter first with `surefoot export --merge`."
        )


def train_only(lm: Any, names: list[str]) -> None:
    lm.requires_grad_(False)
    for name in names:
        for weight in adapter_weights(lm, name).values():
            weight.requires_grad_(True)


def _inject(lm: Any, name: str, config: Any, as_written: bool = False) -> None:
    """Injects an adapter with fp32 weights. If `as_written`, the config already names fused experts' parameters."""
    import warnings

    from peft import inject_adapter_in_model
    from peft.tuners.lora import LoraLayer

    target = lm
    if as_written and hasattr(lm, "peft_config"):
        # peft would translate it again, and take a dense `down_proj` that has an adapter for an expert's. It leaves
        # alone the config of a module that is no transformers model.
        target = share_children(lm, nn.Module())
        target.peft_config = lm.peft_config
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About a second adapter in one model, which is the point.
        inject_adapter_in_model(config, target, name)
    lm.eval()
    follow_passes(lm)
    for layer in lm.modules():
        if isinstance(layer, LoraLayer):
            layer.cast_input_dtype_enabled = False  # Autocast does it, without a detour through fp32.
    for weight in adapter_weights(lm, name).values():
        weight.data = weight.data.to(torch.float32)


def adapter_weights(lm: Any, name: str) -> dict[str, Tensor]:
    weights = {}
    for key, weight in lm.named_parameters():
        if ("lora_" in key or is_own(key)) and name in key.split("."):
            weights[key] = weight
    return weights
