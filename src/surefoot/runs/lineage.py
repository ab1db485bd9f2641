"""Records which prompts a run and the runs before it have trained on, so that none of them is ever held out."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from surefoot.config import Config
from surefoot.data import DataSet
from surefoot.data.encoded import EncodedDataset
from surefoot.data.holdout import NO_KEYS, held_out_by_seed
from surefoot.data.stream import Stream
from surefoot.errors import InputError
from surefoot.runs.folder import Run
from surefoot.runs.row_scores import read_row_scores, row_keys
from surefoot.runs.stored import MANIFEST, run_folder_of, stored_run

RECORD = "trained-prompts.npz"
EPOCHS_TRACED = 10
"""The most epochs to trace. A data set with a weight below 1 takes several to show all its rows."""


@dataclass(frozen=True)
class Lineage:
    """The earlier training that a job's model has behind it."""

    source: Path
    """The run that is resumed or branched, or else the model, which may be a run or a checkpoint."""
    is_resumed: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        if config.output and stored_run(config.output):
            return cls(Path(config.output), is_resumed=True)
        return cls(Path(config.resume_from or config.model), is_resumed=False)

    @property
    def has_no_record(self) -> bool:
        """Whether the earlier run that this one builds on predates 0.2.0, and so has no record of trained prompts."""
        run = run_folder_of(self.source)
        return not (run / RECORD).is_file() and stored_run(run) is not None

    def presumed_trained(self, config: Config, sets: Sequence[DataSet], keys: Sequence[np.ndarray]) -> np.ndarray:
        """Guesses the hashes of the prompts that an old run with no record trained on: all that it did not hold out."""
        run = Run(run_folder_of(self.source))
        amount = run.settings["eval"]["holdout"]
        files = {spec["name"] for spec in run.settings["data"]}
        scored = {row.key for file in run.path.glob("scores/*.jsonl") for row in read_row_scores(file)}
        trained = [NO_KEYS]
        for spec, data, own in zip(config.data, sets, keys, strict=True):
            is_held = np.array([bool(amount) and key in scored for key in row_keys(data.examples)])
            if not is_held.any() and not files & {spec.name, os.path.abspath(spec.name)}:
                continue
            with suppress(InputError):  # The data may have shrunk.
                drawn = held_out_by_seed(data, amount, run.settings["seed"]) if amount else is_held
                if drawn[is_held].all():  # Then the data is as it was, and this also has the rows beyond eval.rows.
                    is_held = drawn
            trained.append(own[~is_held])
        return np.unique(np.concatenate(trained))


def trained_prompts(source: str | Path) -> np.ndarray:
    """Returns the sorted hashes of the prompts that a run or a checkpoint is recorded to have trained on."""
    run = Run(run_folder_of(source))
    if not (run.path / RECORD).is_file():
        return NO_KEYS
    checkpoint = Path(source).expanduser().resolve()
    if checkpoint.parent.name != "checkpoints":
        checkpoint = max(run.checkpoints.values(), default=checkpoint)
    position = np.inf
    with suppress(OSError, ValueError, KeyError):  # Without its checkpoint, it may have seen every row.
        position = json.loads((checkpoint / MANIFEST).read_bytes())["state"]["position"]
    with np.load(run.path / RECORD) as record:
        return np.unique(record["keys"][record["positions"] < position])


def first_positions_of(sets: Sequence[EncodedDataset], config: Config) -> np.ndarray:
    """Returns each data row's first position in the run's training order, or a lower bound on it."""
    ends = np.cumsum([len(data.groups) for data in sets]).tolist()
    numbered: list[Any] = [
        (range(end - len(data.groups), end), data.weight) for data, end in zip(sets, ends, strict=True)
    ]
    stream = Stream(numbered, sys.maxsize // 2, config.seed, config.batch.shuffle)  # A batch is then an epoch.
    positions = np.full(ends[-1], sys.maxsize)
    for _ in range(EPOCHS_TRACED):
        epoch = stream.next_batch()
        np.minimum.at(positions, np.array(list(epoch.values())), list(epoch))
        if positions.max() < stream.position:
            break
    return positions.clip(max=stream.position)


def write_record(folder: Path, inherited: np.ndarray, keys: np.ndarray, positions: np.ndarray) -> None:
    """Writes the hashes of a run's training prompts, each with its first position in the training order."""
    with (folder / RECORD).open("wb") as file:
        before_the_run = np.full(len(inherited), -1)
        np.savez(file, keys=np.concatenate([inherited, keys]), positions=np.concatenate([before_the_run, positions]))
        file.flush()
        os.fsync(file.fileno())  # No checkpoint may be on the disk without it.
