"""Paged attention from gathers and plain matrix products. It runs on any device."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.device import tuning_for
from surefoot.ops.paged.cache import SPARE_SLOT, KVCache
from surefoot.ops.paged.segments import Segment, Span, plan_segments
from surefoot.ops.tiles import AttentionParams, reach

_HIDDEN = -1e30  # Finite, so that a query which sees nothing of a segment gives it no weight, and not NaN.
_LOG2_E = math.log2(math.e)  # On some CPUs `exp2` is several times as fast as `exp`.
_ALIGN = 16
"""The multiple that key counts are rounded up to, which keeps the number of distinct matrix shapes small."""

# Costs are in products of one query with one key.
_GATHER_COST = 2
_MAX_PADDING_COST = 2048
"""The most padding that a batch may take on, which is about what the calls for one more batch cost."""
_MAX_BATCH_COST = 2**16


class _SegmentBatch(NamedTuple):
    """Segments that are padded to one size, for a batched product over [segments x kv heads]."""

    size: int
    query_rows: Tensor  # [segments x kv heads x queries], into [tokens x kv heads]
    key_rows: Tensor  # [segments x kv heads x keys], into [slots x kv heads]
    is_visible: Tensor | None  # [segments x kv heads, queries, 1, keys]


class _Plan(NamedTuple):
    batches: list[_SegmentBatch]
    partial_rows: Tensor  # [tokens x kv heads, most segments]
    """Where each query's partial results lie among those of all batches."""
    is_partial: Tensor  # [tokens x kv heads, most segments, 1]
    """False where `partial_rows` is padding."""


class PlainPagedAttention:
    """An `AttentionFunction` for one pass, which stores the new keys and values in the cache and then attends."""

    def __init__(self, cache: KVCache, spans: Sequence[Span]) -> None:
        self.cache = cache
        self.device = cache.addresses.device
        self.segments = plan_segments(spans, tuning_for(self.device).tile_rows)
        new_slots = [span.slots[-len(span.queries) :] for span in spans]
        self.new_slots = self._tensor(np.concatenate(new_slots))  # [tokens]
        positions = [np.arange(len(span.slots) - len(span.queries), len(span.slots)) for span in spans]
        self.positions = np.concatenate(positions)  # [tokens]
        self.plans: dict[tuple[int, int | None, bool], _Plan] = {}
        """The cached plans, by (kv heads, window, chunked)."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        _, kv_heads, tokens, head_size = key.shape
        keys, values = self.cache.layer(layer, key)
        # A weight of 0 times NaN would reach queries that do not see the value. So its key carries the NaN instead.
        keys.index_copy_(0, self.new_slots, key.add(value, alpha=0)[0].transpose(0, 1))
        values.index_copy_(0, self.new_slots, value.nan_to_num(0.0, 0.0, 0.0)[0].transpose(0, 1))
        kind = (kv_heads, params.window, params.chunked)
        if kind not in self.plans:
            self.plans[kind] = self._plan(*kind)
        plan = self.plans[kind]

        queries = query.transpose(1, 2).reshape(tokens * kv_heads, -1, head_size)  # [.., heads per kv head, size]
        keys = keys.view(-1, head_size)
        values = values.view(-1, head_size)
        partials = [_attend(batch, queries, keys, values, params) for batch in plan.batches]
        output = _merge(partials, plan, params.sinks, kv_heads).to(query.dtype)
        return output.view(1, tokens, -1, head_size).transpose(1, 2)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def _plan(self, kv_heads: int, window: int | None, chunked: bool) -> _Plan:
        segments = self.segments
        if window:
            segments = list(self._within(window))
        batches = []
        owners = []  # The query of each partial result, as a row of [tokens x kv heads], or -1.
        for alike in _batched(segments):
            batch, owner_rows = self._pad(alike, kv_heads, window, chunked)
            batches.append(batch)
            owners.append(owner_rows)
        owner = np.concatenate(owners)
        order = np.argsort(owner, kind="stable")[np.count_nonzero(owner < 0) :]
        counts = np.bincount(owner[order])
        levels = np.arange(counts.max())
        is_partial = levels < counts[:, None]
        partial_rows = order[(np.cumsum(counts) - counts)[:, None] + levels * is_partial]
        return _Plan(batches, self._tensor(partial_rows), self._tensor(is_partial[:, :, None]))

    def _within(self, window: int) -> Iterator[Segment]:
        for queries, slots, start in self.segments:
            too_old = max(0, int(self.positions[queries].min()) - window + 1 - start)
            if too_old < len(slots):
                yield Segment(queries, slots[too_old:], start + too_old)

    def _pad(
        self, segments: Sequence[Segment], kv_heads: int, window: int | None, chunked: bool
    ) -> tuple[_SegmentBatch, np.ndarray]:
        most_queries = max(len(segment.queries) for segment in segments)
        most_keys = max(_padded_keys(segment) for segment in segments)
        queries = np.full((len(segments), 1, most_queries), -1)
        slots = np.full((len(segments), 1, most_keys), SPARE_SLOT)
        for index, segment in enumerate(segments):
            queries[index, 0, : len(segment.queries)] = segment.queries
            slots[index, 0, : len(segment.slots)] = segment.slots
        starts = np.array([segment.start for segment in segments])[:, None, None]
        positions = self.positions[queries].transpose(0, 2, 1)  # [segments, queries, 1]
        distance = positions - starts - np.arange(most_keys)  # [.., queries, keys]
        is_visible = (distance >= 0) & (slots != SPARE_SLOT)
        if window:
            is_visible &= distance < reach(positions, window, chunked)
        mask = None
        if not is_visible.all():
            mask = self._tensor(is_visible.repeat(kv_heads, 0)[:, :, None])
        heads = np.arange(kv_heads)[:, None]
        owner_rows = np.where(queries < 0, -1, queries * kv_heads + heads).ravel()
        key_rows = (slots * kv_heads + heads).ravel()
        size = len(segments) * kv_heads
        return _SegmentBatch(size, self._tensor(owner_rows.clip(0)), self._tensor(key_rows), mask), owner_rows


def _padded_keys(segment: Segment) -> int:
    return len(segment.slots) + -len(segment.slots) % _ALIGN


def _batched(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Batches segments of about one size, as long as padding them costs less than another batch."""
    batches: list[list[Segment]] = []
    most_queries = most_keys = useful_cost = 0
    for segment in sorted(segments, key=lambda segment: (-len(segment.queries), -len(segment.slots))):
        keys = _padded_keys(segment)
        cost = keys * (len(segment.queries) + _GATHER_COST)
        if batches:
            padded_cost = (len(batches[-1]) + 1) * max(most_keys, keys) * (most_queries + _GATHER_COST)
            if padded_cost <= min(useful_cost + cost + _MAX_PADDING_COST, _MAX_BATCH_COST):
                batches[-1].append(segment)
                most_keys = max(most_keys, keys)
                useful_cost += cost
                continue
        batches.append([segment])
        most_queries = len(segment.queries)
        most_keys = keys
        useful_cost = cost
    return batches


