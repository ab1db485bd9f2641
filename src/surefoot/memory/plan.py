"""Divides a worker's device between the trainer and its engine."""

import math
from dataclasses import dataclass, replace

from surefoot.config import Config
from surefoot.memory import sampler
from surefoot.memory.estimator import Phases, estimate, phases, samples_during_updates, total
from surefoot.memory.sizes import ModelSizes, Workload

USABLE = 0.9
"""The share of free memory that is given out. The rest is for what the estimate misses."""
MOST_TOKENS = 2**15
EFFICIENT_TOKENS = 2**13
"""A pass length that keeps a GPU busy. Beyond it, memory does more good elsewhere."""
TOKEN_STEP = 1024
CPU_ACTIVATION_SHARE = 1 / 8
VLLM_SHARE_OF_OWN_GPU = 0.9
VLLM_SHARE_OF_HOST = 0.4


@dataclass(frozen=True)
class MemoryPlan:
    """The division of a device's memory between the trainer and the sampler, which is the same on every worker."""

    token_budget: int
    """The most tokens in one of the trainer's forward passes."""
    sync_every_pass: bool
    """Whether sharded gradients are reduced after each pass, for lack of room to keep them whole."""
    cache_bytes: int
    """The bytes for the native engine's KV cache."""
    vllm_share: float
    """vLLM's share of each device that it runs on, as in its `gpu_memory_utilization`."""
    peak: dict[str, float]
    """The estimated bytes by use, if every part keeps to the plan."""


def plan_memory(config: Config, sizes: ModelSizes, workload: Workload, free: float) -> MemoryPlan:
    """Divides `free` bytes, measured before any weight is loaded, between the trainer's passes and the sampler.

    `workload.tokens` are a whole update's. Given settings and each part's minimum are kept even if they do not fit.
    """
    planner = _Planner(config, sizes, workload, USABLE * free)
    budget = planner.token_budget(sync_every_pass=True)
    sync_every_pass = config.parallel.shard != "none" and not planner.keeps_whole_gradients(budget)
    if not sync_every_pass:
        budget = planner.token_budget(sync_every_pass=False)
    allowed = planner.sampler_allowance(budget, sync_every_pass)
    cache_bytes = math.ceil(allowed)
    if sampler.vllm_shares_gpu(config, workload):
        cache_bytes = 0
    return MemoryPlan(
        token_budget=budget,
        sync_every_pass=sync_every_pass,
        cache_bytes=cache_bytes,
        vllm_share=_vllm_share(config, workload, allowed),
        peak=estimate(config, sizes, workload.in_passes_of(budget), allowed, sync_every_pass),
    )


def least_tokens(config: Config, workload: Workload) -> int:
    """Returns the smallest token budget per micro-batch that the settings allow."""
    return config.batch.tokens or math.ceil(workload.longest / min(config.parallel.sequence, workload.workers))


def _vllm_share(config: Config, workload: Workload, allowed: float) -> float:
    if config.vllm.memory:
        return config.vllm.memory
    if sampler.vllm_shares_gpu(config, workload):
        return min(VLLM_SHARE_OF_OWN_GPU, allowed / workload.device_bytes)
    if config.vllm.gpus_per_worker:
        return VLLM_SHARE_OF_OWN_GPU
    return VLLM_SHARE_OF_HOST


@dataclass(frozen=True)
class _Planner:
    config: Config
    sizes: ModelSizes
    workload: Workload
    room: float

    @property
    def _most_tokens(self) -> int:
        """The largest useful token budget: about twice the usual update's tokens, since updates vary."""
        return max(EFFICIENT_TOKENS, TOKEN_STEP * math.ceil(2 * self.workload.tokens / TOKEN_STEP))

    def _phases(self, budget: int, sync_every_pass: bool) -> Phases:
        """Estimates resident, training and sampling bytes in the worst case: a full pass that follows another."""
        full_pass = replace(self.workload, tokens=min(budget, self._most_tokens), accumulates=True)
        return phases(self.config, self.sizes, full_pass, sync_every_pass)

    def token_budget(self, sync_every_pass: bool) -> int:
        """Returns the most tokens per pass that fit in memory. Async sampling comes first past `EFFICIENT_TOKENS`."""
        config = self.config
        least = least_tokens(config, self.workload)
        if config.batch.tokens:
            return least
        if budgets := self.workload.tuning.token_budgets:
            return max(least, next(filter(self._is_modest, budgets), budgets[-1]))
        allowance = sampler.allowance(config, self.sizes, self.workload)
        spare = max(0.0, self._left_for_sampler(least, sync_every_pass) - allowance.least)
        for budget in range(min(MOST_TOKENS, self._most_tokens), least, -TOKEN_STEP):
            reserved = allowance.most
            if budget <= EFFICIENT_TOKENS:
                reserved = min(allowance.most, allowance.least + spare / 2)
            if self._update_fits(budget, sync_every_pass, reserved):
                return budget
        return least

    def _is_modest(self, budget: int) -> bool:
        """Whether a pass's activations take little of a CPU's memory, which other programs need too."""
        training = self._phases(budget, sync_every_pass=True)[1]
        return training["activations"] <= CPU_ACTIVATION_SHARE * self.room

    def keeps_whole_gradients(self, budget: int) -> bool:
        """Whether to keep unsharded gradients, which spares a reduction per pass but must not make passes short."""
        if self.config.parallel.offload:
            return False
        smaller = self.token_budget(sync_every_pass=False)
        least = sampler.allowance(self.config, self.sizes, self.workload).least
        return smaller >= min(budget, EFFICIENT_TOKENS) and self._update_fits(smaller, False, least)

    def _update_fits(self, budget: int, sync_every_pass: bool, allowed: float) -> bool:
        """Whether a training update fits in memory, beside `allowed` bytes for the sampler if sampling overlaps it."""
        resident, training, sampling = self._phases(budget, sync_every_pass)
        needed = total(resident) + total(training)
        if samples_during_updates(self.config, self.workload):
            needed += total(sampling) + total(sampler.allowance_bytes(self.config, self.sizes, self.workload, allowed))
        return needed <= self.room

    def _left_for_sampler(self, budget: int, sync_every_pass: bool) -> float:
        resident, training, sampling = self._phases(budget, sync_every_pass)
        left = self.room - total(resident) - total(sampling)
        if samples_during_updates(self.config, self.workload):
            left -= total(training)
        return left

    def sampler_allowance(self, budget: int, sync_every_pass: bool) -> float:
        least, most = sampler.allowance(self.config, self.sizes, self.workload)
        return max(least, min(most, self._left_for_sampler(budget, sync_every_pass)))
