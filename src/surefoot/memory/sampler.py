"""The bytes that an engine holds on the trainer's device, by use.

One part can be chosen, and is called its allowance: the native engine's keys and values, or all that vLLM takes.
"""

from typing import NamedTuple

from surefoot.config import Config
from surefoot.memory.sizes import ModelSizes, Workload, element_size, trained_weights, truncates
from surefoot.memory.trainer import inference_bytes, trained_models

BYTES_PER_LOGIT = 12
"""The working bytes for each logit in the strip that is being sampled."""
BYTES_PER_TRUNCATED_LOGIT = 20
VLLM_PREFILL_TOKENS = 8192
VLLM_BYTES_PER_LOGIT = 40
VLLM_PROCESS_BYTES = 2e9
"""The bytes of vLLM's libraries and CUDA graphs, which stay while it sleeps."""
VLLM_DECODE_ROWS = 1024
"""The number of rows that vLLM sets aside room to sample, whatever it is asked for."""


class Allowance(NamedTuple):
    """The range of bytes that the sampler can use. Both ends are equal if a setting has fixed it."""

    least: float
    """The bytes with which one longest sequence runs at a time."""
    most: float
    """The bytes beyond which more would not be used."""


def vllm_shares_gpu(config: Config, workload: Workload) -> bool:
    has_own_devices = config.vllm.gpus_per_worker or config.vllm.urls
    return config.online and config.rollout.engine == "vllm" and workload.on_gpu and not has_own_devices


def _samples_in_process(config: Config) -> bool:
    return config.online and config.rollout.engine != "vllm"


def allowance(config: Config, sizes: ModelSizes, workload: Workload) -> Allowance:
    sequence = _sequence_bytes(config, sizes, workload)
    all_rows = _decode_rows(workload) * sequence
    if vllm_shares_gpu(config, workload):
        if config.vllm.memory:
            given = config.vllm.memory * workload.device_bytes
            return Allowance(given, given)
        split = config.vllm.tensor_parallel
        fixed = sizes.weights * element_size(config) / split + VLLM_PROCESS_BYTES
        fixed += inference_bytes(config, sizes, VLLM_PREFILL_TOKENS)
        fixed += VLLM_BYTES_PER_LOGIT * VLLM_DECODE_ROWS * sizes.vocabulary
        # A server over several GPUs samples for as many workers. A second `fixed` is for what this count may miss.
        return Allowance(fixed + sequence / split, 2 * fixed + all_rows)
    given = (config.rollout.cache_gb or 0) * 2**30 or workload.tuning.kv_cache_bytes or 0
    if given:
        return Allowance(given, given)
    return Allowance(sequence, all_rows)


def _decode_rows(workload: Workload) -> int:
    return min(workload.tuning.max_decode_rows, workload.sampled_rows)


def _sequence_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> int:
    """Returns the bytes of KV cache and recurrent state for the longest sequence."""
    tokens = workload.prompt + max(config.longest_completion, config.eval.max_tokens or 0)
    keys_and_values = tokens * 2 * sizes.layers * sizes.key_width * element_size(config)
    return keys_and_values + 2 * sizes.state_bytes  # The sequence's own state, and one snapshot.


def resident_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    """Returns the bytes that the sampler holds for the whole run, also during updates."""
    if vllm_shares_gpu(config, workload):
        return {"vLLM's process": VLLM_PROCESS_BYTES}
    if _samples_in_process(config) and _keeps_weights(config, workload):
        return {
            "sampler's copy": _weight_copy_bytes(config, sizes, workload),
            "CUDA graphs": _logit_bytes(config, sizes, workload),  # Their pool keeps a decoding step's temporaries.
        }
    return {}


def _keeps_weights(config: Config, workload: Workload) -> bool:
    """Whether the sampler's copy of the weights stays allocated between rollouts, as CUDA graphs need."""
    return workload.on_gpu and config.rollout.engine != "transformers"


def sampling_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    """Returns the device bytes that are held only while sampling, besides the sampler's budget for its KV cache."""
    if not _samples_in_process(config):
        return {}
    # A sequence that was pre-empted is prefilled with all that it has drawn.
    prefill_tokens = min(workload.tuning.max_prefill_tokens, workload.sampled_rows * workload.longest)
    layer = inference_bytes(config, sizes, prefill_tokens)
    uses = {"prefill": max(layer, _logit_bytes(config, sizes, workload))}
    if not _keeps_weights(config, workload):
        uses["sampler's copy"] = _weight_copy_bytes(config, sizes, workload)
    recorded = [tokens for tokens in workload.tuning.graph_tokens if tokens < _decode_rows(workload) + 8]
    if recorded:
        uses["recorded passes"] = sizes.layers * inference_bytes(config, sizes, sum(recorded))
    return uses


def allowance_bytes(config: Config, sizes: ModelSizes, workload: Workload, allowed: float) -> dict[str, float]:
    """Returns the bytes, by use, that the sampling engine takes out of a memory budget of `allowed` bytes."""
    if vllm_shares_gpu(config, workload):
        return {"vLLM": max(0, allowed - VLLM_PROCESS_BYTES)}
    if not _samples_in_process(config):
        return {}
    sequence = _sequence_bytes(config, sizes, workload)
    if not workload.on_gpu:  # Pages that are never written take no memory.
        allowed = min(allowed, _decode_rows(workload) * sequence)
    return {"keys and values": max(allowed, sequence)}


def _logit_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> float:
    """Returns the bytes of logits and temporaries for sampling one token in every row."""
    logits = _decode_rows(workload) * sizes.vocabulary
    per_logit = BYTES_PER_LOGIT
    if truncates(config):
        per_logit = BYTES_PER_TRUNCATED_LOGIT
    return logits * element_size(config) + per_logit * min(logits, workload.tuning.softmax_strip_logits)


def _weight_copy_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> float:
    copies = _unrounded_copy_bytes(config, sizes, workload)
    if config.rollout.precision == "fp8":  # Evaluations need the others.
        copies += sizes.weights - sizes.experts - sizes.vocabulary * sizes.width - sizes.untied_head
    return copies


def _unrounded_copy_bytes(config: Config, sizes: ModelSizes, workload: Workload) -> float:
    size = element_size(config)
    is_sharded = config.parallel.shard != "none" and (workload.workers > 1 or config.parallel.offload)
    if not workload.on_gpu:
        return sizes.weights * size
    adapters = 0
    if config.lora.rank:  # The zeros of the policy's block-diagonal matrices are at most one more adapter.
        adapters = (trained_models(config) + 1) * trained_weights(config, sizes) * size
    if is_sharded:
        return sizes.weights * size + adapters
    if not workload.trains:  # Frozen weights are shared with the trainer.
        return 0
    if config.lora.rank:
        return adapters
    copies = trained_weights(config, sizes) * size + sizes.unrounded * (4 - size)
    if config.precision == "bf16" and not sizes.untied_head:  # The embeddings are in fp32, so the head gets its own.
        copies += sizes.vocabulary * sizes.width * size
    return copies
