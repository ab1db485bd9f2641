"""Reads a folder's weights, and gives a `Network` its scalar heads."""

import copy
from logging import getLogger
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.errors import InputError, first_line
from surefoot.models import adapter_files, quantized
from surefoot.models.folders import HEAD_FILE, Folder
from surefoot.models.network import Network
from surefoot.models.shapes import layer_config
from surefoot.parallel.shard import Placement


def quieten_transformers() -> None:
    """Its reports of missing weights and its progress bars would repeat on each worker; we say what matters."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for library in ("bitsandbytes", "kernels"):  # peft imports them whenever they are installed.
        getLogger(library).setLevel(logging.ERROR)


def load_weights(folder: Folder, *, classifier: bool, merge: bool, four_bit: Placement | None = None) -> Any:
    """The transformers model, memory-mapped in its stored precision. With `merge`, an adapter is folded in."""
    classifier = classifier and not folder.needs_own_head
    under_adapters = not merge
    merge = merge and folder.adapter is not None
    options: dict[str, Any] = {"dtype": torch.float32 if merge else "auto"}
    if classifier and (folder.adapter or not folder.is_classifier):
        options["num_labels"] = 1
    if getattr(layer_config(folder.config.get_text_config(), 0), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default, SDPA, drops the cap.
    options |= quantized.dequantizing_options(folder.config, folder.given)
    if four_bit:
        options |= quantized.four_bit_options(four_bit)
    if merge and folder.is_classifier and saved_head(folder) is None:
        raise headless(folder)
    try:
        lm, report = auto_class(folder, classifier).from_pretrained(
            folder.base, output_loading_info=True, trust_remote_code=folder.remote_code, **options
        )
    except Exception as error:
        raise InputError(f"{folder.given}: cannot load {folder.base}. {first_line(error)}") from None
    quantized.check_no_scale_is_left(report["unexpected_keys"], folder.given)
    in_body = [key for key in report["missing_keys"] if not classifier or key.startswith(f"{lm.base_model_prefix}.")]
    if in_body:
        raise InputError(
            f"{folder.given} lacks {len(in_body)} of the weights of {type(lm).__name__}, such as {min(in_body)}, "
            "which would be random. Check that the folder is complete."
        )
    if report["missing_keys"] and folder.is_classifier and not folder.adapter:
        raise headless(folder)
    stays_packed = under_adapters and getattr(lm, "is_loaded_in_4bit", False)
    if quantized.scheme_of(folder.config) == "bitsandbytes" and not stays_packed:
        lm = lm.dequantize().cpu()
    if merge:
        lm = adapter_files.merge(lm, folder)
    if folder.adapter and Path(folder.adapter, "generation_config.json").exists() and lm.can_generate():
        lm.generation_config = _generation_config(folder)
    return lm


def _generation_config(folder: Folder) -> Any:
    """An adapter's own, which has the stop tokens that it was trained with."""
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_pretrained(str(folder.adapter))
    except (OSError, ValueError) as error:
        raise InputError(f"{folder.given}: cannot read its generation_config.json. {first_line(error)}") from None


def skeleton_of(folder: Folder) -> Any:
    """The language model with shapes in place of weights."""
    try:
        with torch.device("meta"):
            return auto_class(folder).from_config(copy.deepcopy(folder.config), trust_remote_code=folder.remote_code)
    except ValueError as error:
        raise InputError(f"{folder.given} is no decoder-only language model. {first_line(error)}") from None


def auto_class(folder: Folder, classifier: bool = False) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

    if folder.has_tower and not folder.remote_code:
        return AutoModelForImageTextToText
    return AutoModelForSequenceClassification if classifier else AutoModelForCausalLM


def saved_head(folder: Folder) -> Tensor | None:
    """The scalar head that is not among the base's weights."""
    from safetensors.torch import load_file

    if (file := Path(folder.adapter or folder.base, HEAD_FILE)).exists():
        return load_file(file)["score.weight"]
    if folder.adapter:
        return adapter_files.read_weights(folder).get(adapter_files.HEAD)
    return None


def headless(folder: Folder) -> InputError:
    return InputError(
        f"{folder.given} is {folder.kind}, but its head is not among its weights, so its scores would be random. "
        "Use the folder that reward training wrote; with PEFT, train with modules_to_save=['score']."
    )


def add_head(network: Network, name: str, weight: Tensor | None, trained: bool) -> None:
    """A scalar head. A new one starts at zero, so that its first scores claim nothing."""
    head = nn.Linear(network.text_config.hidden_size, 1, bias=False, device="meta")
    weight = torch.zeros(head.weight.shape, device="cpu") if weight is None else weight.detach().float()
    head.weight = nn.Parameter(weight.clone(), requires_grad=trained)
    network.heads[name] = head
