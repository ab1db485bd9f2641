"""Estimates a worker's peak memory from the model's config alone."""

from collections.abc import Mapping
from typing import NamedTuple

from surefoot.config import Config
from surefoot.memory import sampler, trainer
from surefoot.memory.sizes import ModelSizes, Workload

SLACK = 1.1
"""The factor by which estimates are raised, for memory that allocators cannot reuse."""


class Phases(NamedTuple):
    """The bytes held in each phase of a run, by use, without the sampler's allowance."""

    resident: dict[str, float]
    """The bytes that are held for the whole run."""
    training: dict[str, float]
    sampling: dict[str, float]


def phases(config: Config, sizes: ModelSizes, workload: Workload, sync_every_pass: bool = True) -> Phases:
    """Estimates device bytes held always, in training and in sampling. `config` needs precision and sharding set."""
    resident = trainer.resident_bytes(config, sizes, workload) | sampler.resident_bytes(config, sizes, workload)
    training = trainer.training_bytes(config, sizes, workload)
    if not sync_every_pass:
        training |= trainer.unsharded_gradient_bytes(config, sizes, workload)
    return Phases(
        _with_slack(resident) | {"process": workload.tuning.process_bytes},
        _with_slack(training),
        _with_slack(sampler.sampling_bytes(config, sizes, workload)),
    )


def _with_slack(uses: Mapping[str, float]) -> dict[str, float]:
    return {name: SLACK * count for name, count in uses.items() if count}


def samples_during_updates(config: Config, workload: Workload) -> bool:
    return config.online and config.rollout.lag > 0 and workload.trains


def estimate(
    config: Config, sizes: ModelSizes, workload: Workload, allowed: float | None = None, sync_every_pass: bool = True
) -> dict[str, float]:
    """Returns a worker's peak memory by use. `allowed` is the sampler's byte budget, by default its minimum."""
    if allowed is None:
        allowed = sampler.allowance(config, sizes, workload).least
    resident, training, sampling = phases(config, sizes, workload, sync_every_pass)
    sampling |= sampler.allowance_bytes(config, sizes, workload, allowed)
    if samples_during_updates(config, workload):
        return resident | training | sampling
    if total(sampling) > total(training):
        return resident | sampling
    return resident | training


def total(uses: Mapping[str, float]) -> float:
    return sum(uses.values())
