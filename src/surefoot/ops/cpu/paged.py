"""Paged attention that reads the cache in place, through the same tables as the Triton kernels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import overload
from torch import Tensor

from surefoot.ops.cpu.launch import Kernel, empty
from surefoot.ops.cpu.products import multiply
from surefoot.ops.cpu.simd import (
    LANES,
    LOG2_E,
    OPTIONS,
    Pointer,
    exp2,
    fill,
    full,
    helper,
    lane_numbers,
    largest,
    load,
    load_first,
    pointer_like,
    prefetch,
    quantize,
    scratch,
    store,
    store_first,
    tanh,
    total,
    where_less,
)
from surefoot.ops.cpu.tile import (
    KEYS,
    NO_WINDOW,
    NOTHING,
    Tile,
    attend,
    least_depth,
    read_head,
    reset,
    set_key,
    set_query,
    size_argument,
    tile_floats,
    tile_in,
    write_lane,
)
from surefoot.ops.paged.cache import KVCache
from surefoot.ops.tiles import AttentionParams

MAX_QUERIES = 32
"""The most queries in a segment, which then fills whole tiles."""
FEW_ROWS = 4
"""A segment with up to twice this many rows would leave most of a tile's lanes idle, so its keys take the lanes."""


class CpuPagedAttention:
    """An `AttentionFunction` for one pass, which stores the new keys and values in the cache and then attends."""

    def __init__(self, cache: KVCache, positions: Tensor, new_slots: Tensor, tables: Sequence[Tensor]) -> None:
        """Prepares one pass's attention from its `SegmentTables`. `positions` and `new_slots` are [tokens]."""
        self.cache = cache
        self.positions = positions
        self.new_slots = new_slots
        self.segments, self.partial_queries, self.slots, *self.by_token = tables
        self.buffers: dict[tuple[int, int], tuple[Tensor, ...]] = {}
        """The partial outputs, their log-sum-exps and logits that stand for no sinks, by heads and their size."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        _, heads, tokens, size = query.shape
        kv_heads = key.shape[1]
        if tokens != len(self.positions) or key.shape != value.shape or key.shape[2:] != query.shape[2:]:
            raise ValueError(f"A pass of {len(self.positions)} tokens was given keys of {list(key.shape)}.")
        keys, values = self.cache.layer(layer, key)
        stored = (keys, values, kv_heads, size_argument(size), keys.shape[2])
        _store(tokens, key.numel(), *_strided(key), *_strided(value), self.new_slots, *stored)

        if (heads, size) not in self.buffers:
            partials = len(self.partial_queries)
            no_sinks = empty(heads).fill_(-math.inf)
            self.buffers[heads, size] = empty(partials, heads, size), empty(partials, heads), no_sinks
        outputs, log_totals, sinks = self.buffers[heads, size]
        tables = (self.positions, self.segments, self.partial_queries, self.slots)
        window = (params.window or NO_WINDOW, params.chunked and bool(params.window))
        settings = (heads // kv_heads, *window, params.scale * LOG2_E, (params.softcap or 0) * LOG2_E)
        tasks = self.segments.shape[0] * kv_heads
        work = self.slots.shape[0] * heads * size
        _segments.dealt(tasks, work, *_strided(query), *tables, outputs, log_totals, *stored, *settings)

        if params.sinks is not None:
            sinks = params.sinks.float() * LOG2_E
        output = query.new_empty_strided(query.shape, (tokens * heads * size, size, heads * size, 1))
        _merge(tokens, outputs.numel(), outputs, log_totals, *self.by_token, sinks, output, heads, size)
        return output


def _strided(tensor: Tensor) -> tuple[Tensor, int, int]:
    """Returns [1, heads, tokens, size] with dense heads, and its strides from head to head and from token to token."""
    _, head_stride, token_stride, step = tensor.stride()
    if step != 1:
        return _strided(tensor.clone(memory_format=torch.contiguous_format))
    return tensor, head_stride, token_stride


def _write_head(target: Pointer, source: Pointer, size: int) -> None:
    """Stores one head of a key or value in the KV cache, in the cache's type."""
    raise NotImplementedError


