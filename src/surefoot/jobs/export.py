"""`surefoot export`: takes a saved model to a finished draft folder, and then publishes that."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from surefoot.errors import InputError, RunError, first_line, log
from surefoot.jobs.checkpoint_models import write_checkpoint
from surefoot.models.base_files import read_json
from surefoot.models.saving.kept import bring_base
from surefoot.models.saving.plain_check import check_plainly
from surefoot.models.saving.save import with_os_errors
from surefoot.models.spec import is_hub_model, resolve_model
from surefoot.models.weights import silence_transformers
from surefoot.parallel.world import World
from surefoot.reporting.summary import best_in_words
from surefoot.runs.checkpoints import open_checkpoint
from surefoot.runs.folder import FINAL_STEP, Run
from surefoot.runs.stored import MANIFEST, checkpoints_in, final_or_itself, is_run_config, run_folder_of
from surefoot.shipping import staging
from surefoot.shipping.draft import Order, add_gguf, write_draft
from surefoot.shipping.gguf import Converter
from surefoot.shipping.hub import Repository
from surefoot.shipping.training_record import TRAINING_RECORD, record_of
from surefoot.shipping.weights import DTYPES

_UNSENT = ".not-uploaded"
"""This file marks an export whose upload has not ended, and holds a digest that identifies the export."""


def export(
    source: Path,
    target: Path,
    merge: bool,
    best: bool = False,
    *,
    dtype: str | None = None,
    gguf: str | None = None,
    push: str | None = None,
    public: bool = False,
) -> None:
    """Exports a run's newest or best checkpoint, a given checkpoint, or a model's or adapter's folder."""
    silence_transformers()
    if not source.is_dir():
        raise InputError(f"There is no folder {source}. Give a run's folder, or one of its checkpoints.")
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"--dtype {dtype} is not one of {', '.join(DTYPES)}.")
    if public and push is None:
        raise InputError("--public says how to upload, so it needs --push OWNER/NAME.")
    converter = None if gguf is None else Converter.find(gguf)
    repository = None if push is None else Repository(push, public)
    folder = target.resolve()
    order = Order(push or folder.name, merge or bool(converter), dtype, converter)
    with _as_run_error(f"Nothing was written to {target}."):
        source = _chosen(source, best)
        digest = hashlib.sha256(os.fsencode(repr((source, order)))).hexdigest()
        is_written = bool(repository) and (folder / _UNSENT).is_file() and (folder / _UNSENT).read_text() == digest
        if not is_written:
            _write(source, folder, order, repository, digest)
    if repository:
        with _as_run_error(f"{target} is complete, and the same command uploads it."):
            if is_written:
                repository.open()
            repository.upload(folder)
            (folder / _UNSENT).unlink()


def _write(source: Path, target: Path, order: Order, repository: Repository | None, digest: str) -> None:
    staging.remove_leftovers(target)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--to {target} exists and is not empty. Choose a new folder.")
    with staging.scratch_for(target) as scratch:
        saved = source
        if (source / MANIFEST).exists():
            saved = scratch / "saved"
            write_checkpoint(source, saved)
        spec = resolve_model(str(saved), "RUN")
        if order.converter and spec.is_classifier:
            raise InputError(f"{source} is {spec.kind}, whose head a GGUF would not hold. Leave --gguf out.")
        if repository and spec.adapter and not order.merge and not is_hub_model(spec.base):
            raise InputError(f"The base of this adapter is {spec.base}, which nobody on the Hub has. Add --merge.")
        if repository:
            repository.open()
        draft = write_draft(spec, order, _training_record(source), scratch)
        _check(draft, source, order)
        if order.converter:
            add_gguf(draft, order.name, order.converter)
        if spec.adapter and not order.merge:
            bring_base(draft, spec.base, target)
        if repository:
            (draft / _UNSENT).write_text(digest)
        staging.publish(draft, target)


def _check(draft: Path, source: Path, order: Order) -> None:
    written = replace(resolve_model(str(draft), "RUN"), given=f"The export of {source}")
    is_rounded = order.dtype in ("bf16", "fp16") or (not written.adapter and written.config.dtype != torch.float32)
    check_plainly(written, is_rounded)


@contextmanager
def _as_run_error(state: str) -> Iterator[None]:
    """Turns a full disk or an interrupt during an export into a RunError whose message ends with `state`."""
    try:
        with staging.interruptible(), with_os_errors():
            yield
    except KeyboardInterrupt:
        raise RunError(f"Stopped on request. {state}") from None
    except OSError as error:
        raise RunError(f"The export failed ({first_line(error)}). {state}") from None
    except RunError as error:
        raise RunError(f"{error} {state}") from None


def _chosen(source: Path, best: bool) -> Path:
    """Returns the folder to export from `source`: the best or newest checkpoint, or a saved model's own folder."""
    if best:
        source = _best_checkpoint(source)
    if (source / MANIFEST).exists() or checkpoints_in(source / "checkpoints"):
        return open_checkpoint(source, World(torch.device("cpu"))).path
    return final_or_itself(source).resolve()


def _best_checkpoint(folder: Path) -> Path:
    run = Run(folder)
    if not run.checkpoints:
        raise InputError(f"--best needs a run's folder, and {folder} has no checkpoints/.")
    verdict = best_in_words(run, str(run.best))
    if run.best is None:
        problem = verdict or f"No checkpoint of {folder} has been scored, so none is the best."
        raise InputError(f"{problem} Leave --best out for the newest, or train with eval.holdout and eval.every.")
    if run.ranking.has_not_improved:
        log.warning(f"{verdict} The best of them is {run.best}")
    else:
        log.info(verdict)
    return run.best


def _training_record(source: Path) -> dict[str, Any]:
    run = Run(run_folder_of(source))
    if run.path == source or not is_run_config(run.path / "config.yaml"):
        return read_json(source / TRAINING_RECORD)
    step = run.final_step
    if (source / MANIFEST).exists():
        step = int(source.name.removeprefix("step-"))
    elif (source / FINAL_STEP).is_file():
        step = int((source / FINAL_STEP).read_text())
    return record_of(run, step, is_averaged=source.name == "final-ema")
