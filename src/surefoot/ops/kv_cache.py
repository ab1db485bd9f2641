"""Keys and values for decoding: one copy per prompt, which its siblings share, and a suffix per row."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.ops.attention import AttentionFunction
from surefoot.ops.tiles import ALIGN, AttentionParams


class KVCache:
    """Running rows fill the first places of the suffix store, which grows with them, so decoding copies nothing."""

    def __init__(self, slots: int, max_prompt_len: int, rows: int, max_suffix_len: int) -> None:
        self.slots = slots
        self.rows = rows
        self.prompt_capacity = _aligned(max_prompt_len)
        self.max_suffix_capacity = _aligned(max_suffix_len)
        self.suffix_capacity = 0
        self.prompt_lens = [0] * slots
        self.prompts: dict[int, Tensor] = {}  # By layer: [2, slots, kv heads, prompt capacity, head size]
        self.suffixes: dict[int, Tensor] = {}  # By layer: [2, rows, kv heads, suffix capacity, head size]

    def prefill(
        self, slots: Sequence[int], prompts: Sequence[np.ndarray], attention: AttentionFunction
    ) -> AttentionFunction:
        """Wraps the attention of a packed row, to store each prompt, given as indices into that row, in its slot."""
        for slot, prompt in zip(slots, prompts, strict=True):
            self.prompt_lens[slot] = len(prompt)
        indices: list[Tensor] = []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
            _, heads, _, head_size = key.shape
            if layer not in self.prompts:
                self.prompts[layer] = key.new_zeros(2, self.slots, heads, self.prompt_capacity, head_size)
                self.suffixes[layer] = key.new_zeros(2, self.rows, heads, self.suffix_capacity, head_size)
            if not indices:
                indices.extend(torch.as_tensor(prompt, device=key.device) for prompt in prompts)
            kv = torch.cat([key, value])  # [2, kv heads, tokens, head size]
            for slot, prompt in zip(slots, indices, strict=True):
                self.prompts[layer][:, slot, :, : len(prompt)] = kv.index_select(2, prompt)
            return attention(layer, query, key, value, params)

        return attend

    def prepare_decode(self, slots: Sequence[int], suffix_len: int) -> "DecodeMetadata":
        """Gets ready for row i to continue prompt `slots[i]`, to suffixes of at most `suffix_len` tokens."""
        if suffix_len > self.suffix_capacity:
            grown = min(self.max_suffix_capacity, _aligned(max(suffix_len, self.suffix_capacity * 9 // 8)))
            for layer, suffix in self.suffixes.items():
                self.suffixes[layer] = pad(suffix, (0, 0, 0, grown - self.suffix_capacity))
            self.suffix_capacity = grown
        return DecodeMetadata(self, slots)

    def move_row(self, source: int, target: int) -> None:
        sources = [suffix[:, source] for suffix in self.suffixes.values()]
        targets = [suffix[:, target] for suffix in self.suffixes.values()]
        torch._foreach_copy_(targets, sources)

    def clear_nonfinite(self) -> None:
        """Masked places get weight 0, but 0 x NaN would still reach the next row or prompt that is stored there."""
        for store in (*self.prompts.values(), *self.suffixes.values()):
            store.nan_to_num_(0.0, 0.0, 0.0)


def _aligned(tokens: int) -> int:
    return tokens + -tokens % ALIGN


class DecodeMetadata:
    """Where each row's queries lie among those of its prompt's other rows. It holds until a row joins or leaves."""

    def __init__(self, cache: KVCache, slots: Sequence[int]) -> None:
        self.cache = cache
        self.num_slots = max(slots) + 1
        device = next(iter(cache.prompts.values())).device
        self.prompt_lens = torch.as_tensor([cache.prompt_lens[slot] for slot in slots], device=device)[:, None]
        rows_per_slot = [0] * self.num_slots
        ranks = []  # Of each row among those of its slot.
        for slot in slots:
            ranks.append(rows_per_slot[slot])
            rows_per_slot[slot] += 1
        width = max(rows_per_slot)
        self.to_rows: dict[int, Tensor] = {}
        self.to_slots: dict[int, Tensor] = {}
        """Indices between [rows x heads] and [slots x heads x width], by the layer's number of key heads."""
        for heads in {store.shape[2] for store in cache.prompts.values()}:
            to_rows = (np.array(slots)[:, None] * heads + np.arange(heads)) * width + np.array(ranks)[:, None]
            to_slots = np.zeros(self.num_slots * heads * width, np.int64)  # What empty places compute is not read.
            to_slots[to_rows.ravel()] = np.arange(to_rows.size)
            self.to_rows[heads] = torch.as_tensor(to_rows.ravel(), device=device)
            self.to_slots[heads] = torch.as_tensor(to_slots, device=device)

    def attention(self, suffix_lens: Tensor) -> AttentionFunction:
        """For one new token per row, after `suffix_lens` stored ones. It reads nothing back from the device."""
        return _DecodeAttention(self, suffix_lens[:, None])


