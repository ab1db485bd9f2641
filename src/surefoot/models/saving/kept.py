"""Gives a run its own copy of each model that another run could replace or prune. Weights are hard links."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from surefoot.data.rows.task import TASK_FILE
from surefoot.links import link_or_copy
from surefoot.models import quantized
from surefoot.models.base_files import (
    CONFIG,
    GENERATION_CONFIG,
    copy_files,
    local_folder,
    read_json,
    write_json,
    write_once,
)
from surefoot.models.overrides import OVERRIDES_FILE, overridden
from surefoot.models.saving.base_record import BASE_RECORD, BaseRecord, base_name
from surefoot.models.spec import PROOF_FILE, ModelSpec
from surefoot.models.weights import load_weights
from surefoot.parallel.shard import Placement

KEPT = "kept-models"
"""The folder in which a run keeps its copies of other models."""
FOUR_BIT_BASE = "four-bit-base"
_WEIGHTS = (".safetensors", ".bin")
_SETTINGS_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    "adapter_config.json",
    "*.index.json",
    TASK_FILE,
    "step.txt",
    BASE_RECORD,
    PROOF_FILE,
    OVERRIDES_FILE,
)


def keep(spec: ModelSpec, folder: Path, name: str) -> ModelSpec:
    """Copies into `folder` the base and adapter of a model that another run could replace, and returns its new spec."""
    base = folder / (f"{name}-base" if spec.adapter else name)
    if base.is_dir() or _is_a_result(spec.base):
        write_once(base, lambda staging: copy_model(Path(spec.base), staging))
        spec = replace(spec, base=str(base))
    if spec.adapter and Path(spec.adapter).is_dir() and (base.is_dir() or _is_a_result(spec.adapter)):
        write_once(folder / name, lambda staging: copy_model(Path(str(spec.adapter)), staging))
        if base.is_dir():
            point_at(folder / name, base)
        spec = replace(spec, adapter=str(folder / name))
    return spec


def bring_base(adapter: Path, base: str, destination: Path) -> None:
    """Copies a base model that a run could delete into a LoRA adapter's folder, which will move to `destination`."""
    if _is_a_result(base):
        copy_model(Path(base), adapter / KEPT / "base")
        point_at(adapter, destination / KEPT / "base")


def _is_a_result(place: str) -> bool:
    path = Path(place)
    is_in_a_run = path.name in ("final", "final-ema") or path.parent.name == KEPT
    return path.is_dir() and (is_in_a_run or (path / PROOF_FILE).exists() or (path / "trainer_state").exists())


def with_four_bit_base(spec: ModelSpec, folder: Path, placement: Placement) -> ModelSpec:
    """Saves a QLoRA base model in 4 bits, and returns a spec that names it, as the adapter depends on its rounding."""
    if quantized.scheme_of(spec.config) == "bitsandbytes":
        return spec
    is_classifier = spec.is_classifier and not spec.adapter
    alone = replace(spec, adapter=None, add_tokens=(), has_own_weights=False, is_classifier=is_classifier)

    def write(staging: Path) -> None:
        write_base(load_weights(alone, classifier=is_classifier, merge=False, four_bit=placement), spec, staging)

    write_once(folder / FOUR_BIT_BASE, write)
    config = overridden(type(spec.config).from_pretrained(folder / FOUR_BIT_BASE), spec.overrides)
    return replace(spec, base=str(folder / FOUR_BIT_BASE), config=config, quantized=None, revision=None)


def write_base(lm: Any, spec: ModelSpec, target: Path) -> None:
    """Saves `lm` as a variant of the base model of `spec`, with that base's own tokenizer and processor files."""
    source = local_folder(spec.base, spec.revision)
    assert source, "its weights have just been loaded"
    lm.generation_config = None  # Its own file is copied, even with settings that transformers would refuse to save.
    lm.can_generate = lambda: False
    lm.save_pretrained(target)
    config = read_json(source / CONFIG)
    if settings := read_json(target / CONFIG).get("quantization_config"):
        config["quantization_config"] = settings
    write_json(target / CONFIG, config)
    copy_files(source, target)
    copy_files(source, target, [GENERATION_CONFIG, TASK_FILE])
    replace(BaseRecord.saved_in(source), name=base_name(spec)).save(target)


def copy_model(source: Path, target: Path) -> None:
    """Copies a model's own files, and nothing else that lies beside them, as an export may take the copy along."""
    target.mkdir(parents=True)
    for path in source.iterdir():
        if path.is_file() and path.suffix in _WEIGHTS:
            link_or_copy(path.resolve(), target / path.name)
    copy_files(source, target)
    copy_files(source, target, _SETTINGS_FILES)


def point_at(adapter: Path, base: Path) -> None:
    """Rewrites a LoRA adapter's adapter_config.json to name the folder `base` as its base model."""
    file = adapter / "adapter_config.json"
    config = json.loads(file.read_bytes())
    changed = config | {"base_model_name_or_path": os.path.abspath(base), "revision": None}
    if changed != config:
        staging = adapter / f".{file.name}.partial"
        staging.write_text(json.dumps(changed, indent=2))
        staging.replace(file)
