"""Joins the scheduler, the model runner and the weights into an engine.

Its steps run on the event loop of its callers, since a second thread would compete for the cores that PyTorch uses.
"""

import gc
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from surefoot.device import empty_cache, is_out_of_memory, tuning_for
from surefoot.errors import RunError, first_line, log
from surefoot.models.backbone import Backbone
from surefoot.models.model import Model
from surefoot.models.shapes import cached_width
from surefoot.ops.paged.cache import CACHE_DTYPES
from surefoot.packing.tree import TokenSequence, merge_key
from surefoot.sampling.completion import StopRules
from surefoot.sampling.in_process import InProcessEngine, Request
from surefoot.sampling.native.drafter import Drafter
from surefoot.sampling.native.model_runner import ModelRunner
from surefoot.sampling.native.scheduler import Limits, Scheduler
from surefoot.sampling.native.sequence import Pass, PassResult, Sequence
from surefoot.sampling.native.weights import ServedWeights

LEAST_STATE_SHARE = 0.25
ADMISSION_HOST_SYNCS = 4
"""Host syncs for which new requests may wait. A prefill has no CUDA graph, so it costs several decoding steps."""


def limits_for(backbone: Backbone, cache_bytes: float, token_budget: int, longest: int = 1) -> Limits:
    tuning = tuning_for(backbone.device)
    slot_bytes = 2 * cached_width(backbone.text_config) * backbone.placement.dtype.itemsize
    prefill_tokens = min(token_budget, tuning.max_prefill_tokens)
    if backbone.state_bytes:
        # Recurrent states get their share of the longest sequence's memory, with a floor since most are shorter.
        share = max(LEAST_STATE_SHARE, backbone.state_bytes / (backbone.state_bytes + longest * slot_bytes))
        state_slots = max(2, min(2 * tuning.max_decode_rows, int(share * cache_bytes // backbone.state_bytes)))
        cache_slots = max(1, int((cache_bytes - state_slots * backbone.state_bytes) // slot_bytes))
        rows = min(tuning.max_decode_rows, state_slots - 1)
        return Limits(cache_slots, rows, prefill_tokens, state_slots=state_slots)
    cache_slots = int(cache_bytes // slot_bytes)
    # Only the paged kernels read positions on the device, as multi-step decoding needs.
    decode_steps = tuning.decode_steps if backbone.capabilities.paged_kernels else 1
    admission_steps = 0
    if backbone.capabilities.cuda_graphs:
        admission_steps = ADMISSION_HOST_SYNCS * decode_steps
    return Limits(cache_slots, tuning.max_decode_rows, prefill_tokens, decode_steps, admission_steps)


@dataclass
class EngineStats:
    """Counts of passes and drafts since the weights were last updated."""

    passes: int = 0
    drafting_rows: int = 0
    """The number of sequences with a draft, summed over passes."""
    drafted: int = 0
    accepted: int = 0


class NativeEngine(InProcessEngine):
    scheduler: Scheduler
    runner: ModelRunner

    def __init__(self, stop_rules: StopRules, limits: Limits, speculate: int = 0) -> None:
        super().__init__(stop_rules)
        self.limits = limits
        self.speculate = speculate
        if limits.state_slots:  # A state cannot be taken back to before a wrong guess.
            self.speculate = 0
        self.weights: ServedWeights | None = None
        self.image_numbers: dict[bytes, int] = {}
        self.stats = EngineStats()

    def update_weights(self, model: Model, weight_overrides: Mapping[str, Tensor] | None = None) -> None:
        """Loads new weights of the same model, and resets the cache and the drafter, as in a resumed run."""
        tuning = tuning_for(model.backbone.device)
        if self.weights is None:
            self.weights = ServedWeights(model.backbone, model.adapter)
            served = replace(model, backbone=self.weights.backbone)
            self.runner = ModelRunner(served)
            if model.backbone.capabilities.cuda_graphs:
                self.runner.use_graphs(self.limits.rows, self.limits.cache_slots)
        self.sleep()
        self.weights.load(weight_overrides or {}, in_8_bits=bool(model.sampled_in))
        self.runner.cache.dtype = CACHE_DTYPES[model.sampled_in]
        limits = replace(self.limits, cache_slots=int(self.limits.cache_slots / self.runner.slot_share()))
        self.scheduler = Scheduler(limits, Drafter(self.speculate, tuning.tokens_per_weight_read))
        self.stats = EngineStats()

    def sleep(self) -> None:
        if self.weights:
            self.weights.release()
            self.runner.release()
        self.image_numbers = {}
        empty_cache()

    def add(self, request: Request) -> None:
        keys = merge_key(TokenSequence(request.prompt, request.images), self.image_numbers)
        self.scheduler.add(Sequence(request, keys))

    def step(self) -> None:
        scheduler = self.scheduler
        scheduler.drop_cancelled()
        scheduled = scheduler.schedule()
        if not scheduled.chunks:
            if scheduler.waiting:  # One sequence always runs, even if it needs more than the cache was given.
                longest = max(sequence.max_slots for sequence in scheduler.waiting)
                self.restart(replace(scheduler.limits, cache_slots=longest))
            return
        try:
            self._grow_cache()
            result = self.runner.run(scheduled)
        except Exception as error:
            if not is_out_of_memory(error):
                self.restart(scheduler.limits)
                raise
            failure = first_line(error)
        else:
            self._advance(scheduled, result)
            return
        self._shrink(scheduled, failure)  # Only now have the failed pass's tensors gone, with its traceback.

    def _grow_cache(self) -> None:
        is_static = tuning_for(self.runner.backbone.device).static_sampler_memory
        scheduler = self.scheduler
        parts = ((scheduler.cache, self.runner.cache, scheduler.running), (scheduler.states, self.runner.states, ()))
        for slots, memory, growing in parts:
            if slots.high_water < memory.num_slots:
                continue
            if is_static:
                memory.grow(slots.capacity)
            else:  # Growing copies the cache, while pages that are never written cost nothing.
                to_come = sum(sequence.tokens_left for sequence in growing)
                memory.grow(min(slots.capacity, 2 * slots.high_water + to_come))

    def _advance(self, scheduled: Pass, result: PassResult) -> None:
        self.stats.passes += scheduled.steps
        self.decode_passes += scheduled.steps
        first = 0
        for draws in scheduled.draws:
            own = slice(first, first + len(draws.rows) * scheduled.steps)
            first = own.stop
            old_length = len(draws.sequence)
            self.scheduler.advance(draws, result.part(own))
            if draws.draft:
                self.stats.drafting_rows += 1
                self.stats.drafted += len(draws.draft)
                self.stats.accepted += max(0, len(draws.sequence) - old_length - 1)

    def _shrink(self, failed: Pass, failure: str) -> None:
        """Halves the engine's limits after running out of memory, until the next weight update. Sampled tokens stay."""
        limits = self.scheduler.limits
        longest = max(sequence.max_slots for sequence in self.scheduler.running)
        if failed.num_tokens == 1 and len(self.scheduler.running) == 1 and limits.cache_slots <= longest:
            raise RunError(f"Out of memory while sampling; lower rollout.max_tokens. ({failure})")
        rows = max(1, len(self.scheduler.running) // 2)
        prefill_tokens = max(1, limits.prefill_tokens // 2)
        log.warning(f"Out of memory while sampling: going on with {rows} sequences at once. The samples are the same.")
        self.scheduler.drafter.most_tokens = 0
        gc.collect()
        cache_slots = max(longest, limits.cache_slots // 2)
        limits = replace(limits, state_slots=min(limits.state_slots, 2 * rows))
        self.restart(replace(limits, cache_slots=cache_slots, rows=rows, prefill_tokens=prefill_tokens))

    def restart(self, limits: Limits) -> None:
        """Empties the KV cache, and goes on under `limits`."""
        self.scheduler.restart(limits)
        self.runner.release()
        empty_cache()
