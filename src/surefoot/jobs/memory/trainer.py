"""The bytes that the trainer holds, by use."""

from surefoot.algorithms import choose_algorithm
from surefoot.config import Config
from surefoot.jobs.memory.sizes import ModelSizes, Workload, element_size, frozen_tower_weights, trained_weights


def _is_offloaded(config: Config, workload: Workload) -> bool:
    return config.parallel.offload and workload.on_gpu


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


def resident_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    """What is held during both training and sampling."""
    share = _local_share(config, workload)
    if not workload.trains:
        frozen = (sizes.weights + sum(workload.reward_model_weights)) * element_size(config)
        if config.parallel.shard == "full":
            return {"frozen weights": frozen * share}
        return {"frozen weights": frozen}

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
        "weights and optimizer": 4 * fp32_copies * trained_weights(config, sizes) * share,
        "frozen weights": _frozen_part_bytes(config, sizes) * share + frozen_models,
    }


def _frozen_part_bytes(config: Config, sizes: ModelSizes) -> float:
    """The frozen weights of the trained models: the base under LoRA, or else the vision tower."""
    size = element_size(config)
    if not config.lora.rank:
        return _trained_models(config) * frozen_tower_weights(config, sizes) * size
    if config.lora.base_bits and not sizes.experts:  # Only linear layers are quantised.
        return (sizes.weights - sizes.unrounded) * 0.55 + sizes.unrounded * size
    return sizes.weights * size


def _frozen_model_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> int:
    """The reward models and the reference model, where they do not share the policy's base."""
    size = element_size(config)
    total = sum(workload.reward_model_weights) * size
    if _has_role(config, "reference") and not config.lora.rank:
        total += sizes.weights * size
        if config.parallel.shard == "none":
            total += sizes.unrounded * (4 - size)  # It holds these in fp32, as the policy does.
    return total


def training_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    """What is held during an update."""
    if not workload.trains:
        return {"activations": inference_bytes(config, sizes, workload.tokens)}
    return {
        "gradients": 4 * _trained_models(config) * trained_weights(config, sizes) * _local_share(config, workload),
        "activations": _activation_bytes(config, sizes, workload),
        "head": _head_bytes(config, sizes, workload),
        "working copy": _working_copy_bytes(config, sizes),
    }


def _activation_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> float:
    widths: float = sizes.linear_widths
    if config.lora.rank:
        widths *= 1.5
    per_layer = (widths * element_size(config) + 8 * sizes.width) * workload.tokens
    if config.batch.recompute:
        layer_inputs = sizes.layers * 4 * sizes.width * workload.tokens
        return layer_inputs + 2 * per_layer
    return sizes.layers * per_layer


def _head_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> int:
    if config.algorithm == "reward":
        return 0
    tuning = workload.tuning
    chunk = min(tuning.head_chunk_bytes, workload.tokens * sizes.vocabulary * element_size(config))
    logits = chunk + 12 * tuning.softmax_strip_logits
    if config.lora.rank:
        return logits
    head_weights = sizes.vocabulary * sizes.width
    if workload.on_gpu:
        return logits + 8 * head_weights
    return logits + 2 * head_weights


def _working_copy_bytes(config: Config, sizes: ModelSizes) -> float:
    """The weights as a forward pass uses them: cast to the compute precision, or gathered from their shards."""
    size = element_size(config)
    if config.parallel.shard == "none":
        if config.precision == "bf16":
            return size * trained_weights(config, sizes)
        return 0
    if config.parallel.shard == "optimizer":
        return sizes.weights * size
    embeddings = 2 * sizes.vocabulary * sizes.width * size
    gathered_layers = 3 * sizes.weights / sizes.layers * (size + 4)
    return embeddings + gathered_layers


def inference_bytes(config: Config, sizes: ModelSizes, tokens: int) -> float:
    """A pass without gradients holds one layer's activations at a time."""
    return tokens * sizes.linear_widths * element_size(config)


def unsharded_gradient_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    """What a sharded worker adds by keeping whole fp32 gradients between its passes."""
    if not workload.trains or _local_share(config, workload) == 1:
        return {}
    return {"unsharded gradients": 4 * trained_weights(config, sizes)}
