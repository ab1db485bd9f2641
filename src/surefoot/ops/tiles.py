"""Tree attention from plain matrix products, a few queries at a time. It runs on any device.

It is the plain twin of FlexAttention and of the CPU's kernel. Memory is linear in the row's length.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.batch import TreeLayout
from surefoot.internals import softmax_backward

ALIGN = 32
"""The multiple that key counts are rounded up to, which suits vector units and keeps matrix shapes few."""


class AttentionParams(NamedTuple):
    """One layer's attention settings: its scale, window, soft cap and sinks."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]
    """A learned logit per head that takes part in the softmax and has no value."""
    chunked: bool = False
    """Whether attention is chunked: a query then sees only the keys since the last multiple of `window`."""


def reach(positions: np.ndarray, window: int, chunked: bool) -> np.ndarray | int:
    """Returns how many keys a query at each position sees, its own included."""
    if chunked:
        return positions % window + 1
    return window


class Tile(NamedTuple):
    key_ranges: list[slice]
    """The keys that any of the tile's queries sees."""
    mask: Tensor  # [queries, last keys]
    """The additive mask (0 or -inf) for the tile's last keys. All of its queries see the earlier ones."""


def plan_tiles(layout: TreeLayout, rows: int, window: int | None, like: Tensor, chunked: bool = False) -> list[Tile]:
    """Splits the queries into tiles. A tile's keys are its own tokens and the ancestors of its first token."""
    num_tokens = len(layout)
    padded = layout.padded(rows + ALIGN)
    subtree_end = padded.subtree_end
    depth = padded.depth
    tiles = []
    for top in range(0, num_tokens, rows):
        queries = np.arange(top, top + rows)[:, None]  # [rows, 1]
        last_query = min(top + rows, num_tokens) - 1
        ancestors = np.flatnonzero(subtree_end[:top] > top)
        if window:
            ancestors = ancestors[depth[ancestors] > depth[top : last_query + 1].min() - window]
        own = np.arange(top, top + rows + -(len(ancestors) + rows) % ALIGN)
        keys = np.concatenate([ancestors, own])
        seen_by_all = 0 if window else int((subtree_end[ancestors] > last_query).sum())
        masked_keys = keys[seen_by_all:]
        visible = (masked_keys <= queries) & (queries < subtree_end[masked_keys])  # [rows, masked keys]
        if window:
            visible &= depth[queries] - depth[masked_keys] < reach(depth[queries], window, chunked)
        mask = torch.from_numpy(np.where(visible, 0.0, -np.inf)).to(like.dtype)
        tiles.append(Tile(_as_ranges(keys), mask.to(like.device, non_blocking=True)))
    return tiles


def _as_ranges(indices: np.ndarray) -> list[slice]:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs]


def attend_in_tiles(
    query: Tensor, key: Tensor, value: Tensor, tiles: Sequence[Tile], params: AttentionParams
) -> Tensor:
    """Attends tile by tile over [1, heads, tokens, head size]. Keys and values may have fewer heads than queries."""
    _, heads, tokens, head_size = query.shape
    rows = len(tiles[0].mask)
    padding = rows * len(tiles) - tokens
    queries = pad(query[0], (0, 0, 0, padding)).unflatten(1, (-1, rows)).transpose(0, 1)  # [tiles, heads, rows, size]
    kv_heads = key.shape[1]
    queries = queries.reshape(len(tiles), kv_heads, -1, head_size).contiguous()  # [tiles, kv heads, queries, size]
    kv = pad(torch.cat([key[0] * params.scale, value[0]]), (0, 0, 0, padding + ALIGN))  # [2 x kv heads, tokens, size]
    sinks = params.sinks
    if sinks is not None:
        sinks = sinks.float().repeat_interleave(rows).view(kv_heads, -1)  # [kv heads, queries]
        # The sink is one more key, at the front. It is a row of the padding, so its key and value are zero.
        sink_range = slice(kv.shape[1] - 1, kv.shape[1])
        tiles = [Tile([sink_range, *tile.key_ranges], tile.mask) for tile in tiles]
    output = _TiledAttention.apply(queries, kv, sinks, tiles, params.softcap)
    output = output.view(-1, heads, rows, head_size).transpose(1, 2).flatten(0, 1)  # [padded tokens, heads, size]
    return output[None, :tokens].transpose(1, 2)


class _TileWeights(NamedTuple):
    weights: Tensor  # [kv heads, queries, keys]
    keys: Tensor  # [kv heads, keys, head size]
    values: Tensor
    tanh: Tensor
    """The soft cap's tanh, if there is a cap."""


def _tile_weights(query: Tensor, kv: Tensor, sinks: Tensor | None, tile: Tile, softcap: float | None) -> _TileWeights:
    runs = [kv[:, key_range] for key_range in tile.key_ranges]
    if len(runs) > 1:
        runs = [torch.cat(runs, 1)]
    keys, values = runs[0].chunk(2)
    logits = tanh = torch.bmm(query, keys.mT)
    if softcap:
        logits = tanh.div_(softcap).tanh_() * softcap
    if sinks is not None:
        logits[:, :, 0] = sinks
    rows, masked_keys = tile.mask.shape
    logits.view(-1, rows, keys.shape[1])[:, :, -masked_keys:].add_(tile.mask)
    return _TileWeights(logits.softmax(2), keys, values, tanh)


class _TiledAttention(torch.autograd.Function):
    """Tiled attention that saves no attention weights, and recomputes each tile's in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, kv: Tensor, sinks: Tensor | None, tiles: Sequence[Tile], softcap: float | None
    ) -> Tensor:
        ctx.save_for_backward(queries, kv, sinks)
        outputs = torch.empty_like(queries)
        for tile, query, output in zip(tiles, queries, outputs, strict=True):
            weights, _, values, _ = _tile_weights(query, kv, sinks, tile, softcap)
            torch.bmm(weights, values, out=output)
        ctx.tiles = tiles
        ctx.softcap = softcap
        return outputs

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        queries, kv, sinks = ctx.saved_tensors
        grad_queries = torch.empty_like(queries)
        grad_kv = torch.zeros_like(kv, dtype=torch.float32)  # A shared key's gradient is a long sum.
        grad_sinks = None
        if ctx.needs_input_grad[2]:
            grad_sinks = torch.zeros_like(sinks)
        for tile, query, grad, grad_query in zip(ctx.tiles, queries, grads.contiguous(), grad_queries, strict=True):
            weights, keys, values, tanh = _tile_weights(query, kv, sinks, tile, ctx.softcap)
            grad_logits = softmax_backward(torch.bmm(grad, values.mT), weights)
            if grad_sinks is not None:
                grad_sinks += grad_logits[:, :, 0]
            if ctx.softcap:
                grad_logits *= 1 - tanh.square()
            torch.bmm(grad_logits, keys, out=grad_query)
            tile_grad = kv.new_empty(len(kv), *keys.shape[1:])  # [2 x kv heads, keys, head size]
            torch.bmm(grad_logits.mT, query, out=tile_grad[: len(keys)])
            torch.bmm(weights.mT, grad, out=tile_grad[len(keys) :])
            sizes = [key_range.stop - key_range.start for key_range in tile.key_ranges]
            for key_range, part in zip(tile.key_ranges, tile_grad.split(sizes, 1), strict=True):
                grad_kv[:, key_range].add_(part)
        return grad_queries, grad_kv.to(kv.dtype), grad_sinks, None, None
