"""Everything that can be read and checked before a weight is loaded: data, tokenizer, lengths."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from surefoot.config import Config, DataSpec
from surefoot.data import DataSet, load_data
from surefoot.data.encode import Encoder
from surefoot.data.encoded import EncodedDataset
from surefoot.data.holdout import NO_KEYS, PromptKeys
from surefoot.data.on_demand import LARGE, encode_on_demand
from surefoot.data.rows.shapes import PURPOSES
from surefoot.data.rows.task import Task
from surefoot.data.stream import Stream
from surefoot.data.unseen import UnseenText, columns_beside_the_prompt
from surefoot.errors import InputError, log
from surefoot.groups import Group
from surefoot.jobs.checkpoint_models import save_proven, warn_if_taken_further
from surefoot.jobs.loading import encoder_for, policy_spec, task_for
from surefoot.jobs.splits import read_splits
from surefoot.models.model import Model
from surefoot.models.spec import ModelSpec
from surefoot.rewards.graders import Graders
from surefoot.rollout.tools import Toolset, describe_tools
from surefoot.runs.lineage import Lineage, first_positions_of, trained_prompts, write_record


@dataclass
class Inputs:
    spec: ModelSpec
    encoder: Encoder
    train: list[EncodedDataset]
    held_out: list[EncodedDataset]
    pretrain: list[EncodedDataset]
    dialogue: bool
    """Whether any prompt is a conversation, which decides the template of a model that has none."""
    tools: Toolset
    task: Task
    keys: PromptKeys
    inherited: np.ndarray
    """The keys of the prompts that the model has been trained on before this job."""
    kept_spec: ModelSpec | None = None
    """The model that the run began with, as the run keeps it. A saved adapter names its base."""
    longest: int = 0
    """Tokens that must fit one forward pass: the longest sequence or pair."""

    @property
    def tokenizer(self) -> Any:
        return self.encoder.template.tokenizer

    @cached_property
    def training_keys(self) -> np.ndarray:
        """The prompt hash of each training row, and then of each `pretrain` row."""
        return np.concatenate([NO_KEYS, *(self.keys.of(data.examples) for data in (*self.train, *self.pretrain))])

    def rows_trained_on(self) -> dict[str, int]:
        """Counts for each held-out data set the rows whose prompts this run or an earlier one trains on."""
        counts = {}
        for data in self.held_out:
            keys = self.keys.of(data.examples)
            counts[data.name] = int((np.isin(keys, self.training_keys) | np.isin(keys, self.inherited)).sum())
        return counts

    def record_prompts(self, config: Config, folder: Path) -> None:
        positions = np.zeros(len(self.training_keys), int)  # Any row of `pretrain` may come at once.
        first_positions = first_positions_of(self.train, config)
        positions[: len(first_positions)] = first_positions
        write_record(folder, self.inherited, self.training_keys, positions)

    def save_model(self, model: Model, weights: Mapping[str, Tensor], target: Path) -> None:
        """Saves a model with the template and the task that it was trained on. All workers call this."""
        save_proven(model, weights, self.encoder.template, self.kept_spec or self.spec, self.task, target)


def read_inputs(config: Config, model: str, encoding: str, graders: Graders, lineage: Lineage, cp_size: int) -> Inputs:
    """Reads and tokenises a job's data. `model` is the folder or Hub name that `config.model` stands for."""
    if config.agent:
        encoding = "task"
    tools = describe_tools(config.tools, config.turns.env)
    held_out_encoding = encoding.removesuffix("_and_reply")  # They are all sampled.
    warn_if_taken_further(config.model)
    task = task_for(config, model)
    splits = read_splits(config, PURPOSES[encoding], PURPOSES[held_out_encoding], task, lineage)
    train = splits.train
    held_out = splits.held_out
    if tools.schemas:
        for data in (*train, *held_out):
            data.examples = [replace(example, tools=tools.schemas) for example in data.examples]
    _skip_unreadable_golds([*train, *held_out], graders, config.limits.skipped)

    spec = replace(policy_spec(config, model), given=f"model={config.model}")
    if spec.is_classifier and config.algorithm != "reward":
        raise InputError(f"{spec.given} is {spec.kind}, not a language model. Did you mean rewards={config.model}?")
    dialogue = any(isinstance(example.prompt, list) for data in train or held_out for example in data.examples)
    if config.agent or not (train or held_out):
        dialogue = True
    encoder = encoder_for(config, spec, dialogue)

    columns = columns_beside_the_prompt([*train, *held_out])
    if not config.environment:  # It gets the whole row, and may show the model any of it.
        columns = graders.columns_read(columns)
    unseen = UnseenText(config.columns, columns)

    hint = config.teacher and config.distill.hint

    def encode(sets: list[DataSet], kind: str, hint: str | None = None, may_defer: bool = True) -> list[EncodedDataset]:
        encoded = []
        for data in sets:
            if may_defer and len(data.examples) > LARGE and not hint and kind not in ("task", "prompt_and_reply"):
                room = _room_in_a_pass(config, kind)
                encoded.append(encode_on_demand(encoder, data, kind, config.limits.skipped, unseen, room))
                continue
            groups = encoder.encode_all(data, kind, config.limits.skipped, None if kind == "task" else unseen, hint)
            encoded.append(EncodedDataset(data.name, data.weight, groups, data.skipped.total()))
        return encoded

    inputs = Inputs(
        spec,
        encoder,
        encode(train, encoding, hint),
        encode(held_out, held_out_encoding, hint, may_defer=False),
        encode(splits.pretrain, "demonstration"),
        dialogue,
        tools,
        task,
        splits.keys,
        np.union1d(splits.inherited, trained_prompts(config.model)),
    )
    unseen.report()
    inputs.longest = _check_lengths(config, inputs, PURPOSES[encoding] == "preferences", cp_size)
    return inputs


