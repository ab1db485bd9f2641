"""Attention over a packed prefix tree, forward and backward. It visits only the keys that are seen."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.batch import TreeLayout
from surefoot.ops.attention import TreeAttention
from surefoot.ops.cpu.launch import Kernel, empty
from surefoot.ops.cpu.products import ROWS, multiply
from surefoot.ops.cpu.simd import (
    LANES,
    LOG2_E,
    Pointer,
    exp2,
    fill,
    full,
    helper,
    load,
    load_first,
    padded,
    scratch,
    store,
    store_first,
    total,
    where_less,
)
from surefoot.ops.cpu.tile import (
    KEYS,
    NO_WINDOW,
    NOTHING,
    Tile,
    add_weighted,
    attend,
    dot_products,
    least_depth,
    masked_logits,
    read_head,
    reset,
    set_key,
    set_lane,
    set_query,
    size_argument,
    tile_floats,
    tile_in,
    write_lane,
)
from surefoot.ops.tiles import AttentionParams


class CpuTreeAttention(TreeAttention):
    def __init__(self, layout: TreeLayout) -> None:
        super().__init__(layout)
        self.tree = torch.from_numpy(np.stack([layout.subtree_end, layout.depth], 1)).long()  # [tokens, 2]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if not len(self.tree) == query.shape[2] == key.shape[2] or key.shape != value.shape:
            raise ValueError(f"A tree of {len(self.tree)} tokens was given keys of {list(key.shape)}.")
        by_token = [tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value)]
        return _Attention.apply(*by_token, params.sinks, self.tree, params).transpose(0, 1)[None]


def attend_both_ways(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attends with no mask and no gradient. The inputs and the result are [heads, tokens, head size]."""
    tokens = query.shape[1]
    query, key, value = (tensor.transpose(0, 1).contiguous() for tensor in (query, key, value))
    one_sequence = torch.tensor([tokens, 0], device="cpu").repeat(tokens, 1)
    return _attend(query, key, value, None, one_sequence, AttentionParams(scale), is_causal=False)[-2].transpose(0, 1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    tree: Tensor,
    params: AttentionParams,
    is_causal: bool,
) -> tuple[Tensor, ...]:
    """Runs the forward attention kernel, and returns its tensors, which end in the output and its log-sum-exps."""
    # query: [tokens, heads, size], key and value: [tokens, kv heads, size]
    tokens, heads, _ = query.shape
    sink_logits = empty(heads).fill_(-math.inf) if sinks is None else sinks.float() * LOG2_E
    tensors = (query, key, value, tree, sink_logits, torch.empty_like(query), empty(tokens, heads))
    tasks = key.shape[1] * math.ceil(tokens * heads / key.shape[1] / LANES)
    _forward.dealt(tasks, query.numel() * tokens, *tensors, *_settings(query, key, params), is_causal)
    return tensors


