"""Writes a `Model` as a folder that any reader of its base reads too."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from surefoot.data.template import Template
from surefoot.errors import log
from surefoot.internals import as_stored, unused_names
from surefoot.models import base_files, quantized
from surefoot.models.base_files import GENERATION_CONFIG, find_file, read_json, write_json
from surefoot.models.lora import adapter_files
from surefoot.models.model import Model
from surefoot.models.overrides import OVERRIDES_FILE
from surefoot.models.patches.processors import save_processor
from surefoot.models.saving import base_record, weight_files
from surefoot.models.saving.tokenizer_files import save_tokenizer
from surefoot.models.spec import HEAD_FILE, ModelSpec
from surefoot.parallel.shard import full_tensor

PART_BYTES = 2**31


def save_model(
    model: Model,
    weights: Mapping[str, Tensor],
    template: Template,
    spec: ModelSpec,
    target: Path,
    system: str | None = None,
) -> None:
    """Saves a model with `weights` in place of its trained ones. All workers call this, and the first one writes.

    `system` becomes the default system message of the saved chat template.
    """
    world = model.backbone.placement.world
    if not model.adapter:
        weights = {**model.backbone.weights, **weights}
    # The first worker may not have room for a large sharded model, so all but its last part is written as it comes.
    is_in_parts = model.backbone.sharded and not model.adapter
    tensors: dict[str, Tensor] = {}
    unwritten_bytes = 0

    @with_os_errors()
    def write_part() -> None:
        weight_files.write_part(as_stored(model.backbone.lm, tensors), target)
        tensors.clear()

    for name, weight in weights.items():
        is_head = name.startswith("heads.")  # Heads come last, and stay in the last part.
        if is_in_parts and unwritten_bytes >= PART_BYTES and not is_head:
            world.on_main(write_part)
            unwritten_bytes = 0
        full = full_tensor(weight, torch.float32)
        unwritten_bytes += full.nbytes
        if world.is_main:
            tensors["score.weight" if is_head else name.removeprefix("lm.")] = full.cpu().contiguous()
    world.on_main(lambda: _write(model, tensors, template, spec, target, system))


@contextmanager
def with_os_errors() -> Iterator[None]:
    """Raises `OSError` for a full disk, which safetensors and tokenizers report under other names."""
    try:
        yield
    except Exception as error:
        if "(os error " in str(error) and not isinstance(error, OSError):
            raise OSError(str(error)) from None
        raise


@with_os_errors()
def _write(
    model: Model, tensors: dict[str, Tensor], template: Template, spec: ModelSpec, target: Path, system: str | None
) -> None:
    lm = model.backbone.lm
    target.mkdir(parents=True, exist_ok=True)
    base = base_files.local_folder(spec.base, spec.revision)
    if model.head and lm.get_output_embeddings() is not None:  # It is no classifier, so it has no place for a head.
        save_file({"score.weight": tensors.pop("score.weight")}, target / HEAD_FILE)
    if model.adapter:
        adapter_files.save(lm, model.adapter, tensors, spec.base, target, portable=True, revision=spec.revision)
        if spec.overrides:
            write_json(target / OVERRIDES_FILE, dict(spec.overrides))
            log.info(f"Other programs do not read an adapter's {OVERRIDES_FILE}. For them, `surefoot export --merge`.")
    else:
        buffers = dict(lm.named_buffers())
        stored = {name: buffers[name] for name in lm.state_dict() if name in buffers}
        save_whole(lm, stored | tensors, spec, base, target)
    if base:
        base_files.copy_files(base, target)
    if model.backbone.vision:
        save_processor(model.backbone.vision.image_processor, target)
    save_tokenizer(template.tokenizer, template.for_other_programs(system), target, spec.remote_code)
    if not model.head:
        added = save_generation_config(lm, template, spec, target)
        if added and model.adapter:
            log.info(
                f"transformers and PEFT take an adapter's stop tokens from its base, which lacks {template.end}. Give "
                "`generate` the adapter folder's generation_config.json, or use `surefoot export --merge`."
            )
    follow_umask(target)


def follow_umask(folder: Path) -> None:
    """Gives a folder's safetensors files, which are created private, the permissions that the umask gave the folder."""
    for file in folder.glob("*.safetensors"):
        with suppress(OSError):  # Some file systems have no modes.
            file.chmod(folder.stat().st_mode & 0o666)


def save_whole(lm: Any, tensors: dict[str, Tensor] | None, spec: ModelSpec, base: Path | None, target: Path) -> None:
    """Writes a whole model's config and fp32 weights, by default its own. `base` is None if its folder is gone."""
    from transformers import GenerationConfig

    settings = getattr(lm, "generation_config", None)
    lm.generation_config = GenerationConfig()  # transformers refuses to save some settings that it loads.
    try:
        lm.save_pretrained(target, state_dict=tensors)
    finally:
        lm.generation_config = settings
    (target / GENERATION_CONFIG).unlink(missing_ok=True)
    stored = {}
    if base:
        base_files.restore_config(lm.config, base, target)
        stored = weight_files.mapped_tensors(base)
    # A classifier is another architecture, and a quantised base's extra tensors are its scales.
    is_like_base = lm.get_output_embeddings() is not None and not quantized.scheme_of(spec.config)
    if is_like_base and (unused := unused_names(lm, stored)):
        weight_files.add_tensors({name: stored[name] for name in unused}, target)
    weight_files.join_parts(target)
    base_record.measure(lm, spec, stored, weight_files.mapped_tensors(target)).save(target)


def save_generation_config(lm: Any, template: Template | None, spec: ModelSpec, target: Path) -> bool:
    """Saves a generation config with the sampler's stop tokens. Returns whether the model's own lacked a turn's end."""
    from transformers import GenerationConfig

    settings = getattr(lm, "generation_config", None) or GenerationConfig()
    file = spec.adapter and find_file(spec.adapter, GENERATION_CONFIG, spec.adapter_revision)
    file = file or find_file(spec.base, GENERATION_CONFIG, spec.revision)
    if file:
        content = read_json(file)
    else:
        content = settings.to_diff_dict()
    configured = content.get("eos_token_id")
    if isinstance(configured, int):
        configured = [configured]
    configured = list(configured or ())
    added = []
    if template:
        added = sorted(template.stop_ids(configured) - set(configured))
    if added:
        content["eos_token_id"] = configured + added
        content.pop("_from_model_config", None)  # Or transformers may make it anew from config.json.
    write_json(target / GENERATION_CONFIG, content)
    return bool(template and template.end and template.tokenizer.convert_tokens_to_ids(template.end) in added)
