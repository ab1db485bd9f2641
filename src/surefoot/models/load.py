"""Reads a folder's weights into a `Network`, and writes a `Model` as a folder that transformers or PEFT loads."""

import importlib.util
from collections.abc import Mapping
from logging import getLogger
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.errors import InputError, first_line
from surefoot.models import lora
from surefoot.models.folders import HEAD_FILE, Folder
from surefoot.models.model import Model
from surefoot.models.network import Network
from surefoot.models.processors import save_processor
from surefoot.models.vision import has_tower
from surefoot.parallel.shard import Placement, whole


def quieten_transformers() -> None:
    """Its reports of missing weights and its progress bars would repeat on each worker; we say what matters."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for library in ("bitsandbytes", "kernels"):  # peft imports them whenever they are installed.
        getLogger(library).setLevel(logging.ERROR)


def load_weights(folder: Folder, *, classifier: bool, merge: bool, four_bit: Placement | None = None) -> Any:
    """The transformers model, memory-mapped in its stored precision. With `merge`, an adapter is folded in."""
    classifier = classifier and not folder.has_tower
    merge = merge and folder.adapter is not None
    options: dict[str, Any] = {"dtype": torch.float32 if merge else "auto"}
    if classifier and (folder.adapter or not folder.is_classifier):
        options["num_labels"] = 1
    if getattr(folder.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default, SDPA, drops the cap.
    if four_bit:
        options |= _four_bit_options(four_bit)
    if merge and folder.is_classifier and saved_head(folder) is None:
        raise headless(folder)
    try:
        lm, report = auto_class(folder, classifier).from_pretrained(
            folder.base, output_loading_info=True, trust_remote_code=folder.remote_code, **options
        )
    except Exception as error:
        raise InputError(f"{folder.given}: cannot load {folder.base}. {first_line(error)}") from None
    in_body = [key for key in report["missing_keys"] if not classifier or key.startswith(f"{lm.base_model_prefix}.")]
    if in_body:
        raise InputError(
            f"{folder.given} lacks {len(in_body)} of the weights of {type(lm).__name__}, such as {min(in_body)}, "
            "which would be random. Check that the folder is complete."
        )
    if report["missing_keys"] and folder.is_classifier and not folder.adapter:
        raise headless(folder)
    return lora.merge(lm, folder) if merge else lm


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
    return lora.saved_head(folder) if folder.adapter else None


def headless(folder: Folder) -> InputError:
    return InputError(
        f"{folder.given} is {folder.kind}, but its head is not among its weights, so its scores would be random. "
        "Use the folder that reward training wrote; with PEFT, train with modules_to_save=['score']."
    )


def _four_bit_options(placement: Placement) -> dict[str, Any]:
    from transformers import BitsAndBytesConfig

    if not importlib.util.find_spec("bitsandbytes"):
        raise InputError('lora.base_bits=4 needs bitsandbytes. Install the extra: pip install ".[qlora]"')
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=placement.dtype)
    return {"quantization_config": config, "device_map": {"": placement.world.device}, "dtype": placement.dtype}


def add_head(network: Network, name: str, weight: Tensor | None, trained: bool) -> None:
    """A scalar head. A new one starts at zero, so that its first scores claim nothing."""
    head = nn.Linear(network.text_config.hidden_size, 1, bias=False, device="meta")
    weight = torch.zeros(head.weight.shape, device="cpu") if weight is None else weight.detach().float()
    head.weight = nn.Parameter(weight.clone(), requires_grad=trained)
    network.heads[name] = head


def as_stored(lm: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights under the names and in the shapes that checkpoints have, which for some families are others."""
    from transformers.core_model_loading import revert_weight_conversion

    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(lm, tensors).items()}


def save_model(model: Model, weights: Mapping[str, Tensor], tokenizer: Any, base: str, target: Path) -> None:
    """`weights` stand in for the model's trained ones. All workers call this, and the first one writes."""
    from safetensors.torch import save_file

    leads, lm, vision = model.network.placement.world.leads, model.network.lm, model.network.vision
    tensors = {}
    for name, weight in (weights if model.adapter else {**model.network.weights, **weights}).items():
        full = whole(weight, torch.float32)
        if leads:
            tensors["score.weight" if name.startswith("heads.") else name.removeprefix("lm.")] = full.cpu().contiguous()

    def write() -> None:
        target.mkdir(parents=True, exist_ok=True)
        if has_tower(lm):
            save_processor(base, vision.pictures if vision else None, target)
            if model.head:
                save_file({"score.weight": tensors.pop("score.weight")}, target / HEAD_FILE)
        if model.adapter:
            lora.save(lm, model.adapter, tensors, base, target)
        else:
            buffers = dict(lm.named_buffers())
            stored = {name: buffers[name] for name in lm.state_dict() if name in buffers}
            _drop_invalid_sampling_defaults(lm)
            lm.save_pretrained(target, state_dict=stored | tensors)
        tokenizer.save_pretrained(target)

    model.network.placement.world.on_leader(write)


def _drop_invalid_sampling_defaults(lm: Any) -> None:
    """transformers loads, but refuses to save, settings such as a `top_k` without `do_sample`."""
    from transformers import GenerationConfig

    settings = getattr(lm, "generation_config", None) or GenerationConfig()
    try:
        settings.validate(strict=True)
    except ValueError:
        lm.generation_config = GenerationConfig(eos_token_id=settings.eos_token_id)
