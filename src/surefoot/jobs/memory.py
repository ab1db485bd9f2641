"""Estimates a worker's peak memory from the model's config alone, and finds settings that fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from surefoot.algorithms import choose_algorithm
from surefoot.config import Config, load_config
from surefoot.config.parse import merge
from surefoot.device import is_gpu, tuning_for
from surefoot.models.precision import unrounded_weights
from surefoot.models.shapes import experts_per_token, fused_expert_weights, key_width, layer_configs, query_width
from surefoot.models.spec import ModelSpec
from surefoot.models.vision import decoder_of, tower_of
from surefoot.models.weights import skeleton_of

SLACK = 1.1
"""For what allocators cannot reuse."""


@dataclass(frozen=True)
class ModelSizes:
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
    def of(cls, spec: ModelSpec) -> "ModelSizes":
        """Where layers differ, the widths are their mean."""
        lm = skeleton_of(spec)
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
    experts = experts_per_token(layer)
    if experts:
        expert_inner = getattr(layer, "moe_intermediate_size", None) or inner
        inner = experts * (expert_inner + width)
    return 7 * width + 2 * query_width(layer) + 2 * key_width(layer) + 3 * inner


@dataclass(frozen=True)
class Workload:
    """One worker's workload."""

    device: str
    """The type of its device."""
    workers: int
    tokens: int
    """In its largest forward pass."""
    prompt: int = 0
    reward_model_weights: Sequence[int] = ()
    """The weights of each reward model that does not share the policy's base."""


class Remedy(NamedTuple):
    """Settings that take less memory."""

    changes: dict[str, Any]
    config: Config
    """With those changes."""


