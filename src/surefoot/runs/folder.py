"""The run folder, and its files of JSON lines."""

import copy
import json
import math
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from surefoot.config.parse import read_yaml
from surefoot.links import link_or_copy
from surefoot.runs.ranking import Ranking
from surefoot.runs.stored import checkpoints_in

DIAGNOSIS = "stopped/diagnosis.json"
BATCH = "stopped/batch.jsonl"
CHANGES = "changes.jsonl"
ORIGIN = "origin.json"
EVALUATION = "evaluation.json"
"""The file in which `surefoot eval` stores its results."""
FINAL_STEP = "step.txt"
"""The file in `final/` that records the model's step."""
_SAVED_FILE = re.compile(
    r"(model(-\d+(-of-\d+)?)?|adapter_model|score)\.safetensors(\.index\.json)?|__\d+_\d+\.distcp|\.metadata"
    r"|((adapter|generation|tokenizer|(video_)?(pre)?processor)_)?config\.json|chat_template\.(jinja|json)|tokenizer\.model"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken|surefoot|proof|base_model|manifest)\.json"
    r"|(merges|vocab|step)\.txt|additional_chat_templates|trainer_state|kept-models"
)
"""Matches the files of a model or a checkpoint. A leftover from an earlier save could corrupt a new one."""


@dataclass(frozen=True, init=False)
class Run:
    """A run's folder, as `surefoot.train` returns it. `Run("runs/demo-0")` opens an earlier one."""

    path: Path

    def __init__(self, path: str | Path) -> None:
        object.__setattr__(self, "path", Path(path))  # The class is frozen.

    @property
    def final(self) -> Path:
        """The folder of the trained model or adapter."""
        return self.path / "final"

    @property
    def final_step(self) -> int | None:
        """The step of the model in the run's `final` folder. It lags while a finished run is being extended."""
        if (self.final / FINAL_STEP).is_file():
            return int((self.final / FINAL_STEP).read_text())
        if self.final.is_dir():  # The first release did not write it down.
            return len(self.metrics)
        return None

    @property
    def checkpoints(self) -> dict[int, Path]:
        """The folder of each checkpoint by its step, oldest first."""
        return checkpoints_in(self.path / "checkpoints")

    @property
    def best(self) -> Path | None:
        """The best checkpoint by `eval.metric`, usable wherever a model is asked for. None if none is scored."""
        if self.best_step is None:
            return None
        return self.checkpoints[self.best_step]

    @property
    def best_step(self) -> int | None:
        """The step of the best checkpoint, or None if none is scored."""
        return self.ranking.best(among=self.checkpoints)

    @property
    def ranking(self) -> Ranking:
        """The run's evaluations, ranked by `eval.metric`."""
        return Ranking.of(self.evaluations, self.changes, self.metric)

    @property
    def metric(self) -> str:
        """The run's `eval.metric` setting."""
        return self.settings.get("eval", {}).get("metric", "score")

    @property
    def settings(self) -> dict[str, Any]:
        """The run's settings, from `config.yaml`."""
        file = self.path / "config.yaml"
        if not file.is_file():
            return {}
        return copy.deepcopy(_parsed(file, file.read_bytes()))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The training metrics, with one record per step."""
        return read_lines(self.path / "metrics.jsonl")

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """The evaluation results, with one record per evaluation and data set."""
        return read_lines(self.path / "eval.jsonl")

    @property
    def changes(self) -> list[dict[str, Any]]:
        """One record per setting, piece of code or data that had changed when the run was resumed."""
        return read_lines(self.path / CHANGES)

    @property
    def origin(self) -> dict[str, Any] | None:
        """The `run` and `step` that this run branched from with `resume_from`, or None."""
        return next(iter(read_lines(self.path / ORIGIN)), None)

    @property
    def state(self) -> str:
        """The run's state in words: finished, stopped or not finished."""
        final_step = self.final_step
        reached = max([len(self.metrics), *(change["step"] for change in self.changes)])
        is_stopped = (self.path / DIAGNOSIS).exists()
        if final_step is not None and not is_stopped and reached <= final_step:
            return "finished"
        state = "stopped" if is_stopped else "not finished"
        if final_step is not None:
            state += f"; final/ holds step {final_step}"
        return state

    def __fspath__(self) -> str:
        return str(self.path)


@lru_cache(maxsize=16)
def _parsed(file: Path, content: bytes) -> dict[str, Any]:
    """Parses a YAML file once for each `content`, since YAML is slow to read."""
    return read_yaml(file)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Reads a JSON Lines file, if it exists. A last line that a kill cut short is left out."""
    if not path.exists():
        return []
    complete_lines = path.read_bytes().split(b"\n")[:-1]
    return [json.loads(line) for line in complete_lines]


def as_line(record: Mapping[str, Any]) -> str:
    finite = dict(record)
    for key, value in record.items():
        if isinstance(value, float) and not math.isfinite(value):
            finite[key] = None
    return json.dumps(finite, ensure_ascii=False, default=str) + "\n"


def write_atomically(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = path.with_name(f".{path.name}.partial")
    try:
        with staging.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(lines)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def replace_folder(staging: Path, target: Path) -> None:
    """Replaces the folder `target` with `staging`, and keeps any files that the user has put there."""
    old = target.with_name(f".{target.name}.old")
    if old.exists() and not target.exists():  # An earlier attempt was killed between the two renames.
        old.rename(target)
    shutil.rmtree(old, ignore_errors=True)
    if target.exists():
        carry_users_files(target, staging)
        target.rename(old)
    staging.rename(target)
    shutil.rmtree(old, ignore_errors=True)


def carry_users_files(source: Path, target: Path) -> None:
    """Links into `target` everything in a saved model's or a checkpoint's folder that surefoot did not write."""
    for path in source.iterdir():
        if _SAVED_FILE.fullmatch(path.name):
            continue
        copy = target / path.name
        target.mkdir(exist_ok=True)
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, copy, symlinks=True, copy_function=link_or_copy, dirs_exist_ok=True)
            continue
        copy.unlink(missing_ok=True)
        if path.is_symlink():
            copy.symlink_to(path.readlink())
        else:
            link_or_copy(path, copy)


def samples_file(folder: Path, step: int | None, data: str | None = None) -> Path:
    name = "step"
    if data is not None:
        name = "eval-" + re.sub(r"[^\w.-]", "_", data)
    if step is not None:
        name += f"-{step:06d}"
    return folder / "samples" / f"{name}.jsonl"


def scores_file(folder: Path, step: int | None, data: str) -> Path:
    return folder / "scores" / samples_file(folder, step, data).name


def step_of(file: Path) -> int | None:
    """Returns the step in the name of a samples or scores file, or None if it has none."""
    number = re.search(r"-(\d{6,})$", file.stem)
    if number is None:
        return None
    return int(number[1])


def copy_evaluated_rows(source: Path, target: Path, last_step: int) -> None:
    """Copies the samples and row scores of a run's evaluations up to a step into another run."""
    for file in [*source.glob("samples/eval-*.jsonl"), *source.glob("scores/*.jsonl")]:
        step = step_of(file)
        if step is not None and step <= last_step:
            (target / file.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(file, target / file.relative_to(source))
