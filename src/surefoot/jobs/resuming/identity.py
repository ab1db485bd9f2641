"""What may never change within a run. A checkpoint with another identity belongs to another run."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from surefoot.data.encoded import EncodedDataset
from surefoot.data.progress import with_progress
from surefoot.data.rows.margins import margin_of
from surefoot.groups import Example, Group
from surefoot.jobs.loading import WRITTEN_TOKENS
from surefoot.jobs.setup import JobSetup
from surefoot.jobs.written_tokens import written_token_ids
from surefoot.plugins import split_reference
from surefoot.rewards.names import rewards_by_name

BY_TEXT = "text checksum"
TOKENISED_ROWS = 64
"""The number of rows whose tokens are hashed, to cover the template, when a large data set is hashed by text."""


def identity_of(setup: JobSetup) -> dict[str, Any]:
    config = setup.config
    inputs = setup.inputs
    return {
        "algorithm": config.algorithm,
        "algorithm_class": split_reference(config.algorithm_class or "")[1],
        "model": inputs.spec.fingerprint(),
        "data": describe_data(inputs.train),
        "pretrain.data": describe_data(inputs.pretrain),
        "rewards": ", ".join(rewards_by_name(config.rewards)),
        "seed": config.seed,
        "rollout.lag": config.rollout.lag,
        "batch.shuffle": config.batch.shuffle,
        "advantage.baseline": config.advantage.baseline,
        "loss.preference": config.loss.preference,
        "images.train_tower": config.images.train_tower,
        "optim.name": config.optim.name,
        "optim.ema": "on" if config.optim.ema else "off",
        **{f"lora.{name}": value for name, value in config.lora.model_dump(exclude={"dropout"}).items()},
        "add_tokens": config.add_tokens,
        WRITTEN_TOKENS: written_token_ids(setup),
    }


def describe_data(sets: Sequence[EncodedDataset]) -> str:
    """Returns a checksum of the data sets' content, by which a resumed run knows its data even if a file has moved."""
    if not any(data.deferred for data in sets):
        return describe_tokens(sets)
    digest = hashlib.blake2b(digest_size=4)
    for data in sets:
        digest.update(repr(data.weight).encode())
        for group in data.groups[:TOKENISED_ROWS]:
            digest.update(b"".join(_contents(group)))
        has_margins = any("margin" in each.columns for each in data.groups[0].trajectories)
        for example in data.examples:
            replies = [(reply.content, reply.score) for reply in example.replies]
            digest.update(ascii((example.prompt, replies, example.gold, example.template_variables)).encode())
            if has_margins and (margin := margin_of(example)):
                digest.update(repr(margin).encode())
            if example.images:
                digest.update(b"".join(_images(example)))
    return f"{sum(len(data.groups) for data in sets)} rows with {BY_TEXT} {digest.hexdigest()}"


def describe_tokens(sets: Sequence[EncodedDataset]) -> str:
    digest = hashlib.blake2b(digest_size=4)
    for data in sets:
        digest.update(repr(data.weight).encode())
        for group in with_progress(data.groups, data.name, "compared", len(data.groups)):
            digest.update(b"".join(_contents(group)))
    return f"{sum(len(data.groups) for data in sets)} rows with checksum {digest.hexdigest()}"


def _images(example: Example) -> Iterator[bytes]:
    for image in example.images:
        if isinstance(image, bytes):
            yield image
        elif isinstance(image, str):
            yield Path(image).name.encode()


def _contents(group: Group) -> Iterator[bytes]:
    """Yields a tokenised group's bytes for the data checksum. Stored checkpoints depend on exactly these bytes."""
    yield group.prompt.tobytes() + repr(group.example.gold).encode()
    yield from _images(group.example)
    for trajectory in group.trajectories:
        for path in sorted(trajectory.paths(), key=lambda path: path[-1]):
            yield trajectory.tokens[path].tobytes() + repr(trajectory.reward).encode()
        if "margin" in trajectory.columns and trajectory.columns["margin"].any():
            yield trajectory.columns["margin"].tobytes()