def estimate(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    """Bytes at the peak, by use. `config` has its precision and shard mode decided."""
    training = _training_bytes(config, sizes, workload)
    sampling = _sampling_bytes(config, sizes, workload)
    if config.rollout.lag:  # Then both run at once.
        peak = training | sampling
    elif sum(sampling.values()) > sum(training.values()):
        peak = sampling
    else:
        peak = training
    uses = _resident_bytes(config, sizes, workload) | peak
    estimated = {name: SLACK * count for name, count in uses.items() if count}
    estimated["process"] = tuning_for(torch.device(workload.device)).process_bytes
    return estimated


def _element_size(config: Config) -> int:
    if config.precision == "bf16":
        return 2
    return 4


def _on_gpu(workload: Workload) -> bool:
    return is_gpu(torch.device(workload.device))


def _is_offloaded(config: Config, workload: Workload) -> bool:
    return config.parallel.offload and _on_gpu(workload)


def _local_share(config: Config, workload: Workload) -> float:
    """The share of a sharded tensor that lies on one worker's device."""
    if _is_offloaded(config, workload):
        return 0
    if config.parallel.shard == "none":
        return 1
    return 1 / workload.workers


def _has_role(config: Config, role: str) -> bool:
    return role in choose_algorithm(config).columns.values()


def _trained_models(config: Config) -> int:
    if _has_role(config, "critic"):
        return 2
    return 1


def _frozen_tower_weights(config: Config, sizes: ModelSizes) -> int:
    if config.images.train_tower:
        return 0
    return sizes.tower


def _trained_weights(config: Config, sizes: ModelSizes) -> int:
    """Of one trained model."""
    if config.lora.rank:
        return config.lora.rank * sizes.layers * sizes.linear_widths
    return sizes.weights - _frozen_tower_weights(config, sizes)


def _resident_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    """What is held during both training and sampling."""
    share = _local_share(config, workload)
    copies_per_model = 1
    if config.optim.name == "adamw":
        copies_per_model += 2  # Its two moments.
    fp32_copies = _trained_models(config) * copies_per_model + config.rollout.lag
    if config.optim.ema:
        fp32_copies += 1

    frozen_models: float = _frozen_model_bytes(config, sizes, workload)
    if config.parallel.shard == "full" or _is_offloaded(config, workload):
        frozen_models *= share
    return {
        "weights and optimizer": 4 * fp32_copies * _trained_weights(config, sizes) * share,
        "frozen weights": _frozen_part_bytes(config, sizes) * share + frozen_models,
    }


def _frozen_part_bytes(config: Config, sizes: ModelSizes) -> float:
    """The frozen weights of the trained models: the base under LoRA, or else the vision tower."""
    element_size = _element_size(config)
    if not config.lora.rank:
        return _trained_models(config) * _frozen_tower_weights(config, sizes) * element_size
    if config.lora.base_bits and not sizes.experts:  # Only linear layers are quantised.
        return (sizes.weights - sizes.unrounded) * 0.55 + sizes.unrounded * element_size
    return sizes.weights * element_size


def _frozen_model_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> int:
    """The reward models and the reference model, where they do not share the policy's base."""
    element_size = _element_size(config)
    total = sum(workload.reward_model_weights) * element_size
    if _has_role(config, "reference") and not config.lora.rank:
        total += sizes.weights * element_size
        if config.parallel.shard == "none":
            total += sizes.unrounded * (4 - element_size)  # It holds these in fp32, as the policy does.
    return total


def _training_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    return {
        "gradients": 4 * _trained_models(config) * _trained_weights(config, sizes) * _local_share(config, workload),
        "activations": _activation_bytes(config, sizes, workload),
        "head": _head_bytes(config, sizes, workload),
        "working copy": _working_copy_bytes(config, sizes),
    }


def _activation_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> float:
    widths: float = sizes.linear_widths
    if config.lora.rank:
        widths *= 1.5
    per_layer = (widths * _element_size(config) + 8 * sizes.width) * workload.tokens
    if config.batch.recompute:
        layer_inputs = sizes.layers * 4 * sizes.width * workload.tokens
        return layer_inputs + 2 * per_layer
    return sizes.layers * per_layer


def _head_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> int:
    if config.algorithm == "reward":
        return 0
    tuning = tuning_for(torch.device(workload.device))
    chunk = min(tuning.head_chunk_bytes, workload.tokens * sizes.vocabulary * _element_size(config))
    logits = chunk + 12 * tuning.softmax_strip_logits
    if config.lora.rank:
        return logits
    head_weights = sizes.vocabulary * sizes.width
    if _on_gpu(workload):
        return logits + 8 * head_weights
    return logits + 2 * head_weights


def _working_copy_bytes(config: Config, sizes: ModelSizes) -> float:
    """The weights as a forward pass uses them: cast to the compute precision, or gathered from their shards."""
    element_size = _element_size(config)
    if config.parallel.shard == "none":
        if config.precision == "bf16":
            return element_size * _trained_weights(config, sizes)
        return 0
    if config.parallel.shard == "optimizer":
        return sizes.weights * element_size
    embeddings = 2 * sizes.vocabulary * sizes.width * element_size
    gathered_layers = 3 * sizes.weights / sizes.layers * (element_size + 4)
    return embeddings + gathered_layers


def _sampling_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    if not config.online or config.rollout.engine == "vllm":
        return {}
    tuning = tuning_for(torch.device(workload.device))
    element_size = _element_size(config)
    samples = config.rollout.samples
    rows = min(tuning.max_decode_rows, math.ceil(config.batch.prompts * samples / workload.workers))
    tokens = rows * config.longest_completion + math.ceil(rows / samples) * workload.prompt

    # On a GPU the cache takes what is free, and a group's worth will do.
    cache_limit = (config.rollout.cache_gb or 0) * 2**30 or tuning.kv_cache_bytes or 0
    bytes_per_token = 2 * sizes.layers * sizes.key_width * element_size
    bytes_per_group = tokens / rows * samples * bytes_per_token

    weight_copy = 0
    if not _on_gpu(workload) or config.parallel.shard != "none" or not config.lora.rank:
        weight_copy = sizes.weights * element_size
    return {
        "sampler's copy": weight_copy,
        "keys and values": min(tokens * bytes_per_token, max(cache_limit, bytes_per_group)),
        "logits": 14.0 * rows * sizes.vocabulary,
    }


def budget_for(config: Config, sizes: ModelSizes, workload: Workload, room: float) -> int:
    """The largest token budget, up to 32k, that leaves a fifth of `room` bytes free."""
    for tokens in range(2**15, 1024, -1024):
        if sum(estimate(config, sizes, replace(workload, tokens=tokens)).values()) < 0.8 * room:
            return tokens
    return 1024


def unsharded_gradients_fit(config: Config, sizes: ModelSizes, workload: Workload, memory: float) -> bool:
    """Whether a worker can keep whole fp32 gradients between its passes, and so reduce them once per update."""
    if config.parallel.offload:
        return False
    gradients = SLACK * 4 * _trained_weights(config, sizes)
    return sum(estimate(config, sizes, workload).values()) + gradients < 0.9 * memory


def remedies(config: Config, workers: int, longest: int) -> Iterator[Remedy]:
    """More and more changes, with those that alter the result last."""
    settings = config.model_dump()
    changes: dict[str, Any] = {}
    for step in _remedy_steps(config, workers, longest):
        changes |= step
        effective = {key: value for key, value in changes.items() if merge(settings, {key: value}) != settings}
        yield Remedy(effective, load_config(merge(settings, changes)))


def _remedy_steps(config: Config, workers: int, longest: int) -> Iterator[dict[str, Any]]:
    if workers > 1 and not config.lora.base_bits:
        yield {"parallel.shard": "full"}
    yield {"batch.tokens": math.ceil(longest / config.parallel.sequence)}
    yield {"batch.recompute": True}
    for size in (2, 4, 8):
        if config.parallel.sequence < size <= workers and longest > 4096:
            yield {"parallel.sequence": size, "batch.tokens": math.ceil(longest / size)}
    if not config.lora.base_bits:
        yield {"parallel.shard": "full", "parallel.offload": True}
    yield {"lora.rank": config.lora.rank or 16}
    if config.rollout.engine != "vllm":
        yield {"lora.base_bits": 4, "parallel.shard": "none", "parallel.offload": False}
