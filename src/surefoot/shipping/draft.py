"""Makes the finished folder of an export from a saved model's."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.config.sections import Images
from surefoot.data.rows.task import TASK_FILE, Task
from surefoot.data.template import Template
from surefoot.errors import InputError
from surefoot.models import base_files
from surefoot.models.base_files import CONFIG, GENERATION_CONFIG, copy_files, read_json, write_json
from surefoot.models.overrides import OVERRIDES_FILE
from surefoot.models.patches.processors import load_image_processor
from surefoot.models.saving.base_record import BASE_RECORD
from surefoot.models.saving.save import follow_umask, save_generation_config, save_whole
from surefoot.models.saving.tokenizer_files import save_tokenizer, write_chat_template
from surefoot.models.spec import HEAD_FILE, PROOF_FILE, ModelSpec, resolve_model
from surefoot.models.weights import load_weights
from surefoot.shipping.card import Card
from surefoot.shipping.gguf import Converter
from surefoot.shipping.modelfile import write_modelfile
from surefoot.shipping.training_record import TRAINING_RECORD
from surefoot.shipping.weights import copy_adapter, copy_whole

_OWN_FILES = (HEAD_FILE, TASK_FILE, PROOF_FILE)
"""These files hold for an adapter and for its merge alike."""


@dataclass(frozen=True)
class Order:
    """What an export is to be."""

    name: str
    merge: bool
    dtype: str | None
    converter: Converter | None


def write_draft(spec: ModelSpec, order: Order, training: Mapping[str, Any], scratch: Path) -> Path:
    """Builds an export's folder, but for its GGUF, inside `scratch` and returns it. Weights there may be moved."""
    if order.merge and spec.adapter:
        _write_merged(spec, scratch / "merged")
        spec = resolve_model(str(scratch / "merged"), "RUN")
    source = Path(spec.adapter or spec.base)
    draft = scratch / "model"
    draft.mkdir()
    copy_files(source, draft)
    copy_files(source, draft, [CONFIG, GENERATION_CONFIG, "adapter_config.json", BASE_RECORD, *_OWN_FILES])
    if spec.adapter:
        copy_adapter(spec, draft, order.dtype)
        copy_files(source, draft, [OVERRIDES_FILE])
    else:
        copy_whole(source, draft, order.dtype, may_move=source.is_relative_to(scratch))
    _drop_local_paths(draft)

    task = Task.saved_in(draft)
    template, saved_template = _templates_of(spec)
    if template and task.system and saved_template == template.tokenizer.chat_template:  # An earlier release saved it.
        saved_template = template.for_other_programs(task.system)
        write_chat_template(saved_template, draft)
    if training:
        write_json(draft / TRAINING_RECORD, dict(training))
    gguf = order.converter.file_name if order.converter else None
    Card(order.name, spec, task, training, template, gguf).write(draft)
    if not spec.adapter and not spec.is_classifier:
        write_modelfile(draft, f"./{gguf}" if gguf else ".", template, saved_template, task.system)
    follow_umask(draft)
    return draft


def add_gguf(draft: Path, name: str, converter: Converter) -> None:
    spec = resolve_model(str(draft), "RUN")
    template, _ = _templates_of(spec)
    converter.convert(draft, name, spec.has_tower, _own_end_id(template))


def _write_merged(spec: ModelSpec, target: Path) -> None:
    lm = load_weights(spec, classifier=spec.is_classifier, merge=True)
    tokenizer = spec.load_tokenizer()
    if spec.is_classifier:
        lm.config.pad_token_id = tokenizer.pad_token_id
    adapter = Path(spec.adapter or "")
    base = base_files.local_folder(spec.base, spec.revision)
    save_whole(lm, None, spec, base, target)
    if base:
        copy_files(base, target)
    copy_files(adapter, target, ["*processor_config.json", *_OWN_FILES])
    template, saved_template = _templates_of(spec)
    save_tokenizer(tokenizer, saved_template, target, spec.remote_code)
    if not spec.is_classifier:
        save_generation_config(lm, template, spec, target)


def _templates_of(spec: ModelSpec) -> tuple[Template | None, Any]:
    """Returns the model's `Template`, if it has a chat template that works, and that chat template as it is stored."""
    saved = None
    with suppress(InputError):  # A missing tokenizer or a broken template is no reason not to export.
        tokenizer = spec.load_tokenizer()
        saved = tokenizer.chat_template
        image_processor = load_image_processor(spec, tokenizer, Images())
        saved = tokenizer.chat_template
        if saved:
            return Template(tokenizer, image_processor=image_processor), saved
    return None, saved


def _own_end_id(template: Template | None) -> int | None:
    if template and template.end and template.end != template.tokenizer.eos_token:
        return template.tokenizer.convert_tokens_to_ids(template.end)
    return None


def _drop_local_paths(folder: Path) -> None:
    """Removes from a folder's configs the local paths that older versions of transformers noted there."""

    def without_paths(settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        return {key: without_paths(value) for key, value in settings.items() if not _is_local_path(key, value)}

    for name in (CONFIG, "tokenizer_config.json"):
        content = read_json(folder / name)
        if without_paths(content) != content:
            write_json(folder / name, without_paths(content))


def _is_local_path(key: str, value: Any) -> bool:
    return key.endswith(("name_or_path", "_file")) and isinstance(value, str) and os.path.isabs(value)
