"""Attention over a packed row in which siblings share their prompt, in the form that suits the device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surefoot.batch import Span
from surefoot.ops import flash
from surefoot.ops.tiles import Rule, Tile, attend_in_tiles, plan_tiles

Attend = Callable[[int, Tensor, Tensor, Tensor, Rule], Tensor]
"""(layer, query, key, value, rule) to output, each tensor as [1, heads, tokens, head size]."""


class PackedAttention:
    """An `Attend` for one row. Who sees whom is worked out once, for all layers."""

    def __init__(self, spans: Sequence[Span], use_flash: bool = False) -> None:
        self.spans, self.use_flash = spans, use_flash
        self.longest = max(span.opening + span.prompt + max(span.tails, default=0) for span in spans)
        self.tiles: dict[int | None, list[Tile]] = {}
        self.sequences: flash.Sequences | None = None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        if rule.window and rule.window >= self.longest:
            rule = rule._replace(window=None)
        if self.use_flash and flash.suits(query, rule):
            self.sequences = self.sequences or flash.plan_sequences(self.spans, query.device)
            return flash.attend_with_flash(query, key, value, self.sequences, rule)
        if len(self.spans) > 1 and not (key.detach().sum() + value.detach().sum()).isfinite():
            return self._span_by_span(query, key, value, rule)
        if rule.window not in self.tiles:
            self.tiles[rule.window] = plan_tiles(self.spans, tile_rows(self.longest, query.device), rule.window, query)
        return attend_in_tiles(query, key, value, self.tiles[rule.window], rule)

    def _span_by_span(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """Within a tile, a weight of 0 times one group's NaN would reach the other groups."""
        outputs, start = [], 0
        for prompt, tails, opening in self.spans:
            stop = start + prompt + sum(tails)
            q, k, v = (torch.cat([each[:, :, :opening], each[:, :, start:stop]], 2) for each in (query, key, value))
            outputs.append(PackedAttention([Span(opening + prompt, tails)])(0, q, k, v, rule)[:, :, opening:])
            start = stop
        return torch.cat(outputs, 2)


def tile_rows(longest: int, device: torch.device) -> int:
    """Taller tiles make fewer calls, and spend more on keys that are masked."""
    return 512 if device.type != "cpu" else 64 if longest <= 512 else 128


def flash_agrees(device: torch.device) -> bool:
    """Whether the flash form gives the tiles' outputs and gradients, with and without a window."""
    spans, generator = [Span(40, (30, 1, 7)), Span(150, (), 9)], torch.Generator().manual_seed(0)
    made = [torch.randn(1, heads, 228, 64, generator=generator, device="cpu") for heads in (4, 2, 2, 4)]
    *inputs, pull = (each.to(device, torch.bfloat16).requires_grad_() for each in made)
    for rule in (Rule(0.1), Rule(0.1, window=3)):
        with torch.enable_grad():
            outputs = [
                PackedAttention(spans, use_flash)(0, inputs[0], inputs[1], inputs[2], rule)
                for use_flash in (True, False)
            ]
        got, expected = ([each, *torch.autograd.grad(each, inputs, pull)] for each in outputs)
        if not all((a - b).float().norm() < 0.03 * b.float().norm() for a, b in zip(got, expected, strict=True)):
            return False
    return True
