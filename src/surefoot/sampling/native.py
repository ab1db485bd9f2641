"""The native engine: one prefill per prompt, and continuous batching of the sequences that follow from it."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.device import free_memory, tuning_for
from surefoot.groups import Trajectory
from surefoot.models.model import Model
from surefoot.models.shapes import key_width, layer_configs
from surefoot.models.vision import DecoderInput
from surefoot.ops.attention import TreeAttention
from surefoot.ops.cuda_graphs import CudaGraphRunner
from surefoot.ops.draw import draw
from surefoot.ops.host import prepacked
from surefoot.ops.kv_cache import KVCache
from surefoot.packing.tree import TokenSequence, build_prefix_tree, shared_prompt_len
from surefoot.sampling.base import Engine, GenerationRequest, OnFinished, SequenceState


@dataclass
class NativeEngine(Engine):
    stop_ids: frozenset[int]
    prefill_tokens: int
    cache_bytes: float | None = None
    max_rows: int | None = None
    last_rows: int = 1

    @torch.no_grad()
    def generate(
        self, model: Model, requests: Sequence[GenerationRequest], on_finished: OnFinished, greedy: bool = False
    ) -> None:
        if requests:
            scheduler = _Scheduler(self, model, requests, on_finished, greedy)
            with prepacked(model.backbone.lm, model.backbone.placement.dtype):
                model.run(scheduler.run)

    def shrink(self) -> bool:
        self.max_rows = self.last_rows // 2
        self.prefill_tokens //= 2
        return self.max_rows > 0

    def size_cache(self, model: Model, requests: Sequence[GenerationRequest]) -> KVCache:
        """As many rows, with the prompts that they need, as fit the memory bound; one at the least."""
        backbone = model.backbone
        tuning = tuning_for(backbone.device)
        cache_bytes = self.cache_bytes or tuning.kv_cache_bytes or free_memory(backbone.device) / 2
        token_bytes = 2 * sum(map(key_width, layer_configs(backbone.text_config))) * backbone.placement.dtype.itemsize
        prompt_len = max(len(request.prompt) for request in requests)
        suffix_len = max(request.max_tokens for request in requests)
        siblings = [len(request.seeds) for request in requests]
        rows = min(sum(siblings), self.max_rows or tuning.max_decode_rows)
        while True:
            # A straggler keeps its prompt's slot, so slots outnumber the groups that would fill the rows.
            slots = min(len(requests), rows, math.ceil(2 * rows / max(siblings)))
            if rows == 1 or (slots * prompt_len + rows * suffix_len) * token_bytes <= cache_bytes:
                self.last_rows = rows
                return KVCache(slots, prompt_len, rows, suffix_len)
            rows -= 1


def graphs_agree(model: Model) -> bool:
    """Whether decoding from a CUDA graph gives what it gives without one. The model must be unsharded."""
    backbone = model.backbone
    capabilities = backbone.capabilities

    def sampled_logprobs(cuda_graphs: bool) -> np.ndarray:
        finished: list[Trajectory] = []
        backbone.capabilities = replace(capabilities, cuda_graphs=cuda_graphs)
        request = GenerationRequest(np.arange(1, 6), [1, 2, 3], 48)  # Long enough for two replays of the graph.
        NativeEngine(frozenset(), 8).generate(model, [request], lambda _, __, reply: finished.append(reply))
        return np.concatenate([reply.columns["sampler"] for reply in finished])

    try:
        return np.allclose(sampled_logprobs(False), sampled_logprobs(True), atol=1e-3)
    finally:
        backbone.capabilities = capabilities


@dataclass
class _Row:
    request: int
    sibling: int
    state: SequenceState


@dataclass
class _CachedPrompt:
    slot: int
    next_position: int
    """Its length, unless an image takes fewer positions than tokens."""
    unfinished: int


class _Scheduler:
    def __init__(
        self,
        engine: NativeEngine,
        model: Model,
        requests: Sequence[GenerationRequest],
        on_finished: OnFinished,
        greedy: bool,
    ) -> None:
        self.engine = engine
        self.requests = requests
        self.on_finished = on_finished
        self.greedy = greedy
        self.backbone = model.backbone
        self.softmax = model.softmax
        self.cache = engine.size_cache(model, requests)
        self.repeat = CudaGraphRunner(model.backbone.capabilities.cuda_graphs)
        self.pending = deque(range(len(requests)))
        """Requests that have had no prefill yet."""
        self.free_slots = list(reversed(range(self.cache.slots)))
        self.prompts: dict[int, _CachedPrompt] = {}
        self.waiting: deque[_Row] = deque()
        """Rows that have their first token, and no place in the batch yet."""
        self.running: list[_Row] = []

    def run(self) -> None:
        while self.running or self.waiting or self.pending:
            while indices := self._next_prefill():
                self._prefill(indices)
            while self.waiting and len(self.running) < self.cache.rows:
                self.running.append(self.waiting.popleft())
            if self.running:
                self._decode()

    def _tensor(self, numbers: Any) -> Tensor:
        return torch.as_tensor(numbers, dtype=torch.int64, device=self.backbone.device)

    def _logprobs(self, hidden: Tensor) -> Tensor:
        return self.softmax.logprobs(self.backbone.lm.get_output_embeddings()(hidden))

    def _next_prefill(self) -> list[int]:
        """As many requests as the free rows call for, and as fit the free slots and one pass."""
        indices: list[int] = []
        tokens = 0
        rows = len(self.running) + len(self.waiting)
        while self.pending and rows < self.cache.rows and len(indices) < len(self.free_slots):
            request = self.requests[self.pending[0]]
            tokens += len(request.prompt)
            if indices:
                tokens -= shared_prompt_len([self.requests[indices[-1]], request])
                if tokens > self.engine.prefill_tokens:
                    break
            rows += len(request.seeds)
            indices.append(self.pending.popleft())
        return indices

    def _prefill(self, indices: list[int]) -> None:
        """One pass over the prompts as a prefix tree, which also draws each sibling's first token."""
        backbone = self.backbone
        requests = [self.requests[index] for index in indices]
        slots = [self.free_slots.pop() for _ in indices]
        tree = build_prefix_tree([TokenSequence(request.prompt, request.images) for request in requests])
        embedded = backbone.embed(self._tensor(tree.tokens), self._tensor(tree.layout.depth), tree.images)
        attention = TreeAttention(tree.layout, backbone.capabilities.flex_attention)
        output = backbone.forward_packed(embedded, self.cache.prefill(slots, tree.indices, attention))
        last_tokens = self._tensor([prompt[-1] for prompt in tree.indices])  # [prompts]
        last_positions = embedded.positions[last_tokens].view(len(indices), -1).amax(1).tolist()
        logprobs = self._logprobs(output.states[last_tokens])  # [prompts, vocabulary]
        for number, index in enumerate(indices):
            self.prompts[index] = _CachedPrompt(slots[number], last_positions[number] + 1, len(requests[number].seeds))
            self._start_rows(index, logprobs[number])

    def _start_rows(self, index: int, logprobs: Tensor) -> None:
        request = self.requests[index]
        seeds = self._tensor(request.seeds)  # [siblings]
        tokens, chosen = draw(logprobs.expand(len(seeds), -1), seeds, torch.zeros_like(seeds), self.greedy)
        for sibling, (token, logprob) in enumerate(zip(tokens.tolist(), chosen.tolist(), strict=True)):
            row = _Row(index, sibling, SequenceState(request.max_tokens, self.engine.stop_ids))
            if not self._extend(row, [token], [logprob]):
                self.waiting.append(row)

    def _decode(self) -> None:
        """Several steps for every row, with nothing read back until the last. Rows that end run on unheeded."""
        states = [row.state for row in self.running]
        prompts = [self.prompts[row.request] for row in self.running]
        most_left = max(state.limit - len(state.tokens) for state in states)
        steps = min(tuning_for(self.backbone.device).decode_steps, most_left)
        longest_suffix = max(min(len(state.tokens) + steps, state.limit) for state in states) - 1
        metadata = self.cache.prepare_decode([prompt.slot for prompt in prompts], longest_suffix)
        per_row = []
        for row, state, prompt in zip(self.running, states, prompts, strict=True):
            seed = self.requests[row.request].seeds[row.sibling]
            per_row.append([state.tokens[-1], len(state.tokens) - 1, state.limit - 2, prompt.next_position, seed])
        tokens, suffix_lens, max_suffix_lens, offsets, seeds = self._tensor(per_row).T.contiguous()  # [rows] each
        step_index = self._tensor([0])
        drawn = tokens.new_zeros(len(states), steps)
        logprobs = torch.zeros_like(drawn, dtype=torch.float32)

        def step() -> None:
            inputs = DecoderInput(tokens, offsets + suffix_lens)
            output = self.backbone.forward_packed(inputs, metadata.attention(suffix_lens))
            new_tokens, chosen = draw(self._logprobs(output.states), seeds, suffix_lens + 1, self.greedy)
            tokens.copy_(new_tokens)
            drawn.index_copy_(1, step_index, tokens[:, None])
            logprobs.index_copy_(1, step_index, chosen[:, None])
            suffix_lens.add_(1).clamp_(max=max_suffix_lens)
            step_index.add_(1)

        self.repeat(step, steps)
        self._extend_running(drawn.tolist(), logprobs.tolist())

    def _extend_running(self, tokens: list[list[int]], logprobs: list[list[float]]) -> None:
        # Backwards, so that the row which fills a freed place has had its turn.
        for place in reversed(range(len(self.running))):
            if self._extend(self.running[place], tokens[place], logprobs[place]):
                last = self.running.pop()
                if place < len(self.running):
                    self.running[place] = last
                    self.cache.move_row(len(self.running), place)

    def _extend(self, row: _Row, tokens: list[int], logprobs: list[float]) -> bool:
        """Returns whether the row has ended."""
        for token, logprob in zip(tokens, logprobs, strict=True):
            reply = row.state.extend(token, logprob)
            if reply is not None:
                break
        else:
            return False
        if not math.isfinite(sum(logprobs)):
            self.cache.clear_nonfinite()
        self.on_finished(row.request, row.sibling, reply)
        prompt = self.prompts[row.request]
        prompt.unfinished -= 1
        if not prompt.unfinished:
            self.free_slots.append(self.prompts.pop(row.request).slot)
        return True
