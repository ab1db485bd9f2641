"""Tree attention on a GPU: one FlexAttention call per layer, which reads each shared key where it lies."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.batch import TreeLayout
from surefoot.ops.tiles import AttentionParams

BLOCK_SIZE = 128


def supports(query: Tensor) -> bool:
    return query.dtype == torch.bfloat16 and 16 <= query.shape[3] <= 256


def block_tables(layout: TreeLayout, window: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Two tables of [query blocks, key blocks]: where some key may be seen, and where all are seen by all."""
    starts = np.arange(0, len(layout), BLOCK_SIZE)
    query_start = starts[:, None]
    some = (starts <= query_start) & (np.maximum.reduceat(layout.subtree_end, starts) > query_start)
    every = (starts < query_start) & (np.minimum.reduceat(layout.subtree_end, starts) >= query_start + BLOCK_SIZE)
    if window:
        least_depth = np.minimum.reduceat(layout.depth, starts)
        most_depth = np.maximum.reduceat(layout.depth, starts)
        some &= least_depth[:, None] - most_depth < window
        every &= most_depth[:, None] - least_depth < window
    return some, every


def tree_block_mask(layout: TreeLayout, window: int | None, device: torch.device) -> Any:
    """Built from the layout, since `create_block_mask` would evaluate the rule for every query and key."""
    from torch.nn.attention.flex_attention import BlockMask

    padding = (0, -len(layout) % BLOCK_SIZE)  # The kernel evaluates the rule on whole blocks.
    subtree_end = torch.as_tensor(np.pad(layout.subtree_end, padding), device=device)
    depth = torch.as_tensor(np.pad(layout.depth, padding), device=device)
    reach = torch.tensor(window or len(layout), device=device)  # A tensor, so that one kernel serves every window.

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < subtree_end[key]) & (depth[query] - depth[key] < reach)

    def counts_and_indices(table: np.ndarray) -> list[Tensor]:
        parts = (table.sum(1), np.argsort(~table, axis=1, kind="stable"))
        return [torch.as_tensor(part, dtype=torch.int32, device=device)[None, None] for part in parts]

    some, every = block_tables(layout, window)
    partial_counts, partial_indices = counts_and_indices(some & ~every)
    full_counts, full_indices = counts_and_indices(every)
    return BlockMask.from_kv_blocks(
        partial_counts,
        partial_indices,
        full_counts,
        full_indices,
        BLOCK_SIZE=BLOCK_SIZE,
        mask_mod=is_visible,
        seq_lengths=(len(layout), len(layout)),
    )


def attend_with_flex(query: Tensor, key: Tensor, value: Tensor, block_mask: Any, params: AttentionParams) -> Tensor:
    score_mod = _soft_cap(params.softcap) if params.softcap else None
    return _kernel()(query, key, value, score_mod, block_mask, scale=params.scale, enable_gqa=True)


@cache
def _soft_cap(cap: float) -> Callable[..., Tensor]:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap

    return capped


@cache
def _kernel() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention)