class _DecodeAttention:
    def __init__(self, metadata: DecodeMetadata, suffix_lens: Tensor) -> None:
        self.metadata = metadata
        self.cache = metadata.cache
        self.suffix_lens = suffix_lens  # [rows, 1]
        self.write_indices: dict[int, Tensor] = {}
        for heads, to_rows in metadata.to_rows.items():
            starts = torch.arange(len(to_rows), device=suffix_lens.device) * self.cache.suffix_capacity
            self.write_indices[heads] = (starts.view(len(suffix_lens), -1) + suffix_lens).flatten()
        self.masks: dict[int | None, Tensor] = {}

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[rows, 1, prompt capacity + suffix capacity]: 0 where a row may look, and -inf elsewhere."""
        if window not in self.masks:
            device = self.suffix_lens.device
            prompt_lens = self.metadata.prompt_lens
            positions = torch.arange(self.cache.prompt_capacity, device=device)
            to_prompt = torch.where(positions < prompt_lens, prompt_lens + self.suffix_lens - positions, -1)
            to_suffix = self.suffix_lens - torch.arange(self.cache.suffix_capacity, device=device)
            distance = torch.cat([to_prompt, to_suffix], 1)
            is_hidden = distance < 0
            if window:
                is_hidden |= distance >= window
            self.masks[window] = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)[:, None]
        return self.masks[window]

    def _times_own_prompt(self, per_row: Tensor, matrices: Tensor) -> Tensor:
        """Multiplies [rows x kv heads, queries per kv head, n] by each row's own prompt's matrix."""
        heads = len(matrices) // self.metadata.num_slots
        per_slot = per_row.index_select(0, self.metadata.to_slots[heads]).view(len(matrices), -1, per_row.shape[2])
        products = torch.bmm(per_slot, matrices).view(-1, per_row.shape[1], matrices.shape[2])
        return products.index_select(0, self.metadata.to_rows[heads])

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        _, heads, rows, size = key.shape
        suffix_keys, suffix_values = self.cache.suffixes[layer][:, :rows].flatten(1, 2)
        prompt_keys, prompt_values = self.cache.prompts[layer][:, : self.metadata.num_slots].flatten(1, 2)
        suffix_keys.view(-1, size).index_copy_(0, self.write_indices[heads], key.transpose(1, 2).reshape(-1, size))
        suffix_values.view(-1, size).index_copy_(0, self.write_indices[heads], value.transpose(1, 2).reshape(-1, size))

        query = query.transpose(1, 2).reshape(rows * heads, -1, size) * params.scale
        logits = torch.cat([self._times_own_prompt(query, prompt_keys.mT), torch.bmm(query, suffix_keys.mT)], 2)
        if params.softcap:
            logits.div_(params.softcap).tanh_().mul_(params.softcap)
        logits.view(rows, -1, logits.shape[2]).add_(self._mask(params.window, logits.dtype))
        on_prompt, on_suffix = logits.softmax(2).split([self.cache.prompt_capacity, self.cache.suffix_capacity], 2)
        output = torch.bmm(on_suffix, suffix_values).add_(self._times_own_prompt(on_prompt, prompt_values))
        return output.view(1, rows, -1, size).transpose(1, 2)
