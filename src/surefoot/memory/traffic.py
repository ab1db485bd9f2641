"""The bytes that one worker sends to the others in a training pass of the policy."""

from surefoot.config import Config
from surefoot.memory.sizes import ModelSizes, Workload, element_size, expert_workers, trained_weights
from surefoot.parallel.world import group_size


def bytes_sent(config: Config, sizes: ModelSizes, workload: Workload) -> dict[str, float]:
    """Estimates the bytes that a worker sends to others per training pass, by use, if experts get equal loads."""
    size = element_size(config)
    workers = workload.workers
    trained = trained_weights(config, sizes)
    if config.parallel.shard == "none":
        return {"gradients": 2 * 4 * trained * _to_others(workers)}
    forwards = 1 + config.batch.recompute
    peers = expert_workers(config, workload)
    divided = 0
    if peers > 1:
        divided = sizes.experts
    pooled = divided / peers * _to_others(workers // peers)  # Experts gathered from the other replicas.
    gathers = 1 + (config.parallel.shard == "full")
    gradients = trained * _to_others(workers)
    if not config.lora.rank:
        gradients += pooled - divided * _to_others(workers)
    # Tokens go to their experts and back, and the backward pass repeats both trips.
    routed = 2 * sizes.routed_width * _to_others(peers)
    sharing = group_size(workers, config.parallel.sequence)
    attended = 2 * sizes.layers * (sizes.query_width + sizes.key_width) * _to_others(sharing)
    uses = {
        "weights": size * (gathers * (sizes.weights - divided) * _to_others(workers) + forwards * pooled),
        "gradients": 4 * gradients,
        "tokens": size * (forwards + 1) * workload.tokens * (routed + attended),
    }
    return {use: count for use, count in uses.items() if count}


def _to_others(workers: int) -> float:
    return (workers - 1) / workers
