"""Locks a run folder, and writes its settings, metrics, samples and warnings."""

import fcntl
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from surefoot.config import Config, DataSpec
from surefoot.config.parse import dump_settings, shown_settings, value_of
from surefoot.config.paths import with_absolute_paths
from surefoot.data import write_rows
from surefoot.errors import InputError, log
from surefoot.groups import Group
from surefoot.parallel.world import World
from surefoot.redaction import hide_in_message
from surefoot.runs.folder import (
    BATCH,
    CHANGES,
    DIAGNOSIS,
    ORIGIN,
    as_line,
    read_lines,
    samples_file,
    step_of,
    write_atomically,
)
from surefoot.runs.samples import write_samples
from surefoot.runs.stored import FIRST_RELEASE, HEADER, is_run_config, stored_run

_OURS = ("config.yaml", "metrics.jsonl", "eval.jsonl", "checkpoints", "final", "final-ema")


class _Warnings(logging.Handler):
    """Keeps each distinct warning for the report, also those from before the folder was claimed."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.messages: dict[str, None] = {}
        self.file: Path | None = None

    def write_to(self, file: Path, keep: bool) -> None:
        self.file = file
        if keep:
            self.messages = {line["message"]: None for line in read_lines(file)} | self.messages
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.messages[hide_in_message(record.getMessage())] = None
        self.flush()

    def flush(self) -> None:
        if self.file:
            with suppress(OSError):
                write_atomically(self.file, (as_line({"message": message}) for message in self.messages))


class RunWriter:
    """Writes a run's folder. Every worker has one, but only the first writes anything other than samples."""

    def __init__(self, config: Config, world: World) -> None:
        self.path = Path(config.output or "").expanduser()
        self.images = config.images
        self.world = world
        self.lock: IO[str] | None = None
        self.warnings = _Warnings(logging.WARNING)
        if world.is_main:
            log.addHandler(self.warnings)

    def claim(self) -> None:
        try:
            is_run = is_run_config(self.path / "config.yaml")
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

    @property
    def has_begun(self) -> bool:
        return self.warnings.file is not None

    def close(self) -> None:
        log.removeHandler(self.warnings)
        self.warnings.file = None
        if self.lock:
            self.lock.close()

    def describe(self, config: Config, step: int, changes: Sequence[Mapping[str, Any]]) -> None:
        """Writes the run's config.yaml for the steps after `step`, and records how its settings have changed."""
        # First, so that no kill can leave the new settings without the record of the old ones.
        records = [record for record in read_lines(self.path / CHANGES) if record["step"] <= step] + list(changes)
        if records:
            write_atomically(self.path / CHANGES, map(as_line, records))
        else:
            (self.path / CHANGES).unlink(missing_ok=True)
        header = HEADER
        if (stored := stored_run(self.path)) and stored.is_from_first_release:
            header += FIRST_RELEASE
        settings = dump_settings(shown_settings(with_absolute_paths(self._with_rows_saved(config))))
        write_atomically(self.path / "config.yaml", [header, settings])

    def begin(self, step: int) -> None:
        """Deletes the run's metrics and other records from after `step`, since a resumed run does those steps again."""
        shutil.rmtree((self.path / DIAGNOSIS).parent, ignore_errors=True)
        self.warnings.write_to(self.path / "warnings.jsonl", keep=step > 0)
        if step == 0:
            (self.path / ORIGIN).unlink(missing_ok=True)
        last = step or -1  # With no checkpoint, the evaluation before training is done again too.
        for path in (self.path / "metrics.jsonl", self.path / "eval.jsonl"):
            write_atomically(path, [as_line(record) for record in read_lines(path) if record["step"] <= last])
        for path in [*self.path.glob("samples/*.jsonl"), *self.path.glob("scores/*.jsonl")]:
            if (written_at := step_of(path)) is not None and written_at > last:
                path.unlink()

    def _with_rows_saved(self, config: Config) -> Config:
        """Saves data rows passed from Python as files, and returns a config that names them, to repeat the run."""

        for part, name in {"train": "data", "eval": "eval.data", "pretrain": "pretrain.data"}.items():
            config = config.updated({name: self._save_rows(part, value_of(config, name))})
        return config

    def _save_rows(self, part: str, specs: Sequence[DataSpec]) -> list[DataSpec]:
        saved = list(specs)
        for index, spec in enumerate(specs):
            file = self.path / "rows" / part / f"data{index or ''}.jsonl"
            source = Path(spec.name).resolve()
            if isinstance(spec.rows, list) and all(isinstance(row, Mapping) for row in spec.rows):
                write_rows(file, spec.rows)
                saved[index] = DataSpec(name=str(file), weight=spec.weight, sample=spec.sample)
            elif source.match(f"*/rows/{part}/data*.jsonl") and is_run_config(source.parents[2] / "config.yaml"):
                file = file.with_name(source.name)  # Copied, since the other run may be deleted.
                if source != file.resolve():
                    write_atomically(file, [source.read_text("utf-8")])
                saved[index] = spec.updated({"name": str(file)})
        return saved

    def append(self, name: str, record: Mapping[str, Any]) -> None:
        if not self.world.is_main:
            return
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(as_line(record))
            file.flush()
            os.fsync(file.fileno())  # A checkpoint must never be ahead of its metrics.

    def samples(self, step: int, groups: Sequence[Group], data: str | None = None) -> None:
        if groups:
            write_samples(samples_file(self.path, step, data), step, groups, self.images, self.world)

    def diagnosis(self, record: Mapping[str, Any], batch: Sequence[Group]) -> None:
        write_samples(self.path / BATCH, record["step"], batch, self.images, self.world)
        self.world.on_main(lambda: write_atomically(self.path / DIAGNOSIS, [as_line(record)]))
