"""Estimates a worker's peak memory from the model's config alone, and finds settings that fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from surefoot.algorithms import choose_algorithm
from surefoot.config import Config, load_config
from surefoot.config.parse import merge
from surefoot.models.folders import Folder
from surefoot.models.load import skeleton_of
from surefoot.models.precision import unrounded_weights
from surefoot.models.shapes import experts_per_token, fused_expert_weights, key_width, layer_configs, query_width
from surefoot.models.vision import decoder_of, tower_of
from surefoot.ops.head import CHUNK_BYTES, STRIP_LOGITS
from surefoot.sampling.native import CPU_CACHE_BYTES, MOST_ROWS

PROCESS_BYTES = {"cpu": 0.65e9, "cuda": 1e9}
"""The libraries themselves."""
SLACK = 1.1
"""For what allocators cannot reuse."""


@dataclass(frozen=True)
class Sizes:
    weights: int
    tower: int
    layers: int
    width: int
    vocabulary: int
    key_width: int
    """Of one layer's keys, for one token."""
    linear_widths: int
    """The inputs and outputs of one layer's matrices, summed, for one token."""
    unrounded: int = 0
    """The decoder's weights outside its linear layers: embeddings, norms and fused experts."""
    experts: int = 0
    """The weights of fused experts, which cannot be held in 4 bits."""

    @classmethod
    def of(cls, folder: Folder) -> "Sizes":
        """Where layers differ, the widths are their mean."""
        lm = skeleton_of(folder)
        config = decoder_of(lm).config
        layers = layer_configs(config)
        tower = 0
        for _, module in tower_of(lm):
            tower += sum(weight.numel() for weight in module.parameters())
            module.requires_grad_(False)
        return cls(
            weights=lm.num_parameters(),
            tower=tower,
            layers=len(layers),
            width=config.hidden_size,
            vocabulary=config.vocab_size,
            key_width=sum(map(key_width, layers)) // len(layers),
            linear_widths=sum(map(_linear_widths, layers)) // len(layers),
            unrounded=sum(lm.get_parameter(name).numel() for name in unrounded_weights(lm)),
            experts=fused_expert_weights(lm),
        )


def _linear_widths(layer: Any) -> int:
    width = layer.hidden_size
    inner = int(np.max(getattr(layer, "intermediate_size", None) or 2 * width))
    if experts := experts_per_token(layer):
        inner = experts * ((getattr(layer, "moe_intermediate_size", None) or inner) + width)
    return 7 * width + 2 * query_width(layer) + 2 * key_width(layer) + 3 * inner


@dataclass(frozen=True)
class Load:
    """What one worker is given."""

    device: str
    workers: int
    tokens: int
    """In its largest forward pass."""
    prompt: int = 0
    judges: Sequence[int] = ()
    """The weights of each reward model that does not share the policy's base."""


