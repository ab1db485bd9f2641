"""The run folder: who may write to it, and its files of JSON lines."""

import fcntl
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from surefoot.config import Config, DataSpec, dump_config
from surefoot.config.paths import with_absolute_paths
from surefoot.data import write_rows
from surefoot.errors import InputError
from surefoot.groups import Group

_HEADER = "# Every setting of this surefoot run. `surefoot train config.yaml` repeats or resumes it.\n"
_OURS = ("config.yaml", "metrics.jsonl", "eval.jsonl", "checkpoints", "final")


@dataclass(frozen=True)
class Run:
    """A run's folder, as `surefoot.train` returns it."""

    path: Path

    @property
    def final(self) -> Path:
        """The trained model or adapter."""
        return self.path / "final"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One record per step."""
        return read_lines(self.path / "metrics.jsonl")

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """One record per evaluation and data set."""
        return read_lines(self.path / "eval.jsonl")

    def __fspath__(self) -> str:
        return str(self.path)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A last line that a kill cut short is left out."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def as_line(record: Mapping[str, Any]) -> str:
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()
    }
    return json.dumps(finite, ensure_ascii=False, default=str) + "\n"


def write_atomically(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(lines)
    draft.replace(path)


def replace_folder(draft: Path, target: Path) -> None:
    old = target.with_name(f".{target.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if target.exists():
        target.rename(old)
    draft.rename(target)
    shutil.rmtree(old, ignore_errors=True)


def samples_file(folder: Path, step: int | None, data: str | None = None) -> Path:
    parts = [
        "step" if data is None else "eval-" + re.sub(r"[^\w.-]", "_", data),
        *([] if step is None else [f"{step:06d}"]),
    ]
    return folder / "samples" / f"{'-'.join(parts)}.jsonl"


def write_samples(path: Path, step: int, groups: Sequence[Group]) -> None:
    records = (
        {
            "step": step,
            "row": group.example.where,
            "source": group.example.source,
            "sample": sibling,
            "prompt": group.example.prompt,
            "completion": completion.text,
            **({"turns": completion.turns} if completion.turns else {}),
            "answer": group.example.gold if len(str(group.example.gold)) < 1000 else None,
            "tokens": len(completion.tokens),
            "stop": completion.stop,
            "reward": completion.reward,
            "rewards": {
                name: {"value": score.value, "status": score.status}
                | ({"detail": score.detail} if score.detail else {})
                for name, score in completion.scores.items()
            },
        }
        for group in groups
        for sibling, completion in enumerate(group.completions)
    )
    write_atomically(path, map(as_line, records))


class RunWriter:
    """Only the first worker has one that writes."""

    def __init__(self, path: Path, writes: bool) -> None:
        self.path, self.writes = path, writes
        self.lock: IO[str] | None = None

    def claim(self) -> None:
        settings = self.path / "config.yaml"
        try:
            is_run = settings.is_file() and settings.read_bytes().startswith(_HEADER[:36].encode())
            if not is_run and (found := [name for name in _OURS if (self.path / name).exists()]):
                raise InputError(
                    f"output={self.path} holds {found[0]}, which no run of ours wrote. Choose another folder."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock = (self.path / ".lock").open("w")
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"output={self.path} is in use by another run. Stop that, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(
                f"output={self.path} cannot be written: {error.strerror}. Choose another folder."
            ) from None

    def close(self) -> None:
        if self.lock:
            self.lock.close()

    def begin(self, config: Config, step: int) -> None:
        """Forgets what was recorded after the checkpoint of `step`, since those steps are done again."""
        write_atomically(
            self.path / "config.yaml", [_HEADER, dump_config(with_absolute_paths(self._with_rows_saved(config)))]
        )
        last = step or -1  # With no checkpoint, the evaluation before training is done again too.
        for path in (self.path / "metrics.jsonl", self.path / "eval.jsonl"):
            write_atomically(path, [as_line(record) for record in read_lines(path) if record["step"] <= last])
        for path in self.path.glob("samples/*-[0-9][0-9][0-9][0-9][0-9][0-9]*.jsonl"):
            if (number := path.stem.rpartition("-")[2]).isdigit() and int(number) > last:
                path.unlink()

    def _with_rows_saved(self, config: Config) -> Config:
        """Lists of rows from Python become files, so that config.yaml alone repeats the run."""

        def saved(part: str, specs: list[DataSpec]) -> dict[str, list[DataSpec]]:
            files = [self.path / "rows" / part / f"data{index or ''}.jsonl" for index in range(len(specs))]
            for spec, file in zip(specs, files, strict=True):
                if isinstance(spec.rows, list) and all(isinstance(row, Mapping) for row in spec.rows):
                    write_rows(file, spec.rows)
                    specs = [DataSpec(name=str(file), weight=spec.weight) if each is spec else each for each in specs]
            return {"data": specs}

        held_out = config.eval.model_copy(update=saved("eval", config.eval.data))
        return config.model_copy(update=saved("train", config.data) | {"eval": held_out})

    def append(self, name: str, record: Mapping[str, Any]) -> None:
        if self.writes:
            with (self.path / name).open("a", encoding="utf-8") as file:
                file.write(as_line(record))
                file.flush()
                os.fsync(file.fileno())  # A checkpoint must never be ahead of its metrics.

    def samples(self, step: int, groups: Sequence[Group], data: str | None = None) -> None:
        if self.writes and groups:
            write_samples(samples_file(self.path, step, data), step, groups)
