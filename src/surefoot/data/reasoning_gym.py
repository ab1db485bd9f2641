"""Rows that the reasoning-gym library generates."""

import dataclasses
import difflib
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from surefoot.config import DataSpec
from surefoot.config.specs import REASONING_GYM
from surefoot.errors import InputError, first_line, import_extra
from surefoot.processes.calls import Failure
from surefoot.processes.pool import ProcessPool
from surefoot.processes.seeding import seed_global_generators

SPLIT_SEEDS = {"train": 0, "validation": 2**29, "test": 2**30}
"""The seed offset of each split. Row i is drawn with `seed + i`, so the offsets are far apart."""
ROWS_PER_REQUEST = 50
REQUEST_SECONDS = 600.0
MEMORY_GB = 8.0


def task_of(spec: DataSpec) -> str:
    return spec.name.removeprefix(REASONING_GYM)


def generate_rows(spec: DataSpec, split: str) -> list[dict[str, Any]]:
    """Generates a reasoning-gym task's rows in a subprocess, as some tasks print or use global random state."""
    if spec.subset:
        raise InputError(f"{spec.name} has no subsets, and the splits {', '.join(SPLIT_SEEDS)}. Choose one of those.")
    generator = RowGenerator(task_of(spec), spec.options, SPLIT_SEEDS[split])
    rows: list[dict[str, Any]] = []
    with closing(ProcessPool(generator, 1, REQUEST_SECONDS, MEMORY_GB)) as pool:
        while chunk := pool.submit("rows_from", len(rows)).result():
            if isinstance(chunk, Failure):
                raise InputError(f"{spec.name}: {chunk.detail}")
            rows += chunk
    return rows


class RowGenerator:
    def __init__(self, task: str, options: Mapping[str, Any], split_seed: int) -> None:
        self.task = task
        self.options = dict(options)
        self.split_seed = split_seed

    def load(self) -> None:
        library = import_extra("reasoning_gym", "reasoning-gym", "this data")
        self._check_names(library.factory.DATASETS)
        system = self.options.pop("system", None)
        self.system = library.utils.SYSTEM_PROMPTS.get(system, system)
        try:
            self.seed = self.options.pop("seed", 0) + self.split_seed
            seed_global_generators(self.seed)
            self.dataset = library.create_dataset(self.task, seed=self.seed, **self.options)
        except Exception as error:
            raise InputError(f"the task refuses its options ({first_line(error)}). Change them.") from None
        self.options.pop("size", None)

    def _check_names(self, tasks: Mapping[str, tuple[type, type]]) -> None:
        if self.task == "composite":
            raise InputError(f"mix tasks as data sets, as in data=[{REASONING_GYM}chain_sum@2,{REASONING_GYM}maze].")
        if self.task not in tasks:
            if nearest := difflib.get_close_matches(self.task, tasks, 1):
                raise InputError(f"there is no such task. Did you mean {REASONING_GYM}{nearest[0]}?")
            raise InputError(f"there is no such task. The tasks are {', '.join(sorted(tasks))}.")
        _, config_class = tasks[self.task]
        known = [*(field.name for field in dataclasses.fields(config_class)), "system"]
        if unknown := sorted(set(self.options) - set(known)):
            raise InputError(f"there is no option {', '.join(unknown)}. The options are {', '.join(known)}.")

    def rows_from(self, start: int) -> list[dict[str, Any]]:
        rows = []
        for index in range(start, min(start + ROWS_PER_REQUEST, len(self.dataset))):
            seed_global_generators(self.seed + index)
            row = self.dataset[index]
            if self.options:  # Some scorers read them.
                row["metadata"]["task_options"] = self.options
            if self.system:
                row["system"] = self.system
            rows.append(row)
        return rows