def encode_rows(config: Config, inputs: Inputs, spec: DataSpec, kind: str) -> list[Group]:
    """Tokenises a data set into groups of a `kind`, such as `prompt`, and refuses any row that cannot be used."""
    data = load_data(spec, PURPOSES.get(kind), config.columns, skipped_limit=1, task=inputs.task)
    if inputs.tools.schemas:
        data.examples = [replace(example, tools=inputs.tools.schemas) for example in data.examples]
    groups = inputs.encoder.encode_all(data, kind, skipped_limit=1)
    if data.skipped:
        raise InputError(f"Not every row can be used: {'; '.join(data.skipped)}. Repair those, or leave them out.")
    return groups


def _skip_unreadable_golds(sets: list[DataSet], graders: Graders, limit: float) -> None:
    unreadable = {id(example): reason for example, reason in graders.check([e for data in sets for e in data.examples])}
    for data in sets:
        for example in data.examples:
            if id(example) in unreadable:
                data.skip(example, unreadable[id(example)])
        data.examples = [example for example in data.examples if id(example) not in unreadable]
        data.report(limit)


def _room_in_a_pass(config: Config, kind: str) -> int | None:
    """Returns how many of a row's tokens fit within `batch.tokens`, or None if that is not set."""
    if config.batch.tokens is None:
        return None
    if kind == "prompt":
        return config.batch.tokens - config.planned_completion
    return config.batch.tokens


def _check_lengths(config: Config, inputs: Inputs, paired: bool, cp_size: int) -> int:
    def tokens_needed(group: Group) -> int:
        if not group.trajectories:
            return min(len(group.prompt) + config.planned_completion, inputs.encoder.limit or 2**62)
        depths = [max(leaf.length for leaf in trajectory.leaves) for trajectory in group.trajectories]
        depths.sort(reverse=True)
        return len(group.prompt) + sum(depths[: 2 if paired else 1])

    sets = [*inputs.train, *inputs.pretrain]
    if not (config.online and inputs.train):  # Then they are only sampled from, which the budget does not limit.
        sets += inputs.held_out
    if not sets:  # A server's prompts are not known beforehand.
        return min(config.planned_completion, inputs.encoder.limit or 2**62)
    groups = [group for data in sets for group in data.known_groups]
    group = max([*groups, *(group.given for group in groups if group.given)], key=tokens_needed)
    needed = tokens_needed(group)
    if config.batch.tokens and needed > config.batch.tokens * cp_size and (inputs.train or group.trajectories):
        what = f"up to {config.planned_completion} new ones (rollout.max_tokens)"
        alternative = "skip long rows with limits.prompt_tokens"
        if group.trajectories:
            what = "the longest pair" if paired else "the reply"
            alternative = "cut long rows with limits.tokens"
        raise InputError(
            f"{group.example.where} can never fit batch.tokens={config.batch.tokens}: its prompt of "
            f"{len(group.prompt)} tokens and {what} need {needed}. Set "
            f"batch.tokens={math.ceil(needed / cp_size)} or more, or {alternative}."
        )
    if not group.trajectories and needed < len(group.prompt) + config.planned_completion:
        log.warning(f"Completions of long prompts end early, at {inputs.encoder.limit} tokens in all (limits.tokens).")
    for data in sets:
        if data.deferred:
            sampled = 0 if data.groups[0].trajectories else config.planned_completion
            needed = max(needed, min(data.deferred.most_tokens + sampled, inputs.encoder.limit or 2**62))
    return needed


def stream_of(sets: Sequence[EncodedDataset], config: Config) -> Stream:
    return Stream(
        [(data.groups, data.weight) for data in sets], config.batch.prompts, config.seed, config.batch.shuffle
    )