def estimate(config: Config, sizes: Sizes, load: Load) -> dict[str, float]:
    """Bytes at the peak, by use. `config` has its precision and shard mode decided."""
    kept, size = _kept(config, sizes, load), 2 if config.precision == "bf16" else 4
    layer = (sizes.linear_widths * (1.5 if config.lora.rank else 1) * size + 8 * sizes.width) * load.tokens
    logits = min(CHUNK_BYTES[load.device], load.tokens * sizes.vocabulary * size) + 12 * STRIP_LOGITS[load.device]
    training = {
        "gradients": kept.pop("gradients"),
        "activations": sizes.layers * 4 * sizes.width * load.tokens + 2 * layer
        if config.batch.recompute
        else sizes.layers * layer,
        "head": (config.algorithm != "reward")
        * (logits + (not config.lora.rank) * (2 if load.device == "cpu" else 8) * sizes.vocabulary * sizes.width),
        "working copy": kept.pop("working copy"),
    }
    sampling = {}
    if config.online and config.rollout.engine != "vllm":
        rows = min(MOST_ROWS[load.device], -(-config.batch.prompts * config.rollout.samples // load.workers))
        tokens = rows * config.longest_completion + -(-rows // config.rollout.samples) * load.prompt
        # On a GPU the cache takes what is free, and a group's worth will do.
        bound = (config.rollout.cache_gb or 0) * 2**30 or (CPU_CACHE_BYTES if load.device == "cpu" else 0)
        per_token = 2 * sizes.layers * sizes.key_width * size
        copies = load.device == "cpu" or config.parallel.shard != "none" or not config.lora.rank
        sampling = {
            "sampler's copy": copies * sizes.weights * size,
            "keys and values": min(tokens * per_token, max(bound, tokens / rows * config.rollout.samples * per_token)),
            "logits": 14.0 * rows * sizes.vocabulary,
        }
    peak = training | sampling if config.rollout.lag else max(training, sampling, key=lambda parts: sum(parts.values()))
    return {name: SLACK * count for name, count in (kept | peak).items() if count} | {
        "process": PROCESS_BYTES[load.device]
    }


def _kept(config: Config, sizes: Sizes, load: Load) -> dict[str, float]:
    size, roles, shard = (
        2 if config.precision == "bf16" else 4,
        choose_algorithm(config).columns.values(),
        config.parallel.shard,
    )
    tower, learners = 0 if config.images.train_tower else sizes.tower, 1 + ("critic" in roles)
    if config.lora.rank:
        trained = config.lora.rank * sizes.layers * sizes.linear_widths
        frozen: float = sizes.weights * size
        if config.lora.base_bits and not sizes.experts:  # Only linear layers are quantised.
            frozen = (sizes.weights - sizes.unrounded) * 0.55 + sizes.unrounded * size
    else:
        trained, frozen = sizes.weights - tower, learners * tower * size
    others = (("reference" in roles and not config.lora.rank) * sizes.weights + sum(load.judges)) * size
    if "reference" in roles and not config.lora.rank and shard == "none":
        others += sizes.unrounded * (4 - size)  # It holds these in fp32, as the policy does.
    away = config.parallel.offload and load.device == "cuda"
    share = 0 if away else 1 if shard == "none" else 1 / load.workers
    copies = learners * (2 * (config.optim.name == "adamw") + 1) + bool(config.optim.ema) + config.rollout.lag
    gathered = 2 * sizes.vocabulary * sizes.width * size + 3 * sizes.weights / sizes.layers * (size + 4)
    return {
        "weights and optimizer": 4 * copies * trained * share,
        "frozen weights": frozen * share + others * (share if shard == "full" or away else 1),
        "gradients": 4 * learners * trained * share,
        "working copy": {"none": (size == 2) * 2 * trained, "optimizer": sizes.weights * size}.get(shard, gathered),
    }


def budget_for(config: Config, sizes: Sizes, load: Load, room: float) -> int:
    """The largest token budget, up to 32k, that leaves a fifth of `room` bytes free."""
    for tokens in range(2**15, 1024, -1024):
        if sum(estimate(config, sizes, replace(load, tokens=tokens)).values()) < 0.8 * room:
            return tokens
    return 1024


def remedies(config: Config, workers: int, longest: int) -> Iterator[tuple[dict[str, Any], Config]]:
    """More and more changes, with those that alter the result last."""
    steps: list[dict[str, Any]] = [{"parallel.shard": "full"}] * (workers > 1 and not config.lora.base_bits)
    steps += [{"batch.tokens": -(-longest // config.parallel.sequence)}, {"batch.recompute": True}]
    sizes = [size for size in (2, 4, 8) if config.parallel.sequence < size <= workers and longest > 4096]
    steps += [{"parallel.sequence": size, "batch.tokens": -(-longest // size)} for size in sizes]
    steps += [] if config.lora.base_bits else [{"parallel.shard": "full", "parallel.offload": True}]
    steps += [{"lora.rank": config.lora.rank or 16}]
    steps += [{"lora.base_bits": 4, "parallel.shard": "none", "parallel.offload": False}] * (
        config.rollout.engine != "vllm"
    )
    settings = config.model_dump()
    changes: dict[str, Any] = {}
    for step in steps:
        changes |= step
        yield (
            {key: value for key, value in changes.items() if merge(settings, {key: value}) != settings},
            load_config(merge(settings, changes)),
        )
