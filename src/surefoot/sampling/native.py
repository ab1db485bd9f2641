"""The native sampler: one prefill per prompt, and a batch that finished rows leave and waiting ones join."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from surefoot.models.model import Model
from surefoot.ops.cache import SharedCache
from surefoot.ops.draw import draw
from surefoot.ops.host import prepacked
from surefoot.sampling.base import Deliver, Draft, Request

MOST_ROWS = {"cpu": 256, "cuda": 1024}
"""More rows are no faster, and each holds a vocabulary of logits."""


@dataclass
class NativeSampler:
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
                model.network(decoding.run)

    def shrink(self) -> bool:
        self.most_rows, self.prefill_tokens = self.last_rows // 2, self.prefill_tokens // 2
        return self.most_rows > 0

    def size_cache(self, model: Model, requests: Sequence[Request]) -> SharedCache:
        """As many rows, with the prompts that they need, as fit the memory bound; one at the least."""
        config, device = model.network.text_config, model.network.device
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        token_bytes = 2 * config.num_hidden_layers * heads * size * model.network.placement.dtype.itemsize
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
        return 2**30
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] / 2


@dataclass
class _Row:
    request: int
    sibling: int
    slot: int
    draft: Draft


class _Decoding:
    def __init__(
        self, sampler: NativeSampler, model: Model, requests: Sequence[Request], deliver: Deliver, greedy: bool
    ) -> None:
        self.sampler, self.requests, self.deliver, self.greedy = sampler, requests, deliver, greedy
        self.network, self.softmax = model.network, model.softmax
        self.cache = sampler.size_cache(model, requests)
        self.waiting = deque(
            (index, sibling) for index, each in enumerate(requests) for sibling in range(len(each.keys))
        )
        self.unfinished = [len(each.keys) for each in requests]
        self.free_slots = list(reversed(range(self.cache.prompt_shape[0])))
        self.slots: dict[int, int] = {}
        self.prompt_states: dict[int, Tensor] = {}
        self.rows: list[_Row] = []

    def run(self) -> None:
        while self.rows or self.waiting:
            states = [self._advance()] if self.rows else []
            states += [self.prompt_states[row.request][None] for row in self._admit()]
            self._draw(torch.cat(states))

    def _tensor(self, numbers: Sequence[int] | np.ndarray) -> Tensor:
        return torch.as_tensor(numbers, dtype=torch.int64, device=self.network.device)

    def _advance(self) -> Tensor:
        ages = [len(row.draft.tokens) - 1 for row in self.rows]
        tokens = [row.draft.tokens[-1] for row in self.rows]
        positions = [len(self.requests[row.request].prompt) + age for row, age in zip(self.rows, ages, strict=True)]
        attend = self.cache.decode([row.slot for row in self.rows], ages, self.network.device)
        return self.network.run_packed(self._tensor(tokens), self._tensor(positions), attend)

    def _admit(self) -> list[_Row]:
        before = len(self.rows)
        fresh: list[int] = []
        while self.waiting and len(self.rows) < self.cache.tail_shape[0]:
            index, sibling = self.waiting[0]
            if index not in self.slots:
                if not self.free_slots:
                    break
                self.slots[index] = self.free_slots.pop()
                if (
                    fresh
                    and sum(len(self.requests[each].prompt) for each in [*fresh, index]) > self.sampler.prefill_tokens
                ):
                    self._prefill(fresh)
                    fresh = []
                fresh.append(index)
            self.waiting.popleft()
            draft = Draft(self.requests[index].max_tokens, self.sampler.stop_ids)
            self.rows.append(_Row(index, sibling, self.slots[index], draft))
        if fresh:
            self._prefill(fresh)
        return self.rows[before:]

    def _prefill(self, indices: list[int]) -> None:
        prompts = [self.requests[index].prompt for index in indices]
        lengths = [len(prompt) for prompt in prompts]
        attend = self.cache.prefill([self.slots[index] for index in indices], lengths)
        positions = np.concatenate([np.arange(length) for length in lengths])
        hidden = self.network.run_packed(self._tensor(np.concatenate(prompts)), self._tensor(positions), attend)
        self.prompt_states.update(zip(indices, hidden[self._tensor(np.cumsum(lengths) - 1)], strict=True))

    def _draw(self, states: Tensor) -> None:
        logprobs = self.softmax.logprobs(self.network.lm.get_output_embeddings()(states))
        keys = self._tensor([self.requests[row.request].keys[row.sibling] for row in self.rows])
        tokens, chosen = draw(logprobs, keys, self._tensor([len(row.draft.tokens) for row in self.rows]), self.greedy)
        # Backwards, so that the row which fills a freed place has had its turn.
        for place, (token, logprob) in reversed(list(enumerate(zip(tokens.tolist(), chosen.tolist(), strict=True)))):
            row = self.rows[place]
            if (completion := row.draft.extend(token, logprob)) is not None:
                self._retire(place)
                if completion.stop == "nonfinite":
                    self.cache.scrub()
                self.deliver(row.request, row.sibling, completion)

    def _retire(self, place: int) -> None:
        index = self.rows[place].request
        last = self.rows.pop()
        if place < len(self.rows):
            self.rows[place] = last
            self.cache.move_row(len(self.rows), place, len(last.draft.tokens))
        self.unfinished[index] -= 1
        if not self.unfinished[index]:
            self.free_slots.append(self.slots.pop(index))
            del self.prompt_states[index]
