"""Reads a folder's weights, and gives a `Backbone` its scalar heads."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from logging import getLogger
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from surefoot.errors import InputError, first_line
from surefoot.internals import is_grouped
from surefoot.models import quantized
from surefoot.models.backbone import Backbone
from surefoot.models.base_files import GENERATION_CONFIG
from surefoot.models.lora import adapter_files
from surefoot.models.new_tokens import add_embeddings
from surefoot.models.shapes import layer_config
from surefoot.models.spec import HEAD_FILE, ModelSpec
from surefoot.parallel.shard import Placement, own_rows


def silence_transformers() -> None:
    """Turns off transformers' loading reports and progress bars, which would repeat on each worker."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for library in ("bitsandbytes", "kernels"):  # peft imports them whenever they are installed.
        getLogger(library).setLevel(logging.ERROR)


def load_weights(spec: ModelSpec, *, classifier: bool, merge: bool, four_bit: Placement | None = None) -> Any:
    """Loads the transformers model, memory-mapped in its stored precision. With `merge`, an adapter is folded in."""
    classifier = classifier and not spec.needs_own_head
    under_adapters = not merge
    merge = merge and spec.adapter is not None
    options = _loading_options(spec, classifier, merge, four_bit)
    if merge and spec.is_classifier and saved_head(spec) is None:
        raise missing_head_error(spec)
    try:
        lm, report = auto_class(spec, classifier).from_pretrained(
            spec.base, revision=spec.revision, output_loading_info=True, trust_remote_code=spec.remote_code, **options
        )
    except Exception as error:
        raise InputError(f"{spec.given}: cannot load {spec.base}. {first_line(error)}") from None
    quantized.check_no_scale_is_left(report["unexpected_keys"], spec.given)
    _check_missing_weights(lm, spec, report["missing_keys"], classifier)
    stays_packed = under_adapters and getattr(lm, "is_loaded_in_4bit", False)
    if stays_packed:
        quantized.keep_four_bit_layout(lm)
    elif quantized.scheme_of(spec.config) == "bitsandbytes":
        lm = lm.dequantize().cpu()
    if spec.may_grow:
        add_embeddings(lm, spec)
    if merge:
        lm = adapter_files.merge(lm, spec)
    if spec.adapter and Path(spec.adapter, GENERATION_CONFIG).exists() and lm.can_generate():
        lm.generation_config = _generation_config(spec)
    return lm


@contextmanager
def keeping_own_experts(placement: Placement) -> Iterator[None]:
    """Keeps only this worker's shard of each layer's experts, while a model that will be sharded loads.

    transformers stacks experts that are stored one by one, so they are not memory-mapped as other weights are.
    """

    def keep_own_rows(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if is_grouped(module) and weight.is_cpu and weight.ndim == 3:
            sparse = torch.empty_like(weight)  # Pages that are never written take no memory.
            own_rows(sparse, placement.world.mesh).copy_(own_rows(weight.detach(), placement.world.mesh))
            weight.data = sparse

    with register_module_parameter_registration_hook(keep_own_rows):
        yield


def _loading_options(spec: ModelSpec, classifier: bool, merge: bool, four_bit: Placement | None) -> dict[str, Any]:
    """Returns the keywords for `from_pretrained`."""
    options: dict[str, Any] = {"dtype": "auto"}
    if merge:
        options["dtype"] = torch.float32
    if classifier and (spec.adapter or not spec.is_classifier):
        options["num_labels"] = 1
    options = with_config(options, spec)
    options |= quantized.dequantizing_options(spec.config, spec.given)
    if four_bit:
        options |= quantized.four_bit_options(four_bit)
    return options


def with_config(options: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """Returns keywords for `from_pretrained` that also give it the spec's config, and an attention that follows it."""
    options = dict(options)
    if getattr(layer_config(spec.config.get_text_config(), 0), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default, SDPA, drops the cap.
    if spec.overrides:
        config = copy.deepcopy(spec.config)
        config.num_labels = options.pop("num_labels", config.num_labels)
        options["config"] = config
    return options


def _check_missing_weights(lm: Any, spec: ModelSpec, missing: Collection[str], classifier: bool) -> None:
    """Refuses a checkpoint with missing weights, except for the head of a new classifier."""
    in_body = missing
    if classifier:
        in_body = [key for key in missing if key.startswith(f"{lm.base_model_prefix}.")]
    if in_body:
        raise InputError(
            f"{spec.given} lacks {len(in_body)} of the weights of {type(lm).__name__}, such as {min(in_body)}, "
            "which would be random. Check that the folder is complete."
        )
    if missing and spec.is_classifier and not spec.adapter:
        raise missing_head_error(spec)


def _generation_config(spec: ModelSpec) -> Any:
    """Reads the adapter's generation config, which has the stop tokens that it was trained with."""
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_pretrained(str(spec.adapter))
    except (OSError, ValueError) as error:
        raise InputError(f"{spec.given}: cannot read its generation_config.json. {first_line(error)}") from None


def skeleton_of(spec: ModelSpec) -> Any:
    """Returns a meta-device copy of the language model, which has shapes but no weights."""
    try:
        with torch.device("meta"):
            return auto_class(spec).from_config(copy.deepcopy(spec.config), trust_remote_code=spec.remote_code)
    except ValueError as error:
        raise InputError(f"{spec.given} is no decoder-only language model. {first_line(error)}") from None


def auto_class(spec: ModelSpec, classifier: bool = False) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

    if spec.has_tower and not spec.remote_code:
        return AutoModelForImageTextToText
    if classifier:
        return AutoModelForSequenceClassification
    return AutoModelForCausalLM


def saved_head(spec: ModelSpec) -> Tensor | None:
    """Returns the scalar head that is saved apart from the base's weights, if there is one."""
    from safetensors.torch import load_file

    file = Path(spec.adapter or spec.base, HEAD_FILE)
    if file.exists():
        return load_file(file)["score.weight"]
    if spec.adapter:
        return adapter_files.read_weights(spec).get(adapter_files.HEAD)
    return None


def missing_head_error(spec: ModelSpec) -> InputError:
    return InputError(
        f"{spec.given} is {spec.kind}, but its head is not among its weights, so its scores would be random. "
        "Use the folder that reward training wrote; with PEFT, train with modules_to_save=['score']."
    )


def add_head(backbone: Backbone, name: str, weight: Tensor | None, trained: bool) -> None:
    """Adds a critic's or reward model's scalar head to a model. A new one starts at zero, and so do its scores."""
    head = nn.Linear(backbone.text_config.hidden_size, 1, bias=False, device="meta")
    if weight is None:
        weight = torch.zeros(head.weight.shape, device="cpu")  # [1, hidden]
    head.weight = nn.Parameter(weight.detach().float().clone(), requires_grad=trained)
    backbone.heads[name] = head
