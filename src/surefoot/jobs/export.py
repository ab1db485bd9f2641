"""Writes a run's checkpoint, or an adapter, as a folder that plain transformers or PEFT loads."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from surefoot.config import load_config
from surefoot.config.parse import read_yaml
from surefoot.data.template import Template
from surefoot.errors import InputError, RunError
from surefoot.jobs.build import load_options
from surefoot.jobs.inputs import encoder_for
from surefoot.models.loader import ModelLoader
from surefoot.models.processors import save_processor
from surefoot.models.save import drop_invalid_sampling_defaults, save_generation_config, save_model
from surefoot.models.spec import HEAD_FILE, ModelSpec, resolve_model
from surefoot.models.weights import load_weights, silence_transformers
from surefoot.parallel.shard import Placement
from surefoot.parallel.world import World
from surefoot.training.checkpoints import MANIFEST, CheckpointManager, check_same_run


def export(source: Path, target: Path, merge: bool) -> None:
    """`source` is a run's folder (its newest checkpoint), one checkpoint, or a model's or adapter's folder."""
    silence_transformers()
    if not source.is_dir():
        raise InputError(f"There is no folder {source}. Give a run's folder, or one of its checkpoints.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--to {target} exists and is not empty. Choose a new folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
        draft = Path(scratch) / "model"
        if (source / MANIFEST).exists() or any(source.glob("checkpoints/step-*")):
            _write_checkpoint(source.resolve(), draft)
        else:
            found = resolve_model(str(source), "RUN")
            shutil.copytree(found.adapter or found.base, draft)
        spec = resolve_model(str(draft), "RUN")
        if merge and spec.adapter:
            draft = Path(scratch) / "merged"
            _write_merged(spec, draft)
        draft.replace(target)


def _write_checkpoint(source: Path, target: Path) -> None:
    world = World(torch.device("cpu"))
    if (source / MANIFEST).exists():
        run = source.parent.parent
        checkpoints = CheckpointManager(source.parent, world)
        saved = checkpoints.verify(source)
    else:
        run = source
        checkpoints = CheckpointManager(source / "checkpoints", world)
        saved = checkpoints.newest()
    if saved is None:
        raise RunError(f"{source} is damaged. Export another of the run's checkpoints.")
    settings = read_yaml(run / "config.yaml")
    # Neither changes what is written, and each can be refused.
    settings["lora"] = settings.get("lora", {}) | {"base_bits": None}
    settings["loss"] = settings.get("loss", {}) | {"router": None}
    config = load_config(settings)
    spec = resolve_model(config.model, remote_code=config.remote_code, revisions=config.revisions)
    check_same_run(saved, {"model": spec.fingerprint()})
    template = encoder_for(config, spec, saved.state["dialogue"]).template
    loader = ModelLoader(spec, Placement(world), load_options(config, trainable=True), template.image_processor)
    policy = loader.policy(template.tokenizer.pad_token_id)
    loader.place()
    weights = policy.trained_weights()
    checkpoints.load(saved, {f"policy/weight/{name}": weight.detach() for name, weight in weights.items()})
    save_model(policy, weights, template, spec, target)


def _write_merged(spec: ModelSpec, target: Path) -> None:
    lm = load_weights(spec, classifier=spec.is_classifier, merge=True)
    tokenizer = spec.load_tokenizer()
    if spec.is_classifier:
        lm.config.pad_token_id = tokenizer.pad_token_id
    drop_invalid_sampling_defaults(lm)
    lm.save_pretrained(target)
    tokenizer.save_pretrained(target)
    adapter = Path(spec.adapter or "")
    has_stop_ids = (adapter / "generation_config.json").exists()
    if not spec.is_classifier and not has_stop_ids and tokenizer.chat_template:
        with suppress(InputError):  # A broken template shows no end of a turn, and is no reason not to merge.
            save_generation_config(lm, Template(tokenizer), target)
    if spec.has_tower:
        save_processor(spec, None, target)
    for file in [*adapter.glob("*processor_config.json"), *adapter.glob(HEAD_FILE)]:
        shutil.copyfile(file, target / file.name)
