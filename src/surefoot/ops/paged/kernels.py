"""Paged attention in Triton.

PyTorch's variable-length attention reads a shared prefix once for each sequence, and has no caps, sinks or fp32.
Neither it nor FlexAttention can follow a cache that moves under a captured graph.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

NO_WINDOW = 2**30


@triton.jit
def _cache_pointer(address: tl.tensor, like: tl.tensor, IN_FP8: tl.constexpr) -> tl.tensor:
    if IN_FP8:
        pointer = tl.load(address).to(tl.pointer_type(tl.float8e4nv))
    else:
        pointer = tl.load(address).to(tl.pointer_type(like.dtype.element_ty))
    return tl.multiple_of(pointer, 16)


@triton.jit
def store_kernel(
    key: tl.tensor,  # [tokens, kv heads, head size], as is `value`
    value: tl.tensor,
    new_slots: tl.tensor,  # [tokens]
    addresses: tl.tensor,  # [2]
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    IN_FP8: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_WIDTH)
    in_row = columns < WIDTH
    new_key = tl.load(key + token * key_stride + columns, in_row).to(tl.float32)
    new_value = tl.load(value + token * value_stride + columns, in_row).to(tl.float32)
    # A weight of 0 times NaN would reach queries that do not see the value. So its key carries the NaN instead.
    is_finite = tl.abs(new_value) < float("inf")
    if IN_FP8:
        is_finite &= tl.abs(new_key) < float("inf")
        new_key = tl.clamp(new_key, -448.0, 448.0)
        new_value = tl.clamp(new_value, -448.0, 448.0)
    offsets = tl.load(new_slots + token).to(tl.int64) * WIDTH + columns
    tl.store(_cache_pointer(addresses, key, IN_FP8) + offsets, tl.where(is_finite, new_key, float("nan")), in_row)
    tl.store(_cache_pointer(addresses + 1, key, IN_FP8) + offsets, tl.where(is_finite, new_value, 0.0), in_row)


@triton.jit
def segment_kernel(
    query: tl.tensor,  # [tokens, heads, head size]
    positions: tl.tensor,  # [tokens]
    addresses: tl.tensor,  # [2]
    segments: tl.tensor,  # [segments, 5]
    partial_queries: tl.tensor,  # [partials]
    slots: tl.tensor,
    partial_outputs: tl.tensor,  # [partials, heads, head size]
    partial_lses: tl.tensor,  # [partials, heads], in bits
    query_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,  # No query sees past the last multiple of this.
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    IN_FP32: tl.constexpr,
    IN_FP8: tl.constexpr,
) -> None:
    """Computes one segment's attention for one key head. Its rows are the queries times that key's query heads."""
    kv_head = tl.program_id(0) % KV_HEADS
    segment = segments + tl.program_id(0) // KV_HEADS * 5
    num_queries = tl.load(segment + 1)
    if num_queries > 0:
        first_slot = tl.load(segment + 2)
        start = tl.load(segment + 4)
        rows = tl.arange(0, BLOCK_ROWS)
        is_row = rows < num_queries * GROUP
        partial = tl.load(segment) + rows // GROUP
        head = kv_head * GROUP + rows % GROUP
        token = tl.load(partial_queries + partial, is_row, 0)
        newest = tl.where(is_row, tl.load(positions + token) - start, -1)  # The last key that each row sees.
        columns = tl.arange(0, BLOCK_SIZE)
        in_head = columns < HEAD_SIZE
        in_rows = is_row[:, None] & in_head[None, :]
        query_offsets = token.to(tl.int64) * query_stride + head * HEAD_SIZE
        queries = tl.load(query + query_offsets[:, None] + columns[None, :], in_rows, 0.0)
        if IN_FP32:
            queries = queries.to(tl.float32)
        keys = _cache_pointer(addresses, query, IN_FP8)
        values = _cache_pointer(addresses + 1, query, IN_FP8)

        # Slots past the newest position may be reserved for later steps, and hold anything.
        stop = tl.minimum(tl.load(segment + 3), tl.max(newest) + 1)
        begin = tl.maximum(0, tl.min(tl.where(is_row, newest, stop)) - window + 1)
        reach = tl.minimum(window, (newest + start) % chunk + 1)
        highest = tl.full([BLOCK_ROWS], -1e30, tl.float32)
        total = tl.zeros([BLOCK_ROWS], tl.float32)
        output = tl.zeros([BLOCK_ROWS, BLOCK_SIZE], tl.float32)
        for first in range(begin, stop, BLOCK_KEYS):
            indices = first + tl.arange(0, BLOCK_KEYS)
            is_key = indices < stop
            slot = tl.load(slots + first_slot + indices, is_key, 0).to(tl.int64)
            offsets = (slot[:, None] * KV_HEADS + kv_head) * HEAD_SIZE + columns[None, :]
            in_block = is_key[:, None] & in_head[None, :]
            key_block = tl.load(keys + offsets, in_block, 0.0).to(queries.dtype)
            value_block = tl.load(values + offsets, in_block, 0.0).to(queries.dtype)
            logits = tl.dot(queries, tl.trans(key_block), input_precision="ieee") * scale
            if HAS_SOFTCAP:
                logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)  # tanh
            distance = newest[:, None] - indices[None, :]
            is_visible = is_key[None, :] & (distance >= 0) & (distance < reach[:, None])
            logits = tl.where(is_visible, logits * 1.4426950408889634, float("-inf"))
            new_highest = tl.maximum(highest, tl.max(logits, 1))
            decay = tl.exp2(highest - new_highest)
            weights = tl.exp2(logits - new_highest[:, None])
            total = total * decay + tl.sum(weights, 1)
            output = tl.dot(weights.to(queries.dtype), value_block, output * decay[:, None], input_precision="ieee")
            highest = new_highest

        total = tl.where(total == 0, 1.0, total)  # A row that sees nothing keeps its -1e30, and so has no weight.
        partial_rows = partial.to(tl.int64) * (KV_HEADS * GROUP) + head
        tl.store(partial_lses + partial_rows, highest + tl.log2(total), is_row)
        output_offsets = partial_rows[:, None] * HEAD_SIZE + columns[None, :]
        tl.store(partial_outputs + output_offsets, output / total[:, None], in_rows)


@triton.jit
def merge_kernel(
    partial_outputs: tl.tensor,
    partial_lses: tl.tensor,
    partial_starts: tl.tensor,  # [tokens + 1], into `partials_by_token`
    partials_by_token: tl.tensor,
    sinks: tl.tensor,  # [heads]
    outputs: tl.tensor,  # [tokens, heads, head size]
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HAS_SINKS: tl.constexpr,
) -> None:
    """Merges one token's partial attention results over all of its segments, for a block of heads."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    is_head = head < HEADS
    columns = tl.arange(0, BLOCK_SIZE)
    in_block = is_head[:, None] & (columns < HEAD_SIZE)[None, :]
    highest = tl.full([BLOCK_HEADS], -1e30, tl.float32)
    if HAS_SINKS:
        highest = tl.load(sinks + head, is_head, 0.0).to(tl.float32) * 1.4426950408889634
    total = tl.full([BLOCK_HEADS], 1.0, tl.float32)
    output = tl.zeros([BLOCK_HEADS, BLOCK_SIZE], tl.float32)
    for index in range(tl.load(partial_starts + token), tl.load(partial_starts + token + 1)):
        rows = tl.load(partials_by_token + index).to(tl.int64) * HEADS + head
        lse = tl.load(partial_lses + rows, is_head, 0.0)
        partial = tl.load(partial_outputs + rows[:, None] * HEAD_SIZE + columns[None, :], in_block, 0.0)
        new_highest = tl.maximum(highest, lse)
        decay = tl.exp2(highest - new_highest)
        weight = tl.exp2(lse - new_highest)
        total = total * decay + weight
        output = output * decay[:, None] + partial * weight[:, None]
        highest = new_highest
    offsets = (token * HEADS + head[:, None]) * HEAD_SIZE + columns[None, :]
    tl.store(outputs + offsets, output / total[:, None], in_block)


