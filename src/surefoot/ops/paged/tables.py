"""Describes a pass's segments to the Triton kernels, as tables of integers that a CUDA graph can read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from surefoot.ops.paged.cache import KVCache
from surefoot.ops.paged.segments import Span, plan_segments
from surefoot.ops.tiles import AttentionParams

MIN_SPLIT_KEYS = 256
MAX_SPLITS = 256
"""The most extra pieces that long segments are split into, so that a few sequences still fill the GPU."""


class SegmentTables(NamedTuple):
    """A pass's segments as integer tables. A partial is one query's attention over one segment."""

    segments: np.ndarray  # [segments, 5]
    """First partial, number of queries, first index into `slots`, number of keys, position of the first key."""
    partial_queries: np.ndarray  # [partials]
    slots: np.ndarray
    partial_starts: np.ndarray  # [tokens + 1]
    partials_by_token: np.ndarray  # [partials]


def queries_per_segment(group: int, head_bytes: int, is_prefill: bool) -> int:
    """Returns the most queries in a segment. Each takes `group` rows of the kernel, and wide heads allow fewer rows."""
    rows = min(128, 2**15 // (1 << (head_bytes - 1).bit_length()))
    if not is_prefill:
        rows = min(rows, 64, 8 * group)  # Most segments then have one query, and the other rows are idle.
    return max(1, rows // group)


def table_sizes(tokens: int, cache_slots: int) -> list[int]:
    """Returns the lengths of `SegmentTables` that hold a decoding pass with about four segments per query."""
    partials = 4 * tokens + min(tokens, 8) * MAX_SPLITS
    return [2 * tokens + MAX_SPLITS, partials, 2 * cache_slots, tokens + 1, partials]


def segment_tables(spans: Sequence[Span], num_tokens: int, max_queries: int) -> SegmentTables:
    """Builds the kernels' tables for the spans. Tokens past the spans are padding, and attend to nothing."""
    segments = plan_segments(spans, max_queries)
    split_keys = max(MIN_SPLIT_KEYS, math.ceil(sum(len(segment.slots) for segment in segments) / MAX_SPLITS))
    rows = []
    partial_queries: list[int] = []
    slot_runs: list[np.ndarray] = []
    first_slot = 0
    for queries, slots, start in segments:
        if slot_runs and _begins_with(slots, slot_runs[-1]):
            slot_runs[-1] = slots  # This segment extends the last run of slots.
        else:
            if slot_runs:
                first_slot += len(slot_runs[-1])
            slot_runs.append(slots)
        for first in range(0, len(slots), split_keys):
            num_keys = min(split_keys, len(slots) - first)
            rows.append((len(partial_queries), len(queries), first_slot + first, num_keys, start + first))
            partial_queries += queries
    rows.sort(key=lambda row: -row[3])  # The longest first, so that all end at about the same time.
    counts = np.bincount(partial_queries, minlength=num_tokens)
    tables = (rows, partial_queries, np.concatenate(slot_runs), [0, *counts.cumsum()], np.argsort(partial_queries))
    return SegmentTables(*(np.asarray(table, np.int32) for table in tables))


def _begins_with(slots: np.ndarray, prefix: np.ndarray) -> bool:
    # A slot is reached by one path only, so equal ends mean equal runs.
    return len(slots) >= len(prefix) and slots[0] == prefix[0] and slots[len(prefix) - 1] == prefix[-1]


@dataclass
class TritonPagedAttention:
    """Paged attention in Triton, safe for CUDA graphs: it reads only its own tensors, and needs no host sync."""

    cache: KVCache
    positions: Tensor  # [tokens]
    new_slots: Tensor  # [tokens]
    tables: list[Tensor]
    """The pass's `SegmentTables`, on the device."""
    max_queries: int

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        from surefoot.ops.paged.kernels import paged_attention

        self.cache.layer(layer, key)
        pass_tables = (self.positions, self.new_slots, self.tables, self.max_queries)
        output = paged_attention(
            query, key, value, self.cache.addresses[layer], *pass_tables, *params, bool(self.cache.dtype)
        )
        return output.transpose(0, 1)[None]
