"""LoRA's dropout. A mask depends on the update, the layer and the position, so no plan or worker changes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.models.pass_state import holding, pass_variable
from surefoot.ops.draw import derive_seed, random_bits

DRAWS = 2**20
"""The number of random draws made for each update. A token's mask is a window of them."""


@dataclass(frozen=True)
class _Masks:
    scales: Tensor  # [DRAWS]
    """The factor for each draw: 0 for a dropped input, and 1 / (1 - rate) for a kept one."""
    positions: Tensor | None = None  # [tokens]
    """The token positions of the current pass."""


_MASKS = pass_variable("dropout masks")


@contextmanager
def lora_dropout(rate: float, seed: int, device: torch.device) -> Iterator[None]:
    """Enables LoRA dropout for the passes of one update, with masks drawn from `seed`."""
    masks = None
    if rate:
        is_kept = torch.rand(DRAWS, generator=torch.Generator().manual_seed(seed), device="cpu") >= rate
        masks = _Masks((is_kept / (1 - rate)).to(device))
    with holding({_MASKS: masks}):
        yield


@contextmanager
def at_positions(inputs: Tensor, position_ids: Tensor | None) -> Iterator[None]:
    """Gives LoRA dropout a forward pass's `position_ids`, which fix its masks. `inputs` are [rows, tokens, ...]."""
    masks = _MASKS.get()
    if masks:
        rows, tokens = inputs.shape[:2]
        if position_ids is None:
            position_ids = torch.arange(tokens, device=inputs.device).expand(rows, tokens)
        masks = replace(masks, positions=position_ids.reshape(-1, rows * tokens)[-1])
    with holding({_MASKS: masks}):
        yield


class _Dropout(nn.Module):
    def __init__(self, layer: str) -> None:
        super().__init__()
        self.key = derive_seed(layer)

    def forward(self, inputs: Tensor) -> Tensor:
        masks = _MASKS.get()
        if masks is None or masks.positions is None or inputs.shape[:-1].numel() != len(masks.positions):
            return inputs
        windows = masks.scales.unfold(0, inputs.shape[-1], 1)  # [windows, features]
        starts = random_bits(self.key, masks.positions) % len(windows)  # [tokens]
        return (inputs * windows[starts].view(inputs.shape)).to(inputs.dtype)


def add_dropout(lm: Any, adapter: str) -> None:
    """Adds dropout to an adapter's layers, except the head and routed experts, which see only some of the tokens."""
    for name, layer in lm.named_modules():
        is_spared = layer is lm.get_output_embeddings() or "experts" in name.split(".")
        if adapter in getattr(layer, "lora_dropout", ()) and not is_spared:
            layer.lora_dropout[adapter] = _Dropout(name)