def segment_options(query: Tensor, kv_heads: int, max_queries: int, has_softcap: bool) -> dict[str, Any]:
    """Returns block sizes that keep `segment_kernel` within the 99 KB of shared memory that every recent GPU has."""
    _, heads, head_size = query.shape
    group = heads // kv_heads
    block_size = max(16, triton.next_power_of_2(head_size))
    block_rows = max(16, triton.next_power_of_2(max_queries * group))
    head_bytes = block_size * query.element_size()
    block_keys = min(64, max(16, 2**14 // head_bytes))
    num_stages = 3
    if block_rows <= 64 and block_rows * head_bytes <= 2**14:
        # Decoding waits for memory. A key's slot is loaded before the key, and each load gets half of the stages, so
        # it takes five for the next block of keys to arrive while this one is used.
        block_keys = min(block_keys, 32)
        num_stages = 5
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "HEAD_SIZE": head_size,
        "BLOCK_ROWS": block_rows,
        "BLOCK_KEYS": block_keys,
        "BLOCK_SIZE": block_size,
        "HAS_SOFTCAP": has_softcap,
        "IN_FP32": query.is_cpu,  # The interpreter's products of bf16 are wrong.
        "num_warps": 8 if block_rows * block_size > 2**13 else 4,
        "num_stages": num_stages,
    }


def _dense_heads(tensor: Tensor) -> Tensor:
    """Returns [1, heads, tokens, head size] as [tokens, heads, head size], with each token's heads contiguous."""
    tensor = tensor[0].transpose(0, 1)
    if tensor[0].is_contiguous():
        return tensor
    return tensor.contiguous()


@torch.library.custom_op("surefoot::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    addresses: Tensor,
    positions: Tensor,
    new_slots: Tensor,
    tables: list[Tensor],
    max_queries: int,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    chunked: bool = False,
    in_fp8: bool = False,
) -> Tensor:
    """Stores the keys and values in the cache at `addresses`, and returns attention as [tokens, heads, head size]."""
    segments, partial_queries, slots, partial_starts, partials_by_token = tables
    query, key, value = map(_dense_heads, (query, key, value))
    tokens, heads, head_size = query.shape
    kv_heads = key.shape[1]
    width = kv_heads * head_size
    store_kernel[(tokens,)](
        key, value, new_slots, addresses, key.stride(0), value.stride(0), width, triton.next_power_of_2(width), in_fp8
    )

    partial_outputs = query.new_empty(len(partial_queries), heads, head_size, dtype=torch.float32)
    partial_lses = query.new_empty(len(partial_queries), heads, dtype=torch.float32)
    options = segment_options(query, kv_heads, max_queries, has_softcap=bool(softcap))
    inputs = (query, positions, addresses, segments, partial_queries, slots)
    window = window or NO_WINDOW
    settings = (query.stride(0), scale, softcap or 1.0, window, window if chunked else NO_WINDOW)
    segment_kernel[(len(segments) * kv_heads,)](
        *inputs, partial_outputs, partial_lses, *settings, IN_FP8=in_fp8, **options
    )

    outputs = query.new_empty(tokens, heads, head_size)
    block_heads = 4
    partials = (partial_outputs, partial_lses, partial_starts, partials_by_token)
    merge_kernel[(tokens, triton.cdiv(heads, block_heads))](
        *partials, sinks, outputs, heads, head_size, block_heads, options["BLOCK_SIZE"], sinks is not None
    )
    return outputs


@paged_attention.register_fake
def _empty_output(query: Tensor, *others: Any) -> Tensor:
    _, heads, tokens, head_size = query.shape
    return query.new_empty(tokens, heads, head_size)
