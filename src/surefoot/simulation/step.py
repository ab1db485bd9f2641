"""A whole step of a run that samples: its memory plan, the busiest engine's sampling, and the update."""

import math
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from surefoot.config import Config
from surefoot.groups import Leaf
from surefoot.memory import MemoryPlan, ModelSizes, Workload, plan_memory
from surefoot.memory.sampler import VLLM_PROCESS_BYTES
from surefoot.memory.sizes import element_size, trained_weights
from surefoot.memory.traffic import bytes_sent
from surefoot.packing.planner import GroupShape, plan_micro_batches
from surefoot.parallel.world import group_size
from surefoot.sampling.native.engine import ADMISSION_HOST_SYNCS
from surefoot.sampling.native.scheduler import Limits
from surefoot.simulation.h100 import BANDWIDTH, LINK_BANDWIDTH, OPTIMIZER_BYTES, Formula
from surefoot.simulation.sampling import Reply, Sampling, simulate_sampling
from surefoot.training.step_size import MEASURED_SHARE

PROMPT_SPREAD = 0.6
SIBLING_SPREAD = 0.4
"""The standard deviations of the logarithm of a reply's length, between prompts and between one prompt's replies."""
MOST_HOST_SYNCS = 256
"""For a quick estimate, a long reply is decoded in this many stretches."""


class Lengths(NamedTuple):
    prompt: int
    mean_reply: float
    """The replies' mean. At `rollout.max_tokens`, all run to that limit."""


@dataclass(frozen=True)
class SimulatedStep:
    sampling: Sampling
    update_seconds: float
    seconds: float
    reply_tokens: int
    peak_bytes: float


def simulate_step(
    config: Config, sizes: ModelSizes, workload: Workload, lengths: Lengths, is_quick: bool = False
) -> SimulatedStep:
    """Simulates a step in which every reply has an advantage. Under `rollout.carry` it is one of the steady state."""
    formula = Formula(config, sizes)
    replies = reply_lengths(config, lengths.mean_reply)  # [prompts, samples]
    tokens = int(replies.sum()) + len(replies) * lengths.prompt
    whole = replace(workload, tokens=tokens // workload.workers // config.batch.updates)
    plan = plan_memory(config, sizes, whole, workload.device_bytes)
    sampling = _sampling(formula, workload, plan, lengths.prompt, replies, is_quick)
    update = _update_seconds(formula, workload, plan, lengths.prompt, replies)
    # On shared GPUs either phase fills the device, so a lag saves nothing there.
    overlaps = config.rollout.lag and config.vllm.gpus_per_worker
    seconds = max(sampling.seconds, update) if overlaps else sampling.seconds + update
    if workload.workers > 1 or config.vllm.gpus_per_worker:
        seconds += sizes.weights * element_size(config) / LINK_BANDWIDTH
    return SimulatedStep(sampling, update, seconds, int(replies.sum()), sum(plan.peak.values()))


def reply_lengths(config: Config, mean: float) -> np.ndarray:
    """Returns log-normal lengths [prompts, samples], cut at the run's limit, that have this mean."""
    prompts = config.batch.prompts
    limit = config.longest_completion
    rng = np.random.RandomState(0)
    shape = np.exp(rng.normal(0, PROMPT_SPREAD, (prompts, 1)))
    shape = shape * np.exp(rng.normal(0, SIBLING_SPREAD, (prompts, config.rollout.samples)))
    scale = limit / shape.min() if mean >= limit else mean
    for _ in range(50):
        scale *= min(mean, limit) / np.minimum(scale * shape, limit).mean()
    return np.rint(scale * shape).clip(1, limit).astype(int)


def _sampling(
    formula: Formula, workload: Workload, plan: MemoryPlan, prompt: int, replies: np.ndarray, is_quick: bool
) -> Sampling:
    config = formula.config
    limit = config.longest_completion
    gpus = config.vllm.tensor_parallel
    engines = max(1, workload.workers * (config.vllm.gpus_per_worker or 1) // gpus)
    shares = np.array_split(np.arange(replies.size), min(engines, replies.size))
    own = max(shares, key=lambda numbers: replies.flat[numbers].sum())
    carry = config.rollout.carry or limit
    requests = []
    for drawn in reversed(range(0, limit, carry)):  # The step also has what is left of earlier steps' replies.
        for number in own[replies.flat[own] > drawn].tolist():
            group = number // replies.shape[1] + len(replies) * drawn
            requests.append(Reply(group, drawn, int(replies.flat[number]) - drawn, min(carry, limit - drawn)))

    cache_bytes: float = plan.cache_bytes
    if config.rollout.engine == "vllm":
        cache_bytes = gpus * (plan.vllm_share * workload.device_bytes - 2 * VLLM_PROCESS_BYTES)
        cache_bytes -= formula.sizes.weights * element_size(config)
    slots = max(int(cache_bytes // formula.slot_bytes), prompt + limit)
    tuning = workload.tuning
    steps = max(tuning.decode_steps, limit // MOST_HOST_SYNCS if is_quick else 0)
    prefill_tokens = min(plan.token_budget, tuning.max_prefill_tokens)
    limits = Limits(slots, tuning.max_decode_rows, prefill_tokens, steps, ADMISSION_HOST_SYNCS * steps)
    return simulate_sampling(formula, limits, prompt, requests, gpus)


def _update_seconds(formula: Formula, workload: Workload, plan: MemoryPlan, prompt: int, replies: np.ndarray) -> float:
    config = formula.config
    sharing = group_size(workload.workers, config.parallel.sequence)
    updates = min(config.batch.updates, len(replies))
    scored = bool(config.loss.kl) + (updates * config.batch.epochs > 1) + MEASURED_SHARE * (config.optim.lr == "auto")
    trained = config.batch.epochs * (1 + (config.advantage.baseline == "critic"))
    sent = sum(bytes_sent(config, formula.sizes, replace(workload, tokens=plan.token_budget)).values())
    is_sharded = config.parallel.shard != "none"
    optimizer = OPTIMIZER_BYTES * trained_weights(config, formula.sizes) / BANDWIDTH
    optimizer = optimizer / workload.workers if is_sharded else optimizer + sent / LINK_BANDWIDTH

    def pass_seconds(items: list, lengths: np.ndarray) -> float:
        tokens = math.ceil(sum(item.num_tokens for item in items) / sharing)
        own = np.array([lengths[item.group, sibling] for item in items for sibling in item.siblings], float)
        pairs = float((own * (prompt + own / 2)).sum()) / sharing
        busy = trained * formula.forward_backward(tokens, pairs) + scored * formula.forward(tokens, pairs)
        return max(busy, trained * sent / LINK_BANDWIDTH) if is_sharded else busy

    seconds = 0.0
    for index in range(updates):
        lengths = replies[index::updates]
        shapes = [GroupShape(prompt, [[Leaf(length)] for length in group]) for group in lengths.tolist()]
        plans = plan_micro_batches(shapes, workload.workers // sharing, plan.token_budget * sharing)
        times = [[pass_seconds(items, lengths) for items in own] for own in plans]
        if is_sharded:  # The workers wait for each other in every pass.
            seconds += sum(map(max, zip_longest(*times, fillvalue=0.0)))
        else:
            seconds += max(map(sum, times))
        seconds += trained * optimizer
    return seconds
