"""Turns a checkpoint into a model's folder: for `surefoot export`, and wherever a model is asked for."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from surefoot.config import Config, load_config
from surefoot.data.rows.task import Task
from surefoot.data.template import Template
from surefoot.errors import InputError, first_line, log
from surefoot.jobs.loading import WRITTEN_TOKENS, compute_dtype, encoder_for, load_options, policy_spec, task_for
from surefoot.jobs.model_sources import MODEL, KeptModels
from surefoot.models.base_files import write_cached
from surefoot.models.loader import ModelLoader
from surefoot.models.model import Model
from surefoot.models.saving.kept import KEPT, keep, with_four_bit_base
from surefoot.models.saving.proof import prove
from surefoot.models.saving.save import save_model
from surefoot.models.spec import ModelSpec
from surefoot.parallel.shard import Placement
from surefoot.parallel.world import World
from surefoot.runs.checkpoints import CheckpointManager, check_same_run, open_checkpoint
from surefoot.runs.folder import Run
from surefoot.runs.stored import MANIFEST, checkpoints_in


def model_folder(name: str) -> str:
    """Returns a loadable model name: as given, or for a checkpoint or unfinished run, a cached export of its model."""
    source = _checkpoint_named(name)
    if source is None:
        return name
    # The manifest has each file's checksum. An adapter names a base inside its run, so the path counts too.
    digest = hashlib.sha256((source / MANIFEST).read_bytes() + bytes(source)).hexdigest()[:12]
    cached_name = f"{source.parent.parent.name}-{source.name}-{digest}"
    try:
        target = write_cached(cached_name, f"Writing the model of {source}", partial(write_checkpoint, source))
    except OSError as error:
        raise InputError(
            f"The model of {source} could not be written into $HF_HOME/surefoot ({first_line(error)}). Write it "
            f"elsewhere with `surefoot export {source} --to DIR`."
        ) from None
    return str(target)


def _checkpoint_named(name: str) -> Path | None:
    path = Path(name).expanduser().resolve()
    if not name or any((path / part).exists() for part in ("final", "config.json", "adapter_config.json")):
        return None
    if (path / MANIFEST).is_file():
        return path
    if checkpoints_in(path / "checkpoints"):
        return open_checkpoint(path, World(torch.device("cpu"))).path
    return None


def warn_if_taken_further(name: str) -> None:
    run = Run(Path(name).expanduser())
    newest = max(run.checkpoints, default=0)
    if newest and run.final_step is not None and run.final_step < newest:
        log.warning(f"{run.final} holds step {run.final_step}. For step {newest}, give {run.checkpoints[newest]}.")


def write_checkpoint(source: Path, target: Path) -> None:
    """Writes the model of a checkpoint as a folder."""
    world = World(torch.device("cpu"))
    saved = open_checkpoint(source, world)
    run = Run(saved.path.parent.parent)
    settings = run.settings
    settings["loss"] = settings.get("loss", {}) | {"router": None}  # It changes nothing that is written.
    # The run may have changed the model's config since this checkpoint.
    settings["model_config"] = saved.state.get("definition", {}).get("settings", {}).get("model_config", {})
    config = load_config(settings)
    start = model_folder(KeptModels(run.path, settings).find(MODEL, config.model))
    spec = policy_spec(config, start)
    check_same_run(saved, {"model": spec.fingerprint()})
    if config.lora.rank:
        spec = keep_start(spec, config, run.path / KEPT, world.device)
    template = encoder_for(config, spec, saved.state["dialogue"]).template
    template.teacher_stops = frozenset(saved.state.get("teacher_stops", ()))
    options = load_options(config, trainable=True, written_tokens=saved.identity.get(WRITTEN_TOKENS, ()))
    options = replace(options, lora=config.lora.updated({"base_bits": None}))  # The kept base has 4 bits.
    loader = ModelLoader(spec, Placement(world), options, template.image_processor)
    policy = loader.policy(template.tokenizer.pad_token_id)
    loader.place()
    weights = policy.trained_weights()
    tensors = {f"policy/weight/{name}": weight.detach() for name, weight in weights.items()}
    CheckpointManager(saved.path.parent, world).load(saved, tensors)
    save_proven(policy, weights, template, spec, task_for(config, start), target)


def keep_start(spec: ModelSpec, config: Config, folder: Path, device: torch.device) -> ModelSpec:
    """Keeps a run's starting model in `folder`, in 4 bits for QLoRA, and returns the spec that points to it."""
    spec = keep(spec, folder, MODEL)
    if not config.lora.base_bits:
        return spec
    return with_four_bit_base(spec, folder, Placement(World(device), compute_dtype(config)))


def save_proven(
    model: Model, weights: Mapping[str, Tensor], template: Template, spec: ModelSpec, task: Task, target: Path
) -> None:
    """Saves a model with its prompt format, and with test scores that a load must reproduce. All workers call this."""
    world = model.backbone.placement.world
    proof = prove(model, weights, spec, template.tokenizer)
    save_model(model, weights, template, spec, target, system=task.system)
    world.on_main(lambda: task.save(target))
    world.on_main(lambda: proof.save(target))
