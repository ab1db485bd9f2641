"""Attention over a packed prefix tree, in the form that suits the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from surefoot.batch import TreeLayout
from surefoot.device import is_gpu, tuning_for
from surefoot.ops import flex
from surefoot.ops.tiles import AttentionParams, Tile, attend_in_tiles, plan_tiles

AttentionFunction = Callable[[int, Tensor, Tensor, Tensor, AttentionParams], Tensor]
"""Maps (layer, query, key, value, params) to the attention output. Each tensor is [1, heads, tokens, head size]."""
SHORT_SEQUENCE = 512


class TreeAttention:
    """An `AttentionFunction` for one packed row. It builds the row's masks once, for all layers."""

    def __init__(self, layout: TreeLayout, use_flex: bool = False) -> None:
        self.layout = layout
        self.use_flex = use_flex
        self.longest = int(layout.depth.max()) + 1
        self.tiles: dict[tuple[int | None, bool], list[Tile]] = {}
        self.flex_masks: dict[tuple[int | None, bool], flex.TreeMask] = {}
        """The tiles and the FlexAttention masks are cached by (window, chunked)."""
        self.subtree_end: Tensor | None = None
        """The layout's `subtree_end`, copied to the device on first use."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        if params.window and params.window >= self.longest:
            params = params._replace(window=None)
        has_branches = self.longest < len(self.layout)
        # On a GPU, checking for an overflow is a host sync in every layer, which costs more than the safe path.
        if has_branches and (is_gpu(query.device) or not (key.detach().sum() + value.detach().sum()).isfinite()):
            return self._attend_around_overflow(query, key, value, params)
        return self._attend(query, key, value, params)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        window = params.window
        chunked = params.chunked
        if self.use_flex and flex.supports(query):
            if (window, chunked) not in self.flex_masks:
                self.flex_masks[window, chunked] = flex.tree_mask(self.layout, window, query.device, chunked)
            return flex.attend_with_flex(query, key, value, self.flex_masks[window, chunked], params)
        if (window, chunked) not in self.tiles:
            self.tiles[window, chunked] = plan_tiles(self.layout, self._tile_rows(query.device), window, query, chunked)
        return attend_in_tiles(query, key, value, self.tiles[window, chunked], params)

    def _tile_rows(self, device: torch.device) -> int:
        """Returns the queries per tile. Taller tiles make fewer calls, but spend more on masked keys."""
        rows = tuning_for(device).tile_rows
        return rows // 2 if self.longest <= SHORT_SEQUENCE else rows

    def _attend_around_overflow(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Attends so that a non-finite key or value reaches only its subtree, although 0 times NaN is NaN."""
        if self.subtree_end is None:
            self.subtree_end = torch.from_numpy(self.layout.subtree_end).to(query.device, non_blocking=True)
        is_finite = (key.isfinite() & value.isfinite()).all(3).all(1)[0]  # [tokens]
        spoiled_until = self.subtree_end.masked_fill(is_finite, 0).cummax(0).values
        is_spoiled = torch.arange(len(is_finite), device=query.device) < spoiled_until
        output = self._attend(query, key.nan_to_num(0.0, 0.0, 0.0), value.nan_to_num(0.0, 0.0, 0.0), params)
        # Tokens go first, as the next layer wants them, since the result is a contiguous copy.
        return output.transpose(1, 2).masked_fill(is_spoiled[:, None, None], torch.nan).transpose(1, 2)
