"""The run folder, and its files of JSON lines."""

import json
import math
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DIAGNOSIS, BATCH = "stopped/diagnosis.json", "stopped/batch.jsonl"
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
        """One record per setting, piece of code or data that was another when the run was resumed."""
        return read_lines(self.path / CHANGES)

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