@overload(_write_head, jit_options=OPTIONS, strict=False)
def _write_by_type(target: Any, source: Any, size: Any) -> Any:
    def in_int8(target: Pointer, source: Pointer, size: int) -> None:
        pointer_like(target + size, source)[0] = quantize(target, source, size)

    def in_floats(target: Pointer, source: Pointer, size: int) -> None:
        for index in range(0, size, LANES):
            store_first(target + index, load(source + index), size - index)

    return in_int8 if target.dtype == types.int8 else in_floats


@Kernel
def _store(
    tasks: range,
    key: Pointer,
    key_head_stride: int,
    key_stride: int,
    value: Pointer,
    value_head_stride: int,
    value_stride: int,
    new_slots: Pointer,
    keys: Pointer,  # [slots, kv heads, stored size], as is `values`
    values: Pointer,
    kv_heads: int,
    size: int,
    stored_size: int,
) -> None:
    head = scratch(size + LANES, np.float32)
    for token in tasks:
        for kv_head in range(kv_heads):
            place = (new_slots[token] * kv_heads + kv_head) * stored_size
            read_head(head, value + (token * value_stride + kv_head * value_head_stride), size, 1.0)
            # A weight of 0 times NaN would reach queries that do not see the value. So its key carries the NaN instead.
            zeros = full(0)
            for index in range(0, size, LANES):
                zeros += 0 * load(head + index)
            if total(zeros) != 0:
                fill(head, size, 0)
            _write_head(values + place, head, size)
            read_head(head, key + (token * key_stride + kv_head * key_head_stride), size, 1 + total(zeros))
            _write_head(keys + place, head, size)


@helper
def _task_at(cache: Any, segments: Pointer, all_slots: Pointer, task: int) -> Any:
    """Returns an attention task's cached keys and values, the stride from slot to slot, its slots and their number."""
    keys, values, kv_heads, stored_size = cache
    segment = segments + task // kv_heads * 5
    offset = task % kv_heads * stored_size
    return keys + offset, values + offset, kv_heads * stored_size, all_slots + segment[2], segment[3]


@helper
def _prefetch_key(task: Any, index: int, size: int) -> None:
    keys, values, stride, slots, count = task
    place = slots[min(index, count - 1)] * stride
    for offset in range(0, size, 32):
        prefetch(keys + (place + offset))
        prefetch(values + (place + offset))


@helper
def _read_keys(tile: Tile, task: Any, next_task: Any, first: int, count: int, start: int) -> None:
    """Reads a block of keys and values from the KV cache into a tile, and prefetches those of the next task."""
    keys, values, stride, slots, _ = task
    for index in range(first, first + count):
        _prefetch_key(next_task, index, tile.size)
        place = slots[index] * stride
        set_key(tile, index - first, keys + place, values + place, start + index, NO_WINDOW, start + index)


@helper
def _attend_few(tile: Tile, rows: int, count: int, softcap: float) -> None:
    """Adds up to `LANES` keys to the running softmax of a few queries, which like the outputs are [rows, width]."""
    depths = lane_numbers() + tile.key_places[0]
    for row in range(rows):
        own = tile.logits + row * LANES
        for index in range(count):
            products = full(0)
            for column in range(0, tile.width, LANES):
                products += load(tile.queries + (row * tile.width + column)) * load(
                    tile.keys + (index * tile.width + column)
                )
            own[index] = total(products)
    for row in range(rows):
        logits = load(tile.logits + row * LANES)
        if softcap:
            logits = tanh(logits * (1 / softcap)) * softcap
        logits = where_less(lane_numbers(), count, logits, -math.inf)
        logits = where_less(tile.places[row], depths, -math.inf, logits)
        logits = where_less(depths, tile.least_depths[row], -math.inf, logits)
        highest = max(tile.highest[row], largest(logits))
        weights = exp2(logits - highest)
        decay = exp2(tile.highest[row] - highest)
        store(tile.logits + row * LANES, weights)
        tile.totals[row] = tile.totals[row] * largest(decay) + total(weights)
        tile.highest[row] = highest
        for column in range(row * tile.width, (row + 1) * tile.width, LANES):
            store(tile.outputs + column, load(tile.outputs + column) * decay)
    for first in range(0, rows, FEW_ROWS):
        for column in range(0, tile.width, LANES):
            sums = multiply(
                FEW_ROWS, tile.logits + first * LANES, (LANES, 1, tile.width, 0), tile.values + column, count, None
            )
            for row in range(FEW_ROWS):
                place = tile.outputs + ((first + row) * tile.width + column)
                store(place, load(place) + sums[row])