class _Partial(NamedTuple):
    """The partial attention over one segment's keys, with rows of [segments x kv heads x queries]."""

    output: Tensor  # [rows, heads per kv head, head size], not yet divided by `total`
    highest: Tensor  # [rows, heads per kv head]
    """The highest logit, in base 2."""
    total: Tensor  # [rows, heads per kv head]
    """The sum of the softmax's weights, scaled so that the highest is 1."""


def _attend(batch: _SegmentBatch, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> _Partial:
    _, group, head_size = queries.shape
    shape = (batch.size, -1, head_size)
    queries = queries.index_select(0, batch.query_rows).view(shape)
    logits = torch.bmm(queries, keys.index_select(0, batch.key_rows).view(shape).mT).float()  # [.., queries, keys]
    if params.softcap:
        logits.mul_(params.scale / params.softcap).tanh_().mul_(params.softcap * _LOG2_E)
    else:
        logits.mul_(params.scale * _LOG2_E)
    if batch.is_visible is not None:
        logits = torch.where(batch.is_visible, logits.unflatten(1, (-1, group)), _HIDDEN).flatten(1, 2)
    highest = logits.amax(2, keepdim=True)
    weights = logits.sub_(highest).exp2_()
    output = torch.bmm(weights.to(values.dtype), values.index_select(0, batch.key_rows).view(shape))
    return _Partial(output.view(-1, group, head_size), highest.view(-1, group), weights.sum(2).view(-1, group))


def _merge(partials: Sequence[_Partial], plan: _Plan, sinks: Tensor | None, kv_heads: int) -> Tensor:
    """Merges each query's partial results into its output, as [tokens x kv heads, heads per kv head, head size]."""
    rows = plan.partial_rows.view(-1)
    by_query = []  # Each is [tokens x kv heads, most segments, heads per kv head, ...].
    for parts in zip(*partials, strict=True):
        by_query.append(torch.cat(parts).index_select(0, rows).unflatten(0, plan.partial_rows.shape))
    outputs, highest, totals = by_query
    highest = torch.where(plan.is_partial, highest, _HIDDEN)
    overall_highest = highest.amax(1, keepdim=True)
    shares = highest.sub_(overall_highest).exp2_()
    total = totals.mul_(shares).sum(1, keepdim=True)
    if sinks is not None:
        sink_logits = sinks.float().view(kv_heads, 1, -1) * _LOG2_E
        total += (sink_logits - overall_highest.unflatten(0, (-1, kv_heads))).exp2_().flatten(0, 1)
    return (outputs * shares.div_(total)[..., None]).sum(1)
