"""Reads a job's data sets, and divides their rows into those to train on and those to score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from surefoot.config import Config, DataSpec
from surefoot.data import DataSet, Purpose, load_data
from surefoot.data.holdout import PromptKeys, choose_held_out, held_out_by_seed, split
from surefoot.data.readers.text import column_key
from surefoot.data.rows.task import NO_TASK, Task
from surefoot.errors import InputError
from surefoot.runs.lineage import Lineage, trained_prompts

HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "test")


@dataclass
class Splits:
    train: list[DataSet]
    held_out: list[DataSet]
    pretrain: list[DataSet]
    keys: PromptKeys
    inherited: np.ndarray
    """The keys of the prompts that the model has been trained on before this job."""


def read_splits(config: Config, purpose: Purpose, held_out_purpose: Purpose, task: Task, lineage: Lineage) -> Splits:
    train = _load(config, config.data, purpose, task)
    held_out = _load(config, [_scored_part(spec, config) for spec in config.eval.data], held_out_purpose, task)
    pretrain = _load(config, config.pretrain.data, "demonstrations")
    if train and not lineage.is_resumed and not config.resume_from:
        _check_columns_exist(config.columns, [*train, *held_out, *pretrain])
    keys = PromptKeys.fitting(train or held_out, task, bool(config.environment or config.agent))
    splits = Splits(train, held_out, pretrain, keys, trained_prompts(lineage.source))
    if config.eval.holdout and train:
        splits = _with_holdout(splits, config, lineage)
    names = set()
    for number, data in enumerate(splits.held_out, 1):
        data.examples = data.examples[: config.eval.rows]
        if data.name in names:
            data.name += f"-{number}"
        names.add(data.name)
    return splits


def _load(config: Config, specs: Sequence[DataSpec], purpose: Purpose, task: Task = NO_TASK) -> list[DataSet]:
    return [load_data(spec, purpose, config.columns, config.limits.skipped, config.revisions, task) for spec in specs]


def _check_columns_exist(columns: Mapping[str, str], sets: Sequence[DataSet]) -> None:
    """Refuses a `columns` entry that names no column. Otherwise a misspelt name would fall back to a guess."""
    if not columns:
        return
    names = dict.fromkeys(name for data in sets for example in data.examples for name in example.row)
    for role, name in columns.items():
        if column_key(name) not in map(column_key, names):
            raise InputError(
                f"columns.{role}={name} names no column of the data, which has {', '.join(map(str, names))[:500]}. "
                "Correct or remove it."
            )


def _scored_part(spec: DataSpec, config: Config) -> DataSpec:
    """Returns an `eval.data` data set's spec with the default splits to score, if it names none."""
    if spec.default_splits:
        return spec
    default_splits: tuple[str, ...] = HELD_OUT_SPLITS
    if not any(other.name == spec.name and other.split in (None, "train") for other in config.data):
        default_splits += ("train",)
    return spec.updated({"default_splits": default_splits})


def _with_holdout(splits: Splits, config: Config, lineage: Lineage) -> Splits:
    amount = config.eval.holdout
    if lineage.is_resumed and lineage.has_no_record:
        masks = [held_out_by_seed(data, amount, config.seed) for data in splits.train]
    else:
        keys = [splits.keys.of(data.examples) for data in splits.train]
        if lineage.has_no_record:
            splits = replace(splits, inherited=lineage.presumed_trained(config, splits.train, keys))
        chosen = choose_held_out(splits.train, keys, amount, splits.inherited)
        masks = [np.isin(own, chosen) for own in keys]
        for data in splits.pretrain:
            data.examples = list(compress(data.examples, ~np.isin(splits.keys.of(data.examples), chosen)))
    train, held = zip(*map(split, splits.train, masks), strict=True)
    return replace(splits, train=list(train), held_out=splits.held_out + [data for data in held if data.examples])