@Kernel
def _segments(
    tasks: range,
    query: Pointer,
    head_stride: int,
    token_stride: int,
    positions: Pointer,
    segments: Pointer,  # [segments, 5]
    partial_queries: Pointer,
    all_slots: Pointer,
    outputs: Pointer,  # [partials, heads, size]
    log_totals: Pointer,  # [partials, heads]
    keys: Pointer,
    values: Pointer,
    kv_heads: int,
    size: int,
    stored_size: int,
    group: int,
    window: int,
    chunked: bool,
    scale: float,
    softcap: float,
) -> None:
    """Computes each segment's attention for one key head. Its rows are the queries times that key's query heads."""
    tile = tile_in(scratch(tile_floats(size), np.float32), size)
    cache = (keys, values, kv_heads, stored_size)
    for task in tasks:
        segment = segments + task // kv_heads * 5
        kv_head = task % kv_heads
        start = np.int64(segment[4])
        own_keys = _task_at(cache, segments, all_slots, task)
        next_keys = _task_at(cache, segments, all_slots, min(task + tasks.step, tasks.stop - 1))
        if task == tasks.start:
            for index in range(segment[3]):
                _prefetch_key(own_keys, index, size)
        for top in range(0, segment[1] * group, LANES):
            rows = min(LANES, segment[1] * group - top)
            is_few = rows <= 2 * FEW_ROWS and rows < LANES // 2
            reset(tile, (rows + FEW_ROWS - 1) // FEW_ROWS * FEW_ROWS if is_few else LANES)
            first = NO_WINDOW
            stop = 0
            for row in range(rows):
                token = partial_queries[segment[0] + (top + row) // group]
                own = query + (token * token_stride + (kv_head * group + (top + row) % group) * head_stride)
                least = least_depth(positions[token], window, chunked)
                first = min(first, max(0, least - start))
                # Slots past the newest position may be reserved for later steps, and hold anything.
                stop = max(stop, min(segment[3], positions[token] + 1 - start))
                tile.places[row] = positions[token]
                tile.least_depths[row] = least
                if is_few:
                    read_head(tile.queries + row * tile.width, own, size, scale)
                else:
                    set_query(tile, row, own, scale)
            while first < stop:
                count = min(stop - first, LANES if is_few else KEYS)
                _read_keys(tile, own_keys, next_keys, first, count, start)
                if is_few:
                    _attend_few(tile, rows, count, softcap)
                else:
                    attend(tile, count, softcap)
                first += count
            for row in range(rows):
                place = ((segment[0] + (top + row) // group) * kv_heads + kv_head) * group + (top + row) % group
                row_total = tile.totals[row] or 1.0  # A row that sees nothing keeps `NOTHING`, and so has no weight.
                log_totals[place] = tile.highest[row] + math.log2(row_total)
                if is_few:
                    for index in range(0, size, LANES):
                        output = load(tile.outputs + (row * tile.width + index)) * (1 / row_total)
                        store_first(outputs + (place * size + index), output, size - index)
                else:
                    write_lane(outputs + place * size, tile.outputs, row, size, 1 / row_total)


@Kernel
def _merge(
    tasks: range,
    partial_outputs: Pointer,
    log_totals: Pointer,
    partial_starts: Pointer,
    partials_by_token: Pointer,
    sinks: Pointer,
    outputs: Pointer,  # [tokens, heads, size]
    heads: int,
    size: int,
) -> None:
    """Merges each token's partial attention results over all of its segments of the KV cache."""
    for token in tasks:
        partials = range(partial_starts[token], partial_starts[token + 1])
        for head in range(heads):
            highest = max(sinks[head], NOTHING)
            for partial in partials:
                highest = max(highest, log_totals[partials_by_token[partial] * heads + head])
            for index in range(0, size, LANES):
                totals = exp2(sinks[head] - highest)
                output = full(0)
                for partial in partials:
                    row = partials_by_token[partial] * heads + head
                    weight = exp2(log_totals[row] - highest)
                    totals += weight
                    output += weight * load_first(partial_outputs + (row * size + index), size - index)
                store_first(outputs + ((token * heads + head) * size + index), output / totals, size - index)
