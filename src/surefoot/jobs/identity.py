"""What may never change within a run. A checkpoint with another identity belongs to another run."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from surefoot.data.encode import EncodedDataset
from surefoot.groups import Group
from surefoot.jobs.setup import JobSetup
from surefoot.rewards import reward_names


def identity_of(setup: JobSetup) -> dict[str, Any]:
    config = setup.config
    inputs = setup.inputs
    return {
        "algorithm": config.algorithm,
        "algorithm_class": (config.algorithm_class or "").rpartition(":")[2],
        "model": inputs.spec.fingerprint(),
        "data": describe_data(inputs.train),
        "pretrain.data": describe_data(inputs.pretrain),
        "rewards": ", ".join(reward_names(config.rewards)),
        "seed": config.seed,
        "rollout.lag": config.rollout.lag,
        "batch.shuffle": config.batch.shuffle,
        "advantage.baseline": config.advantage.baseline,
        "loss.preference": config.loss.preference,
        "images.train_tower": config.images.train_tower,
        "optim.name": config.optim.name,
        "optim.ema": "on" if config.optim.ema else "off",
        **{f"lora.{name}": value for name, value in config.lora.model_dump().items()},
    }


def describe_data(sets: Sequence[EncodedDataset]) -> str:
    """Tells one run's data from another's by content, so that a file may move."""
    digest = hashlib.blake2b(digest_size=4)
    for data in sets:
        digest.update(repr(data.weight).encode())
        for group in data.groups:
            digest.update(b"".join(_contents(group)))
    return f"{sum(len(data.groups) for data in sets)} rows with checksum {digest.hexdigest()}"


def _contents(group: Group) -> Iterator[bytes]:
    """Stored checkpoints hold the checksum of exactly these bytes, in this order."""
    yield group.prompt.tobytes() + repr(group.example.gold).encode()
    for image in group.example.images:
        if isinstance(image, bytes):
            yield image
        elif isinstance(image, str):
            yield Path(image).name.encode()
    for trajectory in group.trajectories:
        for path in sorted(trajectory.paths(), key=lambda path: path[-1]):
            yield trajectory.tokens[path].tobytes() + repr(trajectory.reward).encode()
