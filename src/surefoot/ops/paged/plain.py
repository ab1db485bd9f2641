"""Paged attention from gathers and plain matrix products. It runs on any device, and is the kernels' plain twin."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.device import tuning_for
from surefoot.ops.paged.cache import SPARE_SLOT, KVCache
from surefoot.ops.paged.segments import Span
from surefoot.ops.tiles import AttentionParams, reach

MOST_KEYS = 2**14
"""The most keys that a batch of decoding sequences gathers at once."""


class _Batch(NamedTuple):
    queries: np.ndarray  # [sequences, queries]
    slots: np.ndarray  # [sequences, keys], padded with the spare slot


class PlainPagedAttention:
    """An `AttentionFunction` for one pass, which stores the new keys and values in the cache and then attends."""

    def __init__(self, cache: KVCache, spans: Sequence[Span]) -> None:
        self.cache = cache
        self.device = cache.addresses.device
        self.batches = _batches(spans, tuning_for(self.device).tile_rows)
        self.new_slots = self._tensor(np.concatenate([span.slots[-len(span.queries) :] for span in spans]))  # [tokens]
        positions = [np.arange(len(span.slots) - len(span.queries), len(span.slots)) for span in spans]
        self.positions = np.concatenate(positions)  # [tokens]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        keys, values = self.cache.layer(layer, key)
        # A weight of 0 times NaN would reach queries that do not see the value. So its key carries the NaN instead.
        keys.index_copy_(0, self.new_slots, key.add(value, alpha=0)[0].transpose(0, 1))
        values.index_copy_(0, self.new_slots, value.nan_to_num(0.0, 0.0, 0.0)[0].transpose(0, 1))
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))  # [tokens, kv heads, group, head size]
        output = queries.new_empty(queries.shape)
        for batch in self.batches:
            rows = self._tensor(batch.queries)
            slots = self._tensor(batch.slots)
            logits = torch.einsum("sqhgd,skhd->shgqk", queries[rows].float(), keys[slots].float()) * params.scale
            if params.softcap:
                logits = torch.tanh(logits / params.softcap) * params.softcap
            logits = logits.where(self._is_visible(batch, params)[:, None, None], -torch.inf)
            log_totals = logits.logsumexp(4, keepdim=True)
            if params.sinks is not None:
                log_totals = log_totals.logaddexp(params.sinks.float().view(*queries.shape[1:3], 1, 1))
            weights = (logits - log_totals).exp()
            output[rows] = torch.einsum("shgqk,skhd->sqhgd", weights, values[slots].float()).to(output.dtype)
        return output.flatten(1, 2).transpose(0, 1)[None]

    def _is_visible(self, batch: _Batch, params: AttentionParams) -> Tensor:
        positions = self.positions[batch.queries][:, :, None]
        distance = positions - np.arange(batch.slots.shape[1])  # [sequences, queries, keys]
        is_visible = distance >= 0
        if params.window:
            is_visible &= distance < reach(positions, params.window, params.chunked)
        return self._tensor(is_visible)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)


def _batches(spans: Sequence[Span], most_queries: int) -> list[_Batch]:
    """Batches the sequences that have one query. Each of the others stands alone, in parts."""
    batches = []
    decoding = []
    for span in spans:
        if len(span.queries) == 1:
            decoding.append(span)
            continue
        for first in range(0, len(span.queries), most_queries):
            batches.append(_Batch(np.array([span.queries[first : first + most_queries]]), span.slots[None]))
    decoding.sort(key=lambda span: -len(span.slots))
    while decoding:
        count = min(len(decoding), max(1, MOST_KEYS // len(decoding[0].slots)))
        slots = np.full((count, len(decoding[0].slots)), SPARE_SLOT)
        for row, span in zip(slots, decoding, strict=False):
            row[: len(span.slots)] = span.slots
        batches.append(_Batch(np.array([span.queries for span in decoding[:count]]), slots))
        decoding = decoding[count:]
    return batches
