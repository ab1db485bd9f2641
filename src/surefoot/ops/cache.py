"""Keys and values for decoding: one copy per prompt, which its siblings share, and a tail per row."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surefoot.batch import Span
from surefoot.ops.attention import Rule, packed_attention

Attend = Callable[[int, Tensor, Tensor, Tensor, Rule], Tensor]
"""(layer, query, key, value, rule) to output, each tensor as [1, heads, tokens, head size]."""


class SharedCache:
    """Live rows fill the first places of the tail store, so that decoding works on views and copies nothing."""

    def __init__(self, slots: int, prompt_tokens: int, rows: int, tail_tokens: int) -> None:
        self.prompt_shape, self.tail_shape = (slots, prompt_tokens), (rows, tail_tokens)
        self.prompt_lengths = [0] * slots
        self.prompts: dict[int, Tensor] = {}
        self.tails: dict[int, Tensor] = {}

    def prefill(self, slots: Sequence[int], lengths: Sequence[int]) -> Attend:
        """Attention for prompts packed in one row, which stores each in its slot."""
        spans = [Span(length) for length in lengths]
        for slot, length in zip(slots, lengths, strict=True):
            self.prompt_lengths[slot] = length

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
            if layer not in self.prompts:
                for store, (count, tokens) in ((self.prompts, self.prompt_shape), (self.tails, self.tail_shape)):
                    store[layer] = key.new_zeros(2, count, key.shape[1], tokens, key.shape[3])
            for slot, part in zip(slots, torch.cat([key, value]).split(list(lengths), 2), strict=True):
                self.prompts[layer][:, slot, :, : part.shape[2]] = part
            return packed_attention(query, key, value, spans, rule)

        return attend

    def decode(self, slots: Sequence[int], ages: Sequence[int], device: torch.device) -> Attend:
        """Attention for one new token per row. Row i continues prompt `slots[i]`, and has `ages[i]` tokens stored."""
        return _DecodeStep(self, slots, ages, device)

    def move_row(self, source: int, target: int, tokens: int) -> None:
        for tail in self.tails.values():
            tail[:, target, :, :tokens] = tail[:, source, :, :tokens]

    def scrub(self) -> None:
        """Masked places get weight 0, but 0 x NaN would still reach the next row or prompt that is stored there."""
        for store in (*self.prompts.values(), *self.tails.values()):
            store.nan_to_num_(0.0, 0.0, 0.0)


class _DecodeStep:
    """Works out the indices and masks once, for all layers."""

    def __init__(self, cache: SharedCache, slots: Sequence[int], ages: Sequence[int], device: torch.device) -> None:
        taken = [0] * (max(slots) + 1)
        seats = []
        for slot in slots:
            seats.append(taken[slot])
            taken[slot] += 1
        lengths = [cache.prompt_lengths[slot] for slot in slots]
        self.cache, self.grid = cache, (len(taken), max(taken))
        self.prompt_tokens, self.tail_tokens = max(lengths), max(ages) + 1
        table = torch.tensor([range(len(slots)), slots, seats, ages, lengths], device=device)
        self.rows, self.slots, self.seats, self.ages, self.lengths = table
        self.masks: dict[int | None, Tensor] = {}

    def _mask(self, window: int | None) -> Tensor:
        """0 where a row may look and -inf elsewhere, over its prompt's places and then its tail's."""
        if window not in self.masks:
            ages, lengths = self.ages[:, None], self.lengths[:, None]
            in_prompt = torch.arange(self.prompt_tokens, device=ages.device)
            to_prompt = torch.where(in_prompt < lengths, lengths + ages - in_prompt, -1)
            distance = torch.cat([to_prompt, ages - torch.arange(self.tail_tokens, device=ages.device)], 1)
            unseen = (distance < 0) | (distance >= window) if window else distance < 0
            self.masks[window] = torch.where(unseen, -torch.inf, 0.0)[:, None, None]
        return self.masks[window]

    def _by_prompt(self, per_row: Tensor) -> Tensor:
        """[rows, key heads, queries per key head, n] to [slots, key heads, all of the slot's queries, n]."""
        _, heads, repeats, size = per_row.shape
        grid = per_row.new_zeros(self.grid[0], heads, self.grid[1], repeats, size)
        grid[self.slots, :, self.seats] = per_row
        return grid.flatten(2, 3)

    def _by_row(self, per_prompt: Tensor) -> Tensor:
        return per_prompt.unflatten(2, (self.grid[1], -1))[self.slots, :, self.seats]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        _, heads, rows, size = key.shape
        tail = self.cache.tails[layer]
        tail[0][self.rows, :, self.ages] = key[0].transpose(0, 1)
        tail[1][self.rows, :, self.ages] = value[0].transpose(0, 1)
        tail_keys, tail_values = tail[:, :rows, :, : self.tail_tokens]
        prompt_keys, prompt_values = self.cache.prompts[layer][:, : self.grid[0], :, : self.prompt_tokens]

        query = query[0].transpose(0, 1).reshape(rows, heads, -1, size)
        on_prompt = self._by_row(rule.logits(self._by_prompt(query), prompt_keys))
        logits = torch.cat([on_prompt, rule.logits(query, tail_keys)], 3).add_(self._mask(rule.window))
        to_prompt, to_tail = logits.softmax(3).to(value.dtype).split([self.prompt_tokens, self.tail_tokens], 3)
        output = self._by_row(self._by_prompt(to_prompt) @ prompt_values) + to_tail @ tail_values
        return output.view(1, rows, -1, size).transpose(1, 2)
