"""The bytes that the trainer holds, by use."""

from collections.abc import Iterator

from surefoot.algorithms import choose_algorithm
from surefoot.config import Config
from surefoot.memory.sizes import (
    ModelSizes,
    Workload,
    element_size,
    expert_workers,
    frozen_tower_weights,
    trained_weights,
    truncates,
)

BACKWARD_LAYERS = 0.4
"""The memory of a layer's backward temporaries, as a share of the activations that it saves."""
BYTES_PER_LOGIT = 12
"""The working bytes for each logit in the strip that is going through the softmax."""
BYTES_PER_TRUNCATED_LOGIT = 32
BYTES_PER_CONVOLVED = 18
"""What a recurrent layer saves for each channel of a token, mostly in fp32, as counted on Qwen3.5's delta rule."""
ROUTED_COPIES = 4
"""The further copies of a routed token that a CPU's experts save, as counted on gpt-oss."""


def _is_offloaded(config: Config, workload: Workload) -> bool:
    return config.parallel.offload and workload.on_gpu


def _local_share(config: Config, workload: Workload) -> float:
    """Returns the share of a sharded tensor that lies on one worker's device."""
    if _is_offloaded(config, workload):
        return 0
    if config.parallel.shard == "none":
        return 1
    return 1 / workload.workers


def _has_role(config: Config, role: str) -> bool:
    return role in choose_algorithm(config).columns.values()


def trained_models(config: Config) -> int:
    if _has_role(config, "critic"):
        return 2
    return 1


def resident_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    """Returns the bytes of weights and optimizer state, which are held during both training and sampling."""
    share = _local_share(config, workload)
    if not workload.trains:
        frozen = (sizes.weights + sum(workload.scorer_weights)) * element_size(config)
        if config.parallel.shard == "full":
            return {"frozen weights": frozen * share}
        return {"frozen weights": frozen}

    copies_per_model = 1
    if config.optim.name == "adamw":
        copies_per_model += 2  # Adam's two moments.
    fp32_copies = trained_models(config) * copies_per_model + config.rollout.lag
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
    """Returns the bytes of the trained models' frozen weights: the base under LoRA, or else the vision tower."""
    size = element_size(config)
    if not config.lora.rank:
        return trained_models(config) * frozen_tower_weights(config, sizes) * size
    if config.lora.base_bits and not sizes.experts:  # Only linear layers are quantised.
        return (sizes.weights - sizes.unrounded) * 0.55 + sizes.unrounded * size
    return sizes.weights * size


def _frozen_model_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> int:
    """Returns the bytes of the reward models and the reference model that do not share the policy's base."""
    size = element_size(config)
    total = sum(workload.scorer_weights) * size
    if _has_role(config, "reference") and not config.lora.rank:
        total += sizes.weights * size
        if config.parallel.shard == "none":
            total += sizes.unrounded * (4 - size)  # The reference holds these in fp32, like the policy.
    return total


def training_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    """Returns the device bytes that a training update adds at its peak, by use, such as activations and gradients."""
    if not workload.trains:
        return {"activations": inference_bytes(config, sizes, workload.tokens)}
    if workload.on_gpu and _local_share(config, workload) == 1:
        return max(_peaks_of_a_pass(config, sizes, workload), key=lambda uses: sum(uses.values()))
    if workload.on_gpu:
        return max(_peaks_of_a_sharded_pass(config, sizes, workload), key=lambda uses: sum(uses.values()))
    # A CPU's heap keeps what was freed.
    layer = _layer_bytes(config, sizes, workload)
    activations = sizes.layers * layer
    if config.batch.recompute:
        activations = _layer_input_bytes(config, sizes, workload) + 2 * layer
    return {
        "gradients": 4 * trained_models(config) * trained_weights(config, sizes) * _local_share(config, workload),
        "activations": activations,
        "head": _head_bytes(config, sizes, workload),
        "working copy": _working_copy_bytes(config, sizes, workload),
    }


def _peaks_of_a_pass(config: Config, sizes: ModelSizes, workload: Workload) -> Iterator[dict[str, float]]:
    """Yields the bytes by use at each possible memory peak of an unsharded forward and backward pass."""
    gradients = 4 * trained_models(config) * trained_weights(config, sizes)
    earlier_gradients = gradients
    if not (workload.accumulates or config.pretrain.data):
        earlier_gradients -= 4 * trained_weights(config, sizes)
    layer = _layer_bytes(config, sizes, workload)
    head = _head_bytes(config, sizes, workload)
    working_copy = _working_copy_bytes(config, sizes, workload)

    # The LM head at the end of the forward pass, and then the last layer's backward pass.
    kept, last_layer = _activation_bytes(config, sizes, workload)
    yield {"gradients": earlier_gradients, "activations": kept, "head": head, "working copy": working_copy}
    if config.batch.recompute:  # Autocast holds its casts until the forward pass ends, and the graph keeps none.
        yield {"gradients": earlier_gradients, "activations": kept + layer, "working copy": working_copy}
        working_copy = 0
    yield {"gradients": earlier_gradients, "activations": last_layer, "working copy": working_copy}

    # The first layer's backward pass, and the optimizer's temporaries for the largest matrix.
    yield {"gradients": gradients, "activations": (1 + BACKWARD_LAYERS) * layer}
    if config.optim.name == "adafactor" and not config.lora.rank:
        yield {"gradients": gradients, "optimizer's step": 3 * 4 * sizes.vocabulary * sizes.width}


