"""PiSSA and its like take a part out of their base when PEFT loads them. This writes out what is left."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from surefoot.errors import InputError, first_line
from surefoot.models.convert import cached_folder
from surefoot.models.lora import adapter_files
from surefoot.models.saving.kept import KEPT, copy_model, point_at, write_base
from surefoot.models.spec import ModelSpec
from surefoot.models.weights import load_weights


def as_plain_adapter(spec: ModelSpec) -> str:
    """Converts a PiSSA-style adapter to a plain LoRA adapter on its residual base model, and returns its folder."""
    from huggingface_hub import snapshot_download

    source = Path(spec.adapter or "")
    if not source.is_dir():
        source = Path(snapshot_download(str(spec.adapter), revision=spec.adapter_revision))
    config = json.loads((source / "adapter_config.json").read_bytes())
    known_by = config | {"weights": spec.fingerprint(), "revision": spec.revision}

    def write(staging: Path) -> None:
        base = staging / KEPT / "model-base"
        write_base(_residual_base(spec), spec, base)
        copy_model(source, staging / KEPT / "model")
        (staging / KEPT / "model" / "adapter_config.json").write_text(json.dumps(config | {"init_lora_weights": True}))
        point_at(staging / KEPT / "model", staging.with_suffix("") / base.relative_to(staging))

    task = f"Writing the base that {spec.given} leaves"
    return str(cached_folder(str(spec.adapter), source, known_by, [], task, write) / KEPT / "model")


def _residual_base(spec: ModelSpec) -> torch.nn.Module:
    from peft import get_peft_model

    lm = load_weights(
        replace(spec, adapter=None, is_classifier=False, has_own_weights=False), classifier=False, merge=False
    )
    config, _ = adapter_files.read_for(lm, spec)
    config.task_type = None
    config.modules_to_save = None
    config.trainable_token_indices = None
    try:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # The quick form of PiSSA's decomposition is randomised.
            return get_peft_model(lm, config).unload()
    except (ValueError, TypeError, RuntimeError, ImportError) as error:
        raise InputError(
            f"{spec.given} changes its base when it is loaded, and PEFT cannot do that here ({first_line(error)}). "
            "Save it as a plain LoRA adapter, with PEFT's path_initial_model_for_weight_conversion."
        ) from None
