"""Writes, reads and merges the folder of a PEFT adapter. No tensor in it is passed over in silence."""

import copy
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.errors import InputError, first_line
from surefoot.models.lora.own_weights import ROWS, WHOLE, modules_named, unwrapped
from surefoot.models.patches.vision import decoder_of, has_tower
from surefoot.models.spec import ModelSpec

PREFIX = "base_model.model."
HEAD = PREFIX + "score.weight"
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


def stored_key(name: str, adapter: str) -> str:
    """Returns a weight's key in an adapter file, which leaves out the adapter's name."""
    name = re.sub(rf"(\.base_layer)?\.{WHOLE}\.{adapter}\.", ".", name)
    name = re.sub(rf"(\.base_layer)?\.{ROWS}\.{adapter}\.weight$", TOKEN_ROWS, name)
    return PREFIX + re.sub(rf"(\.lora_\w+)\.{adapter}(?=\.|$)", r"\1", name)


def save(
    lm: Any,
    adapter: str,
    weights: Mapping[str, Tensor],
    base: str,
    target: Path,
    portable: bool = False,
    revision: str | None = None,
) -> None:
    """Writes a LoRA adapter as `PeftModel.from_pretrained` reads it. `weights` has the model's names, and any head.

    If `portable`, the adapter of a multimodal model also fits the text-only class that `AutoModelForCausalLM` loads.
    """
    from safetensors.torch import save_file

    tensors = {stored_key(name, adapter): weight for name, weight in weights.items()}
    config = copy.deepcopy(lm.peft_config[adapter])
    config.base_model_name_or_path = base
    config.revision = revision
    config.inference_mode = True
    config.task_type = "CAUSAL_LM"
    if HEAD in tensors:
        config.task_type = "SEQ_CLS"
        config.modules_to_save = [*(config.modules_to_save or ()), "score"]
    if portable:
        _add_text_only_names(lm, config, tensors)
    config.save_pretrained(str(target))
    save_file(tensors, target / "adapter_model.safetensors", {"format": "pt"})


def _add_text_only_names(lm: Any, config: Any, tensors: dict[str, Tensor]) -> None:
    """Changes a LoRA adapter's `config` and `tensors` in place to also fit the text-only class of a multimodal `lm`."""
    prefixes = _decoder_prefixes(lm)
    if not prefixes:
        return
    multimodal, text_only = prefixes
    for key, tensor in list(tensors.items()):
        if key.startswith(PREFIX + multimodal):
            tensors[key.replace(PREFIX + multimodal, PREFIX + text_only, 1)] = tensor.clone()
    if not isinstance(config.target_modules, str):  # peft matches the end of a name, which both classes share.
        config.target_modules = {_within_decoder(name, multimodal) for name in config.target_modules}
    if isinstance(config.exclude_modules, str):
        either = f"({re.escape(multimodal)}|{re.escape(text_only)})"
        config.exclude_modules = config.exclude_modules.replace(re.escape(multimodal), either)


def _within_decoder(target: str, decoder: str) -> str:
    """Returns a LoRA target module's name relative to the decoder, whose prefix peft may have partly cut off."""
    while decoder and not target.startswith(decoder):
        decoder = decoder.partition(".")[2]
    return target.removeprefix(decoder)


def _decoder_prefixes(lm: Any) -> tuple[str, str] | None:
    """Returns the prefix of the decoder's weight names in `lm` and in its text-only class, if those differ."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    text_only_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(lm.config), None)
    text_config = lm.config.get_text_config()
    if not has_tower(lm) or text_only_class is None or text_only_class.config_class is not type(text_config):
        return None
    with torch.device("meta"):
        text_only = text_only_class(copy.deepcopy(text_config))
    return _decoder_prefix(lm), _decoder_prefix(text_only)


def _decoder_prefix(lm: Any) -> str:
    decoder = decoder_of(lm)
    return next(f"{name}." for name, module in lm.named_modules() if module is decoder)


def read_weights(spec: ModelSpec) -> dict[str, Tensor]:
    from peft import load_peft_weights

    try:
        weights = load_peft_weights(spec.adapter, device="cpu", revision=spec.adapter_revision)
    except Exception as error:
        raise InputError(f"{spec.given}: cannot read the adapter's weights. {first_line(error)}") from None
    # The first release left the adapter's name in an embedding's keys.
    return {re.sub(r"(\.lora_embedding_[AB])\.policy$", r"\1", key): weight for key, weight in weights.items()}


def read_for(lm: Any, spec: ModelSpec) -> tuple[Any, dict[str, Tensor]]:
    """Reads an adapter's config and weights under the names of `lm`, even if saved from its text-only class."""
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(spec.adapter, revision=spec.adapter_revision)
    weights = read_weights(spec)
    prefixes = _decoder_prefixes(lm)
    if prefixes:
        multimodal, text_only = prefixes
        children = tuple(f"{PREFIX}{text_only}{name}." for name, _ in decoder_of(lm).named_children())
        for key in list(weights):
            if key.startswith(children):
                renamed = key.replace(PREFIX + text_only, PREFIX + multimodal, 1)
                weights.setdefault(renamed, weights.pop(key))
    token_rows = getattr(config, "trainable_token_indices", None)
    if lm.get_output_embeddings() is None and isinstance(token_rows, dict):  # A classifier has no use for the head's.
        for layer in [layer for layer in token_rows if not modules_named(lm, [layer])]:
            del token_rows[layer]
            weights.pop(PREFIX + layer + TOKEN_ROWS, None)
    return config, weights


def merge(lm: Any, spec: ModelSpec) -> Any:
    from peft import get_peft_model, set_peft_model_state_dict
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    try:
        config, weights = read_for(lm, spec)
        if not spec.is_classifier or spec.needs_own_head:
            config.task_type = None  # A language model's adapter may start a reward model.
        config.base_model_name_or_path = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie")  # Tied embeddings are seen to below.
            adapted = get_peft_model(lm, config)
            adapts_both = getattr(config, "ensure_weight_tying", False)
            layers = (lm.get_input_embeddings(), lm.get_output_embeddings())
            if any(isinstance(layer, BaseTunerLayer | ModulesToSaveWrapper) for layer in layers) and not adapts_both:
                _untie(lm)
            report = set_peft_model_state_dict(adapted, weights)
            missing = [key for key in report.missing_keys if "lora_" in key]
            mismatched = [*report.unexpected_keys, *missing]
            if mismatched:
                raise InputError(f"{spec.given} does not fit its base model {spec.base}: see {mismatched[0]}.")
            return adapted.merge_and_unload()
    except InputError:
        raise
    except (ValueError, RuntimeError, KeyError, OSError) as error:
        raise InputError(f"{spec.given} cannot be merged into {spec.base}. {first_line(error)}") from None


def _untie(lm: Any) -> None:
    """Unties the head from the embeddings, since merging an adapter into one must leave the other as it was."""
    output = lm.get_output_embeddings()
    if output is None:
        return
    if output.weight is lm.get_input_embeddings().weight:
        output = unwrapped(output)
        output.weight = nn.Parameter(output.weight.detach().clone(), requires_grad=False)
    lm.config.tie_word_embeddings = False
    lm.config.get_text_config().tie_word_embeddings = False
