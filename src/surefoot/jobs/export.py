"""Writes a run's checkpoint, or an adapter, as a folder that plain transformers or PEFT loads."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from surefoot.config.stored import MANIFEST
from surefoot.data.task import TASK_FILE
from surefoot.data.template import Template
from surefoot.errors import InputError, log
from surefoot.jobs.checkpoint_models import write_checkpoint
from surefoot.models.processors import save_processor
from surefoot.models.save import drop_invalid_sampling_defaults, save_generation_config
from surefoot.models.spec import HEAD_FILE, ModelSpec, resolve_model
from surefoot.models.weights import load_weights, silence_transformers
from surefoot.reporting.folder import Run


def export(source: Path, target: Path, merge: bool, best: bool = False) -> None:
    """`source` is a run's folder (its newest or best checkpoint), one checkpoint, or a model's or adapter's folder."""
    silence_transformers()
    if not source.is_dir():
        raise InputError(f"There is no folder {source}. Give a run's folder, or one of its checkpoints.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--to {target} exists and is not empty. Choose a new folder.")
    if best:
        source = _best_checkpoint(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
        draft = Path(scratch) / "model"
        if (source / MANIFEST).exists() or any(source.glob("checkpoints/step-*")):
            write_checkpoint(source, draft)
        else:
            found = resolve_model(str(source), "RUN")
            shutil.copytree(found.adapter or found.base, draft)
        spec = resolve_model(str(draft), "RUN")
        if merge and spec.adapter:
            draft = Path(scratch) / "merged"
            _write_merged(spec, draft)
        draft.replace(target)


def _best_checkpoint(folder: Path) -> Path:
    run = Run(folder)
    if not run.checkpoints:
        raise InputError(f"--best needs a run's folder, and {folder} has no checkpoints/.")
    if run.best is None:
        raise InputError(
            f"No checkpoint of {folder} has been scored, so none is the best. Leave --best out for the newest, or "
            "train with eval.holdout and eval.every."
        )
    log.info(f"The best checkpoint by {run.metric} is {run.best}")
    return run.best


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
    for file in [*adapter.glob("*processor_config.json"), *adapter.glob(HEAD_FILE), *adapter.glob(TASK_FILE)]:
        shutil.copyfile(file, target / file.name)
