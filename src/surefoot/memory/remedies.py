"""Finds settings with which a run that is too large would fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from surefoot.config import Config, load_config
from surefoot.config.parse import merge
from surefoot.memory.estimator import estimate
from surefoot.memory.plan import least_tokens
from surefoot.memory.sizes import ModelSizes, Workload

GPUS_IN_A_MACHINE = 8


def advice(config: Config, sizes: ModelSizes, workload: Workload) -> str:
    """Returns a sentence with the first settings that fit in memory. Those that alter the result are tried last."""
    settings = config.model_dump(by_alias=True)
    changes: dict[str, Any] = {}
    for step in _remedies(config, sizes, workload):
        changes |= step
        changed = load_config(merge(settings, changes))
        smallest = replace(workload, tokens=min(workload.tokens, least_tokens(changed, workload)), accumulates=True)
        needed = sum(estimate(changed, sizes, smallest).values())
        words = []
        for name, value in changes.items():
            if merge(settings, {name: value}) != settings:
                words.append(f"{name}={_as_typed(value)}")
        if words and needed <= workload.device_bytes:
            return f"It would take {needed / 1e9:.1f} GB with {' '.join(words)}"
    return "Use more or larger devices, since no setting mends that."


def _as_typed(value: Any) -> str:
    if value is None:
        return "null"
    return str(value).lower()


def _remedies(config: Config, sizes: ModelSizes, workload: Workload) -> Iterator[dict[str, Any]]:
    longest = workload.longest
    yield {"rollout.cache_gb": None, "vllm.memory": None}  # The plan then gives the sampler what is left.
    if workload.workers > 1 and not config.lora.base_bits:
        yield {"parallel.shard": "full"}
    yield {"batch.tokens": math.ceil(longest / config.parallel.sequence)}
    if workload.trains:
        yield {"batch.recompute": True}
    if sizes.routed_width and workload.workers > 1 and not (config.lora.base_bits or config.parallel.offload):
        yield {"parallel.experts": max(config.parallel.experts, min(GPUS_IN_A_MACHINE, workload.workers))}
    for size in (2, 4, 8):
        if config.parallel.sequence < size <= workload.workers and longest > 4096 and not sizes.state_bytes:
            yield {"parallel.sequence": size, "batch.tokens": math.ceil(longest / size)}
    if not workload.trains:
        return
    if not config.lora.base_bits:
        yield {"parallel.shard": "full", "parallel.offload": True, "parallel.experts": 1}
    yield {"rollout.lag": 0}
    yield {"lora.rank": config.lora.rank or 16}
    if config.rollout.engine != "vllm":
        yield {"lora.base_bits": 4, "parallel.shard": "none", "parallel.offload": False, "parallel.experts": 1}
