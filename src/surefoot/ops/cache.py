"""Keys and values for decoding: one copy per prompt, which its siblings share, and a tail per row."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.batch import Span
from surefoot.ops.attention import Attend, PackedAttention
from surefoot.ops.tiles import ALIGN, Rule


class SharedCache:
    """Live rows fill the first places of the tail store, which grows with them, so decoding copies nothing."""

    def __init__(self, slots: int, prompt_tokens: int, rows: int, tail_tokens: int) -> None:
        self.slots, self.rows = slots, rows
        self.prompt_tokens, self.most_tail_tokens, self.tail_tokens = _aligned(prompt_tokens), _aligned(tail_tokens), 0
        self.prompt_lengths = [0] * slots
        self.prompts: dict[int, Tensor] = {}
        self.tails: dict[int, Tensor] = {}
        """By layer, both as [keys and values, slots or rows, heads, tokens, head size]."""

    def prefill(self, slots: Sequence[int], spans: Sequence[Span], use_flash: bool = False) -> Attend:
        """Attention for prompts packed in one row, which stores each in its slot."""
        attention = PackedAttention(spans, use_flash)
        for slot, span in zip(slots, spans, strict=True):
            self.prompt_lengths[slot] = span.opening + span.prompt

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
            if layer not in self.prompts:
                self.prompts[layer] = key.new_zeros(2, self.slots, key.shape[1], self.prompt_tokens, key.shape[3])
                self.tails[layer] = key.new_zeros(2, self.rows, key.shape[1], self.tail_tokens, key.shape[3])
            parts = torch.cat([key, value]).split([span.prompt for span in spans], 2)
            for slot, span, part in zip(slots, spans, parts, strict=True):
                stored = self.prompts[layer][:, slot]
                stored[:, :, : span.opening] = parts[0][:, :, : span.opening]
                stored[:, :, span.opening : span.opening + span.prompt] = part
            return attention(layer, query, key, value, rule)

        return attend

    def seat(self, slots: Sequence[int], tail_tokens: int) -> "Seating":
        """Gets ready for row i to continue prompt `slots[i]`, to tails of at most `tail_tokens`."""
        if tail_tokens > self.tail_tokens:
            grown = min(self.most_tail_tokens, _aligned(max(tail_tokens, self.tail_tokens * 9 // 8)))
            for layer, tail in self.tails.items():
                self.tails[layer] = pad(tail, (0, 0, 0, grown - self.tail_tokens))
            self.tail_tokens = grown
        return Seating(self, slots)

    def move_row(self, source: int, target: int) -> None:
        tails = self.tails.values()
        torch._foreach_copy_([tail[:, target] for tail in tails], [tail[:, source] for tail in tails])

    def scrub(self) -> None:
        """Masked places get weight 0, but 0 x NaN would still reach the next row or prompt that is stored there."""
        for store in (*self.prompts.values(), *self.tails.values()):
            store.nan_to_num_(0.0, 0.0, 0.0)


def _aligned(tokens: int) -> int:
    return tokens + -tokens % ALIGN


class Seating:
    """Where each row's queries sit among those of its prompt's other rows. It holds until a row joins or leaves."""

    def __init__(self, cache: SharedCache, slots: Sequence[int]) -> None:
        self.cache = cache
        self.prompts = max(slots) + 1
        device = next(iter(cache.prompts.values())).device
        self.lengths = torch.as_tensor(np.c_[[cache.prompt_lengths[slot] for slot in slots],], device=device)
        taken = [0] * self.prompts
        seats = []
        for slot in slots:
            seats.append(taken[slot])
            taken[slot] += 1
        self.by_row: dict[int, Tensor] = {}
        self.by_prompt: dict[int, Tensor] = {}
        """Both by the number of key heads, which may differ from layer to layer."""
        for heads in {store.shape[2] for store in cache.prompts.values()}:
            by_row = (np.c_[slots,] * heads + np.arange(heads)) * max(taken) + np.c_[seats,]
            by_prompt = np.zeros(self.prompts * heads * max(taken), np.int64)  # What empty seats compute is not read.
            by_prompt[by_row.ravel()] = np.arange(by_row.size)
            self.by_row[heads] = torch.as_tensor(by_row.ravel(), device=device)
            self.by_prompt[heads] = torch.as_tensor(by_prompt, device=device)

    def attention(self, ages: Tensor) -> Attend:
        """For one new token per row, after `ages` stored ones. It reads nothing back from the device."""
        return _DecodeStep(self, ages[:, None])


class _DecodeStep:
    def __init__(self, seating: Seating, ages: Tensor) -> None:
        self.seating, self.cache, self.ages = seating, seating.cache, ages
        self.places: dict[int, Tensor] = {}
        for heads, by_row in seating.by_row.items():
            starts = torch.arange(len(by_row), device=ages.device) * self.cache.tail_tokens
            self.places[heads] = (starts.view(len(ages), -1) + ages).flatten()
        self.masks: dict[int | None, Tensor] = {}

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """0 where a row may look and -inf elsewhere, over its prompt's places and then its tail's."""
        if window not in self.masks:
            ages, lengths = self.ages, self.seating.lengths
            in_prompt = torch.arange(self.cache.prompt_tokens, device=ages.device)
            to_prompt = torch.where(in_prompt < lengths, lengths + ages - in_prompt, -1)
            distance = torch.cat([to_prompt, ages - torch.arange(self.cache.tail_tokens, device=ages.device)], 1)
            unseen = (distance < 0) | (distance >= window) if window else distance < 0
            self.masks[window] = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)[:, None]
        return self.masks[window]

    def _with_prompts(self, per_row: Tensor, matrices: Tensor) -> Tensor:
        """Multiplies [rows x key heads, queries per key head, n] by each row's own prompt's matrix."""
        heads = len(matrices) // self.seating.prompts
        seated = per_row.index_select(0, self.seating.by_prompt[heads]).view(len(matrices), -1, per_row.shape[2])
        products = torch.bmm(seated, matrices).view(-1, per_row.shape[1], matrices.shape[2])
        return products.index_select(0, self.seating.by_row[heads])

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        _, heads, rows, size = key.shape
        tail_keys, tail_values = self.cache.tails[layer][:, :rows].flatten(1, 2)
        prompt_keys, prompt_values = self.cache.prompts[layer][:, : self.seating.prompts].flatten(1, 2)
        tail_keys.view(-1, size).index_copy_(0, self.places[heads], key.transpose(1, 2).reshape(-1, size))
        tail_values.view(-1, size).index_copy_(0, self.places[heads], value.transpose(1, 2).reshape(-1, size))

        query = query.transpose(1, 2).reshape(rows * heads, -1, size) * rule.scale
        logits = torch.cat([self._with_prompts(query, prompt_keys.mT), torch.bmm(query, tail_keys.mT)], 2)
        if rule.softcap:
            logits.div_(rule.softcap).tanh_().mul_(rule.softcap)
        logits.view(rows, -1, logits.shape[2]).add_(self._mask(rule.window, logits.dtype))
        to_prompt, to_tail = logits.softmax(2).split([self.cache.prompt_tokens, self.cache.tail_tokens], 2)
        output = torch.bmm(to_tail, tail_values).add_(self._with_prompts(to_prompt, prompt_values))
        return output.view(1, rows, -1, size).transpose(1, 2)
