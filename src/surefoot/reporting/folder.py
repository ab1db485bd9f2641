"""The run folder, and its files of JSON lines."""

import json
import math
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DIAGNOSIS = "stopped/diagnosis.json"
BATCH = "stopped/batch.jsonl"
CHANGES = "changes.jsonl"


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

    @property
    def changes(self) -> list[dict[str, Any]]:
        """One record per setting, piece of code or data that had changed when the run was resumed."""
        return read_lines(self.path / CHANGES)

    def __fspath__(self) -> str:
        return str(self.path)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A last line that a kill cut short is left out."""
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
    with staging.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(lines)
    staging.replace(path)


def replace_folder(staging: Path, target: Path) -> None:
    old = target.with_name(f".{target.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if target.exists():
        target.rename(old)
    staging.rename(target)
    shutil.rmtree(old, ignore_errors=True)


def samples_file(folder: Path, step: int | None, data: str | None = None) -> Path:
    name = "step"
    if data is not None:
        name = "eval-" + re.sub(r"[^\w.-]", "_", data)
    if step is not None:
        name += f"-{step:06d}"
    return folder / "samples" / f"{name}.jsonl"
