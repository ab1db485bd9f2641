"""Tree attention on a GPU: one FlexAttention call per layer, which reads each shared key where it lies."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.batch import TreeLayout
from surefoot.ops import compiled
from surefoot.ops.tiles import AttentionParams, reach

BLOCK_SIZE = 128
MIN_BLOCKS = 2
"""The fewest blocks that a row is padded to, since PyTorch recompiles for a size of 1."""


class TreeMask(NamedTuple):
    """A tree's attention mask on the device, padded to whole blocks so that the kernel checks no bounds."""

    subtree_end: Tensor  # [padded tokens]
    depth: Tensor  # [padded tokens]
    window: Tensor | None  # []
    """The sliding window's size, as a tensor so that one kernel serves every window."""
    tables: dict[str, Tensor]  # [blocks] or [blocks, blocks]
    """The blocks to visit, by the names of `BlockMask`'s arguments."""
    chunked: bool = False


def supports(query: Tensor) -> bool:
    """Whether FlexAttention takes this query: bf16, with a head size from 16 (its least) to 256 (its most tuned)."""
    return query.dtype == torch.bfloat16 and 16 <= query.shape[3] <= 256


def block_tables(layout: TreeLayout, window: int | None, chunked: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Returns two [query blocks, key blocks] tables: the blocks that may be partly visible, and those fully visible."""
    starts = np.arange(0, len(layout), BLOCK_SIZE)
    query_start = starts[:, None]
    some = (starts <= query_start) & (np.maximum.reduceat(layout.subtree_end, starts) > query_start)
    every = (starts < query_start) & (np.minimum.reduceat(layout.subtree_end, starts) >= query_start + BLOCK_SIZE)
    if window:
        least_depth = np.minimum.reduceat(layout.depth, starts)
        most_depth = np.maximum.reduceat(layout.depth, starts)
        some &= least_depth[:, None] - most_depth < window
        every &= most_depth[:, None] - least_depth < reach(most_depth[:, None], window, chunked)
    return some, every


def tree_mask(layout: TreeLayout, window: int | None, device: torch.device, chunked: bool = False) -> TreeMask:
    """Builds FlexAttention's block mask for a prefix tree, without evaluating every query and key."""
    num_blocks = max(MIN_BLOCKS, math.ceil(len(layout) / BLOCK_SIZE))
    layout = layout.padded(num_blocks * BLOCK_SIZE - len(layout))

    def upload(array: np.ndarray, typical_size: int) -> Tensor:
        tensor = torch.from_numpy(array.astype(np.int32, order="C")).to(device, non_blocking=True)
        return compiled.mark_dynamic(tensor, typical_size, range(tensor.ndim))

    some, every = block_tables(layout, window, chunked)
    partial = some & ~every
    typical_blocks = compiled.TYPICAL_TOKENS // BLOCK_SIZE
    tables = {}
    # The backward pass also goes from each block of keys to its queries.
    for name, table in {"kv": partial, "full_kv": every, "q": partial.T, "full_q": every.T}.items():
        tables[f"{name}_num_blocks"] = upload(table.sum(1), typical_blocks)
        tables[f"{name}_indices"] = upload(np.argsort(~table, axis=1, kind="stable"), typical_blocks)
    subtree_end = upload(layout.subtree_end, compiled.TYPICAL_TOKENS)
    depth = upload(layout.depth, compiled.TYPICAL_TOKENS)
    if not window:
        return TreeMask(subtree_end, depth, None, tables)
    return TreeMask(subtree_end, depth, torch.full((), window, dtype=torch.int32, device=device), tables, chunked)


def attend_with_flex(query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, params: AttentionParams) -> Tensor:
    """Attends with FlexAttention over [1, heads, tokens, head size]. Keys and values may have fewer heads."""
    num_tokens = query.shape[2]
    padding = len(mask.depth) - num_tokens
    inputs = []
    for tensor in (query, key, value):
        # A new tensor also has the same strides, whatever the caller's were.
        padded = pad(tensor[0].transpose(0, 1), (0, 0, 0, 0, 0, padding)).contiguous()
        inputs.append(compiled.mark_dynamic(padded, compiled.TYPICAL_TOKENS))
    sinks = params.sinks
    if sinks is not None:
        sinks = sinks.to(torch.float32, copy=True)
    output = compiled.run(_attend, *inputs, mask, params.scale, params.softcap, sinks)
    return output[None, :num_tokens].transpose(1, 2)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Calls FlexAttention under the tree mask, on tensors of [padded tokens, heads, head size]."""
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

    # Every size is stated in blocks, which tells the compiler that no block is ragged.
    num_blocks = mask.tables["kv_num_blocks"].shape[0]
    num_tokens = num_blocks * BLOCK_SIZE
    for tensor in (query, key, value, mask.subtree_end, mask.depth):
        torch._check(tensor.shape[0] == num_tokens)
    tables: dict[str, Any] = {}
    for name, table in mask.tables.items():
        for size in table.shape:
            torch._check(size == num_blocks)
        tables[name] = table[None, None]

    def is_visible(batch: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        visible = (key_index <= query_index) & (query_index < mask.subtree_end[key_index])
        if mask.window is None:
            return visible
        if mask.chunked:
            return visible & (mask.depth[query_index] // mask.window == mask.depth[key_index] // mask.window)
        return visible & (mask.depth[query_index] - mask.depth[key_index] < mask.window)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        if not softcap:
            return score
        return torch.tanh(score / softcap) * softcap

    block_mask = BlockMask((num_tokens, num_tokens), BLOCK_SIZE=(BLOCK_SIZE, BLOCK_SIZE), mask_mod=is_visible, **tables)
    output, aux = flex_attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        capped,
        block_mask,
        scale=scale,
        enable_gqa=True,
        kernel_options={"BACKEND": "TRITON"},  # Never the decoding kernel.
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is not None and aux.lse is not None:
        # The keys keep exp(lse) / (exp(lse) + exp(sink)) of the weight.
        kept = torch.sigmoid(aux.lse - sinks[:, None])  # [1, heads, padded tokens]
        output = (output * kept[..., None]).to(output.dtype)
    return output[0].transpose(0, 1).contiguous()
