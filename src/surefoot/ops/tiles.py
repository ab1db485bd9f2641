"""Attention over a packed row from plain matrix products, a few queries at a time. It runs on any device.

On a CPU with bf16 this is several times as fast as PyTorch's flash kernel. Memory is linear in the row's length.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.batch import Span

ALIGN = 32
"""Key counts are rounded up to this, which suits vector units and keeps the number of distinct products small."""


class Rule(NamedTuple):
    """How one layer turns queries and keys into weights."""

    scale: float
    window: int | None = None
    softcap: float | None = None


class Tile(NamedTuple):
    runs: list[slice]
    """The keys that any of its queries sees."""
    mask: Tensor
    """0 or -inf, for the last of those keys. All of its queries see the others."""


def plan_tiles(spans: Sequence[Span], rows: int, window: int | None, like: Tensor) -> list[Tile]:
    tokens, table, start = sum(span.size for span in spans), [], 0
    for span in (*spans, Span(rows + ALIGN)):
        first, shared = start, 0
        for size in (span.prompt, *span.tails):
            table.append((size, start, first, first + shared, span.opening, span.opening + shared - start))
            start, shared = start + size, span.prompt
    sizes, *columns = np.array(table).T
    own_start, prompt_start, prompt_stop, opening_stop, offset = (np.repeat(column, sizes) for column in columns)
    reach, tiles = window or start, []
    for top in range(0, tokens, rows):
        prompt = range(max(prompt_start[top], prompt_stop[top] - reach + 1), prompt_stop[top])
        own = range(max(own_start[top], top - reach + 1), top + rows)
        openings = [stop for stop in np.unique(opening_stop[top : top + rows]) if stop] or [0]
        opening = range(max(0, openings[0] - reach + 1), min(openings[-1], (prompt or own).start))
        runs = [run for run in (opening, prompt) if run]
        runs.append(range(own.start, own.stop + -sum(map(len, (*runs, own))) % ALIGN))
        query = np.arange(top, top + rows)[:, None]
        alike = not window and own_start[top] == own_start[top + rows - 1]
        key = np.arange(top, runs[-1].stop) if alike else np.concatenate([np.arange(r.start, r.stop) for r in runs])
        seen = (key >= own_start[query]) | ((key >= prompt_start[query]) & (key < prompt_stop[query]))
        seen |= key < opening_stop[query]
        seen &= (key <= query) & (query + offset[query] - key - offset[key] < reach)
        mask = torch.as_tensor(np.where(seen, 0.0, -np.inf), dtype=like.dtype, device=like.device)
        tiles.append(Tile([slice(run.start, run.stop) for run in runs], mask))
    return tiles


def attend_in_tiles(query: Tensor, key: Tensor, value: Tensor, tiles: Sequence[Tile], rule: Rule) -> Tensor:
    """Tensors are [1, heads, tokens, head size]. Keys and values may have fewer heads than queries."""
    _, heads, tokens, size = query.shape
    rows, key_heads = len(tiles[0].mask), key.shape[1]
    spare = rows * len(tiles) - tokens
    queries = pad(query[0], (0, 0, 0, spare)).unflatten(1, (-1, rows)).transpose(0, 1)
    stored = pad(torch.cat([key[0] * rule.scale, value[0]]), (0, 0, 0, spare + ALIGN))
    output = _Tiled.apply(queries.reshape(len(tiles), key_heads, -1, size).contiguous(), stored, tiles, rule.softcap)
    return output.view(-1, heads, rows, size).transpose(1, 2).flatten(0, 1)[None, :tokens].transpose(1, 2)


def _weigh(query: Tensor, stored: Tensor, tile: Tile, softcap: float | None) -> tuple[Tensor, ...]:
    """(weights, keys, values, and under a cap the tanh inside it)."""
    keys, values = torch.cat([stored[:, run] for run in tile.runs], 1).chunk(2)
    logits = bent = torch.bmm(query, keys.mT)
    if softcap:
        logits = bent.div_(softcap).tanh_() * softcap
    logits.view(-1, len(tile.mask), keys.shape[1])[:, :, -tile.mask.shape[1] :].add_(tile.mask)
    return logits.softmax(2), keys, values, bent


class _Tiled(torch.autograd.Function):
    """Keeps no weights: the backward pass makes each tile's again."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, stored: Tensor, tiles: Sequence[Tile], softcap: float | None) -> Tensor:
        outputs = torch.empty_like(queries)
        for tile, query, output in zip(tiles, queries, outputs, strict=True):
            weights, _, values, _ = _weigh(query, stored, tile, softcap)
            torch.bmm(weights, values, out=output)
        ctx.save_for_backward(queries, stored)
        ctx.tiles, ctx.softcap = tiles, softcap
        return outputs

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        queries, stored = ctx.saved_tensors
        grad_queries, grad_stored = torch.empty_like(queries), torch.zeros_like(stored, dtype=torch.float32)
        for tile, query, grad, grad_query in zip(ctx.tiles, queries, grads.contiguous(), grad_queries, strict=True):
            weights, keys, values, bent = _weigh(query, stored, tile, ctx.softcap)
            grad_logits = torch._softmax_backward_data(torch.bmm(grad, values.mT), weights, 2, weights.dtype)
            if ctx.softcap:
                grad_logits *= 1 - bent.square()
            torch.bmm(grad_logits, keys, out=grad_query)
            both = stored.new_empty(len(stored), *keys.shape[1:])
            torch.bmm(grad_logits.mT, query, out=both[: len(keys)])
            torch.bmm(weights.mT, grad, out=both[len(keys) :])
            for run, part in zip(tile.runs, both.split([run.stop - run.start for run in tile.runs], 1), strict=True):
                grad_stored[:, run].add_(part)
        return grad_queries, grad_stored.to(stored.dtype), None, None
