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
from surefoot.models.folders import HEAD_FILE, Folder, find
from surefoot.models.load import load_weights, quieten_transformers
from surefoot.models.processors import save_processor
from surefoot.models.roles import load_roles
from surefoot.models.save import drop_invalid_sampling_defaults, save_generation_config, save_model
from surefoot.parallel.shard import Placement
from surefoot.parallel.world import World
from surefoot.training.checkpoints import MANIFEST, Checkpoints, check_same_run
from surefoot.training.inputs import encoder_for


def export(source: Path, target: Path, merge: bool) -> None:
    """`source` is a run's folder (its newest checkpoint), one checkpoint, or a model's or adapter's folder."""
    quieten_transformers()
    if not source.is_dir():
        raise InputError(f"There is no folder {source}. Give a run's folder, or one of its checkpoints.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--to {target} exists and is not empty. Choose a new folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
        draft, merged = Path(scratch) / "model", Path(scratch) / "merged"
        if (source / MANIFEST).exists() or any(source.glob("checkpoints/step-*")):
            _write_checkpoint(source.resolve(), draft)
        else:
            found = find(str(source), "RUN")
            shutil.copytree(found.adapter or found.base, draft)
        folder = find(str(draft), "RUN")
        if merge and folder.adapter:
            _write_merged(folder, merged)
        (merged if merged.exists() else draft).replace(target)


def _write_checkpoint(source: Path, target: Path) -> None:
    is_one = (source / MANIFEST).exists()
    run, world = source.parent.parent if is_one else source, World(torch.device("cpu"))
    checkpoints = Checkpoints(run / "checkpoints", world)
    saved = checkpoints.verify(source) if is_one else checkpoints.newest()
    if saved is None:
        raise RunError(f"{source} is damaged. Export another of the run's checkpoints.")
    settings = read_yaml(run / "config.yaml")
    # Neither changes what is written, and each can be refused.
    settings["lora"] = settings.get("lora", {}) | {"base_bits": None}
    settings["loss"] = settings.get("loss", {}) | {"router": None}
    config = load_config(settings)
    folder = find(config.model, remote_code=config.remote_code)
    check_same_run(saved, {"model": folder.fingerprint()})
    template = encoder_for(config, folder, saved.state["dialogue"]).template
    policy = load_roles(config, folder, template, Placement(world), (), {}, 0).models["policy"]
    weights = policy.trained_weights()
    checkpoints.load(saved, {f"policy/weight/{name}": weight.detach() for name, weight in weights.items()})
    save_model(policy, weights, template, folder.base, target)


def _write_merged(folder: Folder, target: Path) -> None:
    lm, tokenizer = load_weights(folder, classifier=folder.is_classifier, merge=True), folder.load_tokenizer()
    if folder.is_classifier:
        lm.config.pad_token_id = tokenizer.pad_token_id
    drop_invalid_sampling_defaults(lm)
    lm.save_pretrained(target)
    tokenizer.save_pretrained(target)
    adapter = Path(folder.adapter or "")
    has_stop_ids = (adapter / "generation_config.json").exists()
    if not folder.is_classifier and not has_stop_ids and tokenizer.chat_template:
        with suppress(InputError):  # A broken template shows no end of a turn, and is no reason not to merge.
            save_generation_config(lm, Template(tokenizer), target)
    if folder.has_tower:
        save_processor(folder.base, None, target)
    for file in [*adapter.glob("*processor_config.json"), *adapter.glob(HEAD_FILE)]:
        shutil.copyfile(file, target / file.name)