def _settings(query: Tensor, key: Tensor, params: AttentionParams) -> tuple[Any, ...]:
    tokens, heads, size = query.shape
    kv_heads = key.shape[1]
    window = (params.window or NO_WINDOW, params.chunked and bool(params.window))
    return (
        tokens,
        kv_heads,
        heads // kv_heads,
        size_argument(size),
        *window,
        float(params.scale),
        (params.softcap or 0) * LOG2_E,
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tree: Tensor, params: AttentionParams
    ) -> Tensor:
        tensors = _attend(query, key, value, sinks, tree, params, is_causal=True)
        ctx.save_for_backward(*tensors)
        ctx.params = params
        return tensors[-2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, tree, sink_logits, output, log_totals = ctx.saved_tensors
        tokens, kv_heads, size = key.shape
        # Threads that share a key head sum its gradients apart.
        parts = torch.get_num_threads() // math.gcd(torch.get_num_threads(), kv_heads)
        grad_query = torch.empty_like(query)
        grad_kv = empty(parts, kv_heads, tokens, 2, padded(size))
        given = (query, key, value, tree, output, log_totals, grad.contiguous())
        settings = _settings(query, key, ctx.params)
        _backward(parts * kv_heads, query.numel() * tokens, *given, grad_query, grad_kv, parts, *settings)
        grad_key = torch.empty_like(key)
        grad_value = torch.empty_like(value)
        _sum_parts(tokens, grad_kv.numel(), grad_kv, grad_key, grad_value, parts, tokens, kv_heads, size)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = -((sink_logits - log_totals).exp2() * (grad.float() * output).sum(2)).sum(0)
        return grad_query, grad_key, grad_value, grad_sinks, None, None


@helper
def _head_row(shape: Any, kv_head: int, row: int) -> int:
    """Returns where one of a key head's rows, [tokens x group], lies among all of them, [tokens x heads]."""
    _, kv_heads, group, _, _ = shape
    return (row // group * kv_heads + kv_head) * group + row % group


@helper
def _set_queries(tile: Tile, query: Pointer, tree: Pointer, shape: Any, kv_head: int, top: int, scale: float) -> Any:
    """Loads an attention tile's queries. Returns their number, their first and last token, and the least depth seen."""
    tokens, _, group, window, chunked = shape
    rows = min(LANES, tokens * group - top)
    reset(tile, LANES)
    least_of_all = NO_WINDOW
    for lane in range(rows):
        token = (top + lane) // group
        least = least_depth(tree[2 * token + 1], window, chunked)
        least_of_all = min(least_of_all, least)
        set_query(tile, lane, query + _head_row(shape, kv_head, top + lane) * tile.size, scale * LOG2_E)
        tile.places[lane] = token
        tile.least_depths[lane] = least
    return rows, (top // group, (top + rows - 1) // group, least_of_all)


@helper
def _next_keys(tile: Tile, key: Pointer, value: Pointer, stride: int, tree: Pointer, token: int, seen: Any) -> Any:
    """Loads the next block of tree keys that an attention tile sees. Returns their count, and the token to go on at."""
    first, last, least = seen
    count = 0
    while token <= last and count < KEYS:
        end = tree[2 * token]
        depth = tree[2 * token + 1]
        if end <= first:
            token = end
            continue
        if depth >= least:
            set_key(tile, count, key + token * stride, value + token * stride, token, end, depth)
            count += 1
        token += 1
    return count, token


@Kernel
def _forward(
    tasks: range,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    tree: Pointer,
    sinks: Pointer,
    output: Pointer,
    log_totals: Pointer,
    tokens: int,
    kv_heads: int,
    group: int,
    size: int,
    window: int,
    chunked: bool,
    scale: float,
    softcap: float,
    is_causal: bool,
) -> None:
    shape = (tokens, kv_heads, group, window, chunked)
    tile = tile_in(scratch(tile_floats(size), np.float32), size)
    tiles = padded(tokens * group) // LANES
    for task in tasks:
        kv_head = task // tiles
        top = task % tiles * LANES
        rows, seen = _set_queries(tile, query, tree, shape, kv_head, top, scale)
        for lane in range(rows):
            sink = sinks[kv_head * group + (top + lane) % group]
            if not sink < NOTHING:
                tile.highest[lane] = sink
                tile.totals[lane] = 1
        if not is_causal:  # Each query then stands at the last token.
            store(tile.places, full(tokens - 1))
            seen = (0, tokens - 1, 0)
        token = 0
        while token <= seen[1]:
            count, token = _next_keys(
                tile, key + kv_head * size, value + kv_head * size, kv_heads * size, tree, token, seen
            )
            attend(tile, count, softcap)
        for lane in range(rows):
            row = _head_row(shape, kv_head, top + lane)
            write_lane(output + row * size, tile.outputs, lane, size, 1 / tile.totals[lane])
            log_totals[row] = tile.highest[lane] + math.log2(tile.totals[lane])


@helper
def _add_to_keys(sums: Pointer, weights: Pointer, heads: Pointer, count: int, tile: Tile) -> None:
    """Adds `weights` [count, LANES] times `heads` [LANES, width] to the gradients of a block's keys or values."""
    for first in range(0, count, ROWS):
        for column in range(0, tile.width, LANES):
            products = multiply(ROWS, weights + first * LANES, (LANES, 1, tile.width, 0), heads + column, LANES, None)
            for row in range(ROWS):
                if first + row < count:
                    place = sums + (int(tile.key_places[3 * (first + row)]) * 2 * tile.width + column)
                    store(place, load(place) + products[row])


@Kernel
def _backward(
    tasks: range,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    tree: Pointer,
    output: Pointer,
    log_totals: Pointer,
    grad: Pointer,
    grad_query: Pointer,
    grad_kv: Pointer,  # [parts, kv heads, tokens, 2, width]
    parts: int,
    tokens: int,
    kv_heads: int,
    group: int,
    size: int,
    window: int,
    chunked: bool,
    scale: float,
    softcap: float,
) -> None:
    shape = (tokens, kv_heads, group, window, chunked)
    tile = tile_in(scratch(tile_floats(size), np.float32), size)
    width = tile.width
    query_rows = scratch(3 * LANES * width, np.float32)  # [LANES, width], as is `grad_rows`
    grad_rows = query_rows + LANES * width
    grad_columns = grad_rows + LANES * width  # [width, LANES]
    grad_logits = scratch(KEYS * LANES, np.float32)
    mean_grads = tile.totals  # Of each query's weights.
    for task in tasks:
        part, kv_head = divmod(task, kv_heads)
        sums = grad_kv + task * tokens * 2 * width
        fill(sums, tokens * 2 * width, 0)
        for top in range(part * LANES, tokens * group, parts * LANES):
            rows, seen = _set_queries(tile, query, tree, shape, kv_head, top, scale)
            fill(query_rows, 3 * LANES * width, 0)
            for lane in range(rows):
                row = _head_row(shape, kv_head, top + lane)
                own_grad = grad_rows + lane * width
                read_head(query_rows + lane * width, query + row * size, size, scale)
                read_head(own_grad, grad + row * size, size, 1.0)
                set_lane(grad_columns, lane, own_grad, size)
                products = full(0)
                for index in range(0, size, LANES):
                    products += load(own_grad + index) * load_first(output + (row * size + index), size - index)
                mean_grads[lane] = total(products)
                tile.highest[lane] = log_totals[row]
            token = 0
            while token <= seen[1]:
                count, token = _next_keys(
                    tile, key + kv_head * size, value + kv_head * size, kv_heads * size, tree, token, seen
                )
                dot_products(tile.logits, tile.keys, count, tile.queries, tile)
                dot_products(grad_logits, tile.values, count, grad_columns, tile)
                for index in range(count):
                    logits = masked_logits(tile, index, softcap)
                    weights = exp2(logits - load(tile.highest))
                    own = weights * (load(grad_logits + index * LANES) - load(mean_grads))
                    if softcap:
                        capped = where_less(logits, NOTHING, 0, logits * (1 / softcap))
                        own *= 1 - capped * capped
                    store(tile.logits + index * LANES, weights)
                    store(grad_logits + index * LANES, own)
                add_weighted(tile.outputs, full(1), tile.keys, count, grad_logits, tile)
                _add_to_keys(sums, grad_logits, query_rows, count, tile)
                _add_to_keys(sums + width, tile.logits, grad_rows, count, tile)
            for lane in range(rows):
                write_lane(grad_query + _head_row(shape, kv_head, top + lane) * size, tile.outputs, lane, size, scale)


@Kernel
def _sum_parts(
    tasks: range,
    sums: Pointer,
    grad_key: Pointer,
    grad_value: Pointer,
    parts: int,
    tokens: int,
    kv_heads: int,
    size: int,
) -> None:
    width = padded(size)
    for token in tasks:
        for kv_head in range(kv_heads):
            for index in range(0, size, LANES):
                keys = full(0)
                values = full(0)
                for part in range(parts):
                    place = sums + (((part * kv_heads + kv_head) * tokens + token) * 2 * width + index)
                    keys += load(place)
                    values += load(place + width)
                target = (token * kv_heads + kv_head) * size + index
                store_first(grad_key + target, keys, size - index)
                store_first(grad_value + target, values, size - index)
