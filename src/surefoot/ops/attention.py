"""Attention over a packed prefix tree, in the form that suits the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surefoot.batch import TreeLayout
from surefoot.device import tuning_for
from surefoot.ops import flex
from surefoot.ops.tiles import AttentionParams, Tile, attend_in_tiles, plan_tiles

AttentionFunction = Callable[[int, Tensor, Tensor, Tensor, AttentionParams], Tensor]
"""From (layer, query, key, value, params) to the output. Each tensor is [1, heads, tokens, head size]."""
SHORT_SEQUENCE = 512


class TreeAttention:
    """An `AttentionFunction` for one row. Its masks are made once, for all layers."""

    def __init__(self, layout: TreeLayout, use_flex: bool = False) -> None:
        self.layout = layout
        self.use_flex = use_flex
        self.longest = int(layout.depth.max()) + 1
        self.tiles: dict[int | None, list[Tile]] = {}
        self.block_masks: dict[int | None, Any] = {}
        """Both by window."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if params.window and params.window >= self.longest:
            params = params._replace(window=None)
        if self.use_flex and flex.supports(query):
            if params.window not in self.block_masks:
                self.block_masks[params.window] = flex.tree_block_mask(self.layout, params.window, query.device)
            return flex.attend_with_flex(query, key, value, self.block_masks[params.window], params)
        if params.window not in self.tiles:
            self.tiles[params.window] = plan_tiles(self.layout, self._tile_rows(query.device), params.window, query)
        has_branches = self.longest < len(self.layout)
        if has_branches and not (key.detach().sum() + value.detach().sum()).isfinite():
            return self._attend_around_overflow(query, key, value, params)
        return attend_in_tiles(query, key, value, self.tiles[params.window], params)

    def _tile_rows(self, device: torch.device) -> int:
        """Taller tiles make fewer calls, and spend more on keys that are masked."""
        rows = tuning_for(device).tile_rows
        return rows // 2 if self.longest <= SHORT_SEQUENCE else rows

    def _attend_around_overflow(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Within a tile, a weight of 0 times one branch's NaN would reach the others. Only its own subtree gets it."""
        is_finite = (key.isfinite() & value.isfinite()).all(3).all(1)[0]  # [tokens]
        is_spoiled = torch.zeros_like(is_finite)
        for token in (~is_finite).nonzero()[:, 0].tolist():
            is_spoiled[token : self.layout.subtree_end[token]] = True
        key = key.nan_to_num(0.0, 0.0, 0.0)
        value = value.nan_to_num(0.0, 0.0, 0.0)
        output = attend_in_tiles(query, key, value, self.tiles[params.window], params)
        return output.masked_fill(is_spoiled[:, None], torch.nan)


def flex_matches_tiles(layout: TreeLayout, device: torch.device) -> bool:
    """Whether FlexAttention gives the tiles' outputs and gradients, with and without a window and a cap."""
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for heads in (4, 2, 2, 4):
        drawn = torch.randn(1, heads, len(layout), 64, generator=generator, device="cpu")
        tensors.append(drawn.to(device, torch.bfloat16).requires_grad_())
    query, key, value, grad_output = tensors

    @torch.enable_grad()
    def results(params: AttentionParams, use_flex: bool) -> list[Tensor]:
        output = TreeAttention(layout, use_flex)(0, query, key, value, params)
        return [output, *torch.autograd.grad(output, (query, key, value), grad_output)]

    for params in (AttentionParams(0.1), AttentionParams(0.1, window=3, softcap=2.0)):
        for got, expected in zip(results(params, use_flex=True), results(params, use_flex=False), strict=True):
            if not (got - expected).float().norm() < 0.03 * expected.float().norm():
                return False
    return True
