"""The native sampler: one prefill per prompt, and a batch that finished rows leave and waiting ones join."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.batch import Placed, Span
from surefoot.groups import Completion, common_opening
from surefoot.models.model import Model
from surefoot.models.shapes import key_width, layer_configs
from surefoot.models.vision import Row
from surefoot.ops.cache import SharedCache
from surefoot.ops.draw import draw
from surefoot.ops.graphs import Repeater
from surefoot.ops.host import prepacked
from surefoot.sampling.base import Deliver, Draft, Request, Sampler

MOST_ROWS = {"cpu": 256, "cuda": 1024}
"""More rows are no faster, and each holds a vocabulary of logits."""
CPU_CACHE_BYTES = 2**30
BURST = {"cpu": 1, "cuda": 32}
"""Tokens drawn between two looks at which rows have ended. A GPU would stand idle during each look."""
WORTH_A_PASS = 64
"""Prompts that have so many more tokens in common get a prefill of their own."""


@dataclass
class NativeSampler(Sampler):
    stop_ids: frozenset[int]
    prefill_tokens: int
    cache_bytes: float | None = None
    most_rows: int | None = None
    last_rows: int = 1

    @torch.no_grad()
    def generate(self, model: Model, requests: Sequence[Request], deliver: Deliver, greedy: bool = False) -> None:
        if requests:
            decoding = _Decoding(self, model, requests, deliver, greedy)
            with prepacked(model.network.lm, model.network.placement.dtype):
                model.run(decoding.run)

    def shrink(self) -> bool:
        self.most_rows, self.prefill_tokens = self.last_rows // 2, self.prefill_tokens // 2
        return self.most_rows > 0

    def size_cache(self, model: Model, requests: Sequence[Request]) -> SharedCache:
        """As many rows, with the prompts that they need, as fit the memory bound; one at the least."""
        config, device = model.network.text_config, model.network.device
        token_bytes = 2 * sum(map(key_width, layer_configs(config))) * model.network.placement.dtype.itemsize
        tokens = (self.cache_bytes or _default_cache_bytes(device)) / token_bytes
        prompt, tail = max(len(each.prompt) for each in requests), max(each.max_tokens for each in requests)
        siblings = max(len(each.keys) for each in requests)
        rows = min(sum(len(each.keys) for each in requests), self.most_rows or MOST_ROWS[device.type])
        while True:
            # A straggler keeps its prompt's slot, so slots outnumber the groups that would fill the rows.
            slots = min(len(requests), rows, -(-2 * rows // siblings))
            if rows == 1 or slots * prompt + rows * tail <= tokens:
                self.last_rows = rows
                return SharedCache(slots, prompt, rows, tail)
            rows -= 1


def _default_cache_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] / 2


def graphs_agree(model: Model) -> bool:
    """Whether decoding from a CUDA graph gives what it gives without one. The model must be unsharded."""
    request = Request(np.arange(1, 6), [1, 2, 3], 48)  # Two bursts.
    drawn: dict[bool, list[Completion]] = {False: [], True: []}
    try:
        for model.network.use_graphs in drawn:
            sampler = NativeSampler(frozenset(), 8)
            sampler.generate(model, [request], lambda _, __, each: drawn[model.network.use_graphs].append(each))
    finally:
        model.network.use_graphs = False
    plain, replayed = (np.concatenate([each.columns["sampler"] for each in own]) for own in drawn.values())
    return np.allclose(plain, replayed, atol=1e-3)


@dataclass
class _Row:
    request: int
    sibling: int
    draft: Draft


@dataclass
class _Prompt:
    slot: int
    next_position: int
    """Its length, unless an image takes fewer positions than tokens."""
    unfinished: int


class _Decoding:
    def __init__(
        self, sampler: NativeSampler, model: Model, requests: Sequence[Request], deliver: Deliver, greedy: bool
    ) -> None:
        self.sampler, self.requests, self.deliver, self.greedy = sampler, requests, deliver, greedy
        self.network, self.softmax = model.network, model.softmax
        self.cache = sampler.size_cache(model, requests)
        self.repeat = Repeater(model.network.use_graphs)
        self.unread = deque(range(len(requests)))
        self.free_slots = list(reversed(range(self.cache.slots)))
        self.prompts: dict[int, _Prompt] = {}
        self.waiting: deque[_Row] = deque()
        """Rows that have their first token, and no place in the batch yet."""
        self.rows: list[_Row] = []

    def run(self) -> None:
        while self.rows or self.waiting or self.unread:
            while indices := self._next_prompts():
                self._prefill(indices)
            while self.waiting and len(self.rows) < self.cache.rows:
                self.rows.append(self.waiting.popleft())
            if self.rows:
                self._decode()

    def _tensor(self, numbers: Any) -> Tensor:
        return torch.as_tensor(numbers, dtype=torch.int64, device=self.network.device)

    def _logprobs(self, states: Tensor) -> Tensor:
        return self.softmax.logprobs(self.network.lm.get_output_embeddings()(states))

    def _next_prompts(self) -> list[int]:
        """As many as the free rows call for, and as fit the free slots and one pass."""
        indices: list[int] = []
        tokens, rows = 0, len(self.rows) + len(self.waiting)
        while self.unread and rows < self.cache.rows and len(indices) < len(self.free_slots):
            request, *following = (self.requests[index] for index in islice(self.unread, 2))
            opening = common_opening(self.requests[indices[0]], request) if indices else 0
            tokens, rows = tokens + len(request.prompt) - opening, rows + len(request.keys)
            # In a later turn siblings come as prompts of their own, and share most with the first of them.
            leads = following and common_opening(request, following[0]) > opening + WORTH_A_PASS
            if indices and (leads or tokens > self.sampler.prefill_tokens):
                break
            indices.append(self.unread.popleft())
        return indices

    def _prefill(self, indices: list[int]) -> None:
        requests, slots = [self.requests[index] for index in indices], [self.free_slots.pop() for _ in indices]
        openings = [0, *(common_opening(requests[0], request) for request in requests[1:])]
        fed = [request.prompt[opening:] for request, opening in zip(requests, openings, strict=True)]
        spans = [Span(len(tokens), opening=opening) for tokens, opening in zip(fed, openings, strict=True)]
        ends = np.cumsum([span.prompt for span in spans])
        row = self.network.row(
            self._tensor(np.concatenate(fed)),
            self._tensor(np.concatenate([span.opening + np.arange(span.prompt) for span in spans])),
            [
                Placed(picture, end - len(request.prompt) + picture.start, end)
                for request, end in zip(requests, ends, strict=True)
                for picture in request.pictures
            ],
        )
        hidden = self.network.run_packed(row, self.cache.prefill(slots, spans, self.network.use_flash))
        lasts = self._tensor(ends - 1)
        positions = row.positions[lasts].view(len(lasts), -1).amax(1).tolist()
        firsts = zip(indices, slots, positions, self._logprobs(hidden.states[lasts]), strict=True)
        for index, slot, position, logprobs in firsts:
            keys = self._tensor(self.requests[index].keys)
            self.prompts[index] = _Prompt(slot, position + 1, len(keys))
            tokens, chosen = draw(logprobs.expand(len(keys), -1), keys, torch.zeros_like(keys), self.greedy)
            for sibling, (token, logprob) in enumerate(zip(tokens.tolist(), chosen.tolist(), strict=True)):
                new = _Row(index, sibling, Draft(self.requests[index].max_tokens, self.sampler.stop_ids))
                if not self._extend(new, [token], [logprob]):
                    self.waiting.append(new)

    def _decode(self) -> None:
        """A burst of tokens for every row, with nothing read back until its end. Rows that end run on unheeded."""
        drafts, prompts = [row.draft for row in self.rows], [self.prompts[row.request] for row in self.rows]
        count = min(BURST[self.network.device.type], max(draft.limit - len(draft.tokens) for draft in drafts))
        longest = max(min(len(draft.tokens) + count, draft.limit) for draft in drafts) - 1
        seating = self.cache.seat([prompt.slot for prompt in prompts], longest)
        tokens, ages, last_ages, offsets, keys = self._tensor(
            [
                [draft.tokens[-1] for draft in drafts],
                [len(draft.tokens) - 1 for draft in drafts],
                [draft.limit - 2 for draft in drafts],
                [prompt.next_position for prompt in prompts],
                [self.requests[row.request].keys[row.sibling] for row in self.rows],
            ]
        )
        turn, drawn = self._tensor([0]), tokens.new_zeros(len(drafts), count)
        logprobs = torch.zeros_like(drawn, dtype=torch.float32)

        def step() -> None:
            hidden = self.network.run_packed(Row(tokens, offsets + ages), seating.attention(ages))
            new, chosen = draw(self._logprobs(hidden.states), keys, ages + 1, self.greedy)
            drawn.index_copy_(1, turn, tokens.copy_(new)[:, None])
            logprobs.index_copy_(1, turn, chosen[:, None])
            ages.add_(1).clamp_(max=last_ages)
            turn.add_(1)

        self.repeat(step, count)
        # Backwards, so that the row which fills a freed place has had its turn.
        for place, (new, chosen) in reversed(list(enumerate(zip(drawn.tolist(), logprobs.tolist(), strict=True)))):
            if self._extend(self.rows[place], new, chosen):
                last = self.rows.pop()
                if place < len(self.rows):
                    self.rows[place] = last
                    self.cache.move_row(len(self.rows), place)

    def _extend(self, row: _Row, tokens: list[int], logprobs: list[float]) -> bool:
        """Returns whether the row has ended."""
        completion = next(filter(None, map(row.draft.extend, tokens, logprobs)), None)
        if completion is None:
            return False
        if not math.isfinite(sum(logprobs)):
            self.cache.scrub()
        self.deliver(row.request, row.sibling, completion)
        prompt = self.prompts[row.request]
        prompt.unfinished -= 1
        if not prompt.unfinished:
            self.free_slots.append(self.prompts.pop(row.request).slot)
        return True