def _peaks_of_a_sharded_pass(config: Config, sizes: ModelSizes, workload: Workload) -> Iterator[dict[str, float]]:
    """Yields the bytes at each possible memory peak of an FSDP pass: LM head, last layer's backward, embeddings."""
    size = element_size(config)
    gradients = 4 * trained_models(config) * trained_weights(config, sizes) * _local_share(config, workload)
    earlier_gradients = gradients if workload.accumulates or config.pretrain.data else 0
    embeddings = sizes.vocabulary * sizes.width + sizes.untied_head
    peers = expert_workers(config, workload)
    block = (sizes.weights - embeddings - sizes.experts * (1 - 1 / peers)) / sizes.layers
    gathered = size * (embeddings + 2 * block)  # This block and the prefetched next one.
    if config.parallel.shard == "optimizer":
        gathered = size * (embeddings + sizes.layers * block)
    elif peers > 1 and not config.batch.recompute:  # Each layer's experts stay for its backward pass.
        gathered += size * sizes.experts / peers
    kept, last_layer = _activation_bytes(config, sizes, workload)
    head = _head_bytes(config, sizes, workload)
    yield {"gradients": earlier_gradients, "activations": kept, "head": head, "working copy": gathered}
    if config.lora.rank:
        yield {"gradients": gradients, "activations": last_layer, "working copy": gathered}
        return
    # A whole gradient is made in the compute precision, and copied to fp32 to be reduced.
    unreduced = size * sizes.vocabulary * sizes.width + (size + 4) * block
    yield {"gradients": earlier_gradients + unreduced, "activations": last_layer, "working copy": gathered}
    yield {"gradients": gradients + (size + 4) * embeddings + 4 * block}


def _activation_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> tuple[float, float]:
    """Returns the activation bytes at the end of the forward pass, and during the last layer's backward pass."""
    layer = _layer_bytes(config, sizes, workload)
    if config.batch.recompute:
        kept = _layer_input_bytes(config, sizes, workload)
        return kept, kept + (1 + BACKWARD_LAYERS) * layer
    return sizes.layers * layer, (sizes.layers + BACKWARD_LAYERS) * layer


def _layer_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> float:
    """Returns the bytes that one layer saves for its backward pass."""
    per_token: float = sizes.linear_widths * element_size(config)
    per_token += BYTES_PER_CONVOLVED * sizes.convolved_width / sizes.layers
    if workload.on_gpu:
        if expert_workers(config, workload) > 1:  # Routed tokens are held as they were sent, and as they arrived.
            per_token += 2 * sizes.routed_width / sizes.layers * element_size(config)
        if not config.lora.rank and _local_share(config, workload) == 1:
            per_token += 2 * sizes.width * (4 - element_size(config))  # Its two norms' inputs are then fp32.
        return per_token * workload.tokens
    per_token += ROUTED_COPIES * sizes.routed_width / sizes.layers * element_size(config)
    return (per_token + 8 * sizes.width) * workload.tokens


def _layer_input_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> float:
    """Returns the bytes of all layers' checkpointed inputs, which are fp32 if embeddings are trained and unsharded."""
    size = 4
    if workload.on_gpu and (config.lora.rank or _local_share(config, workload) < 1):
        size = element_size(config)
    return sizes.layers * size * sizes.width * workload.tokens


def _head_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> int:
    if config.algorithm == "reward":
        return 0
    tuning = workload.tuning
    chunk = min(tuning.head_chunk_bytes, workload.tokens * sizes.vocabulary * element_size(config))
    if truncates(config):
        strip = BYTES_PER_TRUNCATED_LOGIT * tuning.softmax_strip_logits
    elif workload.on_gpu:  # The compiled head works on the chunk in place.
        strip = 0
    else:
        strip = BYTES_PER_LOGIT * tuning.softmax_strip_logits
    if config.lora.rank:
        return chunk + strip
    head_weights = sizes.vocabulary * sizes.width
    if workload.on_gpu:  # The head's fp32 gradient, and one copy of its weights in bf16.
        return chunk + strip + 6 * head_weights
    return chunk + strip + 2 * head_weights


def _working_copy_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> float:
    """Returns the bytes of the weights that a forward pass casts to the compute precision or gathers from shards."""
    size = element_size(config)
    if _local_share(config, workload) == 1:
        if config.precision == "bf16":
            return size * trained_weights(config, sizes)
        return 0
    if config.parallel.shard == "optimizer":
        return sizes.weights * size
    embeddings = 2 * sizes.vocabulary * sizes.width * size
    gathered_layers = 3 * sizes.weights / sizes.layers * (size + 4)
    return embeddings + gathered_layers


def inference_bytes(config: Config, sizes: ModelSizes, tokens: int) -> float:
    """Returns the activation bytes of a pass without gradients, which holds one layer's at a time."""
    return tokens * sizes.linear_widths * element_size(config)


def unsharded_gradient_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    """Returns the bytes that a sharded worker adds by keeping whole fp32 gradients between its passes."""
    if not workload.trains or _local_share(config, workload) == 1:
        return {}
    return {"unsharded gradients": 4 * trained_weights(config, sizes)}
