"""Everything that can be read and checked before a weight is loaded: data, tokenizer, lengths."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from surefoot.acting.actor import schemas
from surefoot.config import Config, DataSpec
from surefoot.data import DataSet, Purpose, hold_out, load_data
from surefoot.data.encode import Encoder
from surefoot.data.shapes import PURPOSES
from surefoot.data.stream import Stream
from surefoot.data.template import Template
from surefoot.data.unseen import UnseenText, columns_beside_the_prompt
from surefoot.errors import InputError, log
from surefoot.groups import Group
from surefoot.models.folders import Folder, find
from surefoot.models.processors import load_pictures
from surefoot.rewards import Graders


@dataclass
class Encoded:
    name: str
    weight: float
    groups: list[Group]
    skipped: int = 0
    """Rows that could not be used."""


@dataclass
class Inputs:
    folder: Folder
    encoder: Encoder
    train: list[Encoded]
    held_out: list[Encoded]
    pretrain: list[Encoded]
    dialogue: bool
    """Whether any prompt is a conversation, which decides the template of a model that has none."""
    longest: int = 0
    """Tokens that must fit one forward pass: the longest sequence or pair."""

    @property
    def tokenizer(self) -> Any:
        return self.encoder.template.tokenizer


def read_inputs(config: Config, encoding: str, graders: Graders, team_size: int = 1) -> Inputs:
    def load(specs: Sequence[DataSpec], purpose: Purpose) -> list[DataSet]:
        return [load_data(spec, purpose, config.columns, config.limits.skipped) for spec in specs]

    train, held_out = load(config.data, PURPOSES[encoding]), load(config.eval.data, PURPOSES[encoding])
    offered = schemas(config.tools)
    for data in (*train, *held_out) if offered else ():
        data.examples = [replace(example, tools=offered) for example in data.examples]
    pretrain = load(config.pretrain.data, "demonstrations")
    for index, data in enumerate(train if config.eval.holdout else ()):
        train[index], held = hold_out(data, config.eval.holdout, config.seed)
        held_out.append(held)
    for index, data in enumerate(held_out):
        data.examples = data.examples[: config.eval.rows]
        data.name += f"-{index + 1}" if data.name in [other.name for other in held_out[:index]] else ""
    _skip_unreadable_golds([*train, *held_out], graders, config.limits.skipped)

    folder = find(config.model, remote_code=config.remote_code)
    if folder.is_classifier and config.algorithm != "reward":
        raise InputError(f"{folder.given} is {folder.kind}, not a language model. Did you mean rewards={config.model}?")
    dialogue = any(isinstance(example.prompt, list) for data in train or held_out for example in data.examples)
    encoder = encoder_for(config, folder, dialogue)

    columns = columns_beside_the_prompt([*train, *held_out])
    # An environment gets the whole row, and may show the model any of it.
    unseen = UnseenText(config.columns, columns if config.environment else graders.columns_read(columns))

    def encode(sets: list[DataSet], kind: str) -> list[Encoded]:
        encoded = []
        for data in sets:
            groups = encoder.encode_all(data, kind, config.limits.skipped, unseen)
            encoded.append(Encoded(data.name, data.weight, groups, data.skipped.total()))
        return encoded

    inputs = Inputs(
        folder,
        encoder,
        encode(train, encoding),
        encode(held_out, encoding),
        encode(pretrain, "demonstration"),
        dialogue,
    )
    unseen.report()
    inputs.longest = _check_lengths(config, inputs, PURPOSES[encoding] == "preferences", team_size)
    return inputs


def encoder_for(config: Config, folder: Folder, dialogue: bool) -> Encoder:
    tokenizer = folder.load_tokenizer()
    pictures = load_pictures(folder, tokenizer, config.images)
    if config.algorithm == "reward" and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # transformers' classifiers need one to take a batch.
    if not config.template and not tokenizer.chat_template:
        joined = "as `User:` and `Assistant:` turns" if dialogue else "with nothing between them"
        log.warning(f"{folder.given} has no chat template, so prompts and replies are joined {joined}. See `template`.")
    template = Template(
        tokenizer,
        config.template,
        dialogue,
        closes=config.algorithm != "reward",
        pictures=pictures,
        variables=config.chat_template_kwargs,
        date=config.date,
    )
    limit = min(filter(None, (config.limits.tokens, folder.context)), default=None)
    return Encoder(template, folder.config.get_text_config().vocab_size, limit, config.limits.prompt_tokens)


def _skip_unreadable_golds(sets: list[DataSet], graders: Graders, limit: float) -> None:
    unreadable = {id(example): reason for example, reason in graders.check([e for data in sets for e in data.examples])}
    for data in sets:
        for example in data.examples:
            if id(example) in unreadable:
                data.skip(example, unreadable[id(example)])
        data.examples = [example for example in data.examples if id(example) not in unreadable]
        data.report(limit)


def _check_lengths(config: Config, inputs: Inputs, paired: bool, team_size: int) -> int:
    def needed(group: Group) -> int:
        if not group.completions:
            return min(len(group.prompt) + config.longest_completion, inputs.encoder.limit or 2**62)
        return len(group.prompt) + sum(sorted(len(each.tokens) for each in group.completions)[-2 if paired else -1 :])

    # Held-out prompts are only sampled from, which the budget does not limit.
    sets = [*inputs.train, *inputs.pretrain, *([] if config.online and inputs.train else inputs.held_out)]
    group = max((group for data in sets for group in data.groups), key=needed)
    if config.batch.tokens and needed(group) > config.batch.tokens * team_size and (inputs.train or group.completions):
        reply = f"up to {config.longest_completion} new ones (rollout.max_tokens)"
        what = "the longest pair" if paired else "the reply" if group.completions else reply
        other = "cut long rows with limits.tokens" if group.completions else "skip long rows with limits.prompt_tokens"
        raise InputError(
            f"{group.example.where} can never fit batch.tokens={config.batch.tokens}: its prompt of "
            f"{len(group.prompt)} tokens and {what} need {needed(group)}. Set "
            f"batch.tokens={-(-needed(group) // team_size)} or more, or {other}."
        )
    if not group.completions and needed(group) < len(group.prompt) + config.longest_completion:
        log.warning(f"Completions of long prompts end early, at {inputs.encoder.limit} tokens in all (limits.tokens).")
    return needed(group)


def stream_of(sets: Sequence[Encoded], config: Config) -> Stream:
    return Stream(
        [(data.groups, data.weight) for data in sets], config.batch.prompts, config.seed, config.batch.shuffle
    )


def describe_data(sets: Sequence[Encoded]) -> str:
    """Tells one run's data from another's by content, so that a file may move."""
    digest = hashlib.blake2b(digest_size=4)
    for data in sets:
        digest.update(repr(data.weight).encode())
        for group in data.groups:
            digest.update(group.prompt.tobytes() + repr(group.example.gold).encode())
            for image in group.example.images:
                digest.update(
                    image if isinstance(image, bytes) else Path(image).name.encode() if isinstance(image, str) else b""
                )
            for completion in group.completions:
                digest.update(completion.tokens.tobytes() + repr(completion.reward).encode())
    return f"{sum(len(data.groups) for data in sets)} rows with checksum {digest.hexdigest()}"
