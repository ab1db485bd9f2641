"""The memory that holds keys and values. A page, or slot, holds one token, so sequences can part anywhere."""

import torch
from torch import Tensor

SPARE_SLOT = 0
"""It belongs to no sequence. Padding is written to it and read from it, and never counts."""


class KVCache:
    """Each layer's memory is taken when the layer first writes."""

    def __init__(self, num_layers: int, device: torch.device) -> None:
        self.num_slots = 0
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # Keys and values: [slots, kv heads, head size]
        self.addresses = torch.zeros(num_layers, 2, dtype=torch.int64, device=device)
        """Kernels look the memory up here, so a CUDA graph stays valid when it is released and taken again."""

    def layer(self, index: int, key: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of a layer whose new keys are like `key`, [1, kv heads, tokens, head size]."""
        if index not in self.layers:
            self._allocate(index, key[0].transpose(0, 1))
        return self.layers[index]

    def grow(self, capacity: int) -> None:
        """To this many slots besides the spare one. What is stored is kept."""
        self.num_slots = capacity + 1
        for index in self.layers:
            old = self.layers[index]
            self._allocate(index, old[0])
            for stored, previous in zip(self.layers[index], old, strict=True):
                stored[: len(previous)] = previous

    def release(self) -> None:
        self.num_slots = 0
        self.layers = {}

    def _allocate(self, index: int, like: Tensor) -> None:
        keys = like.new_empty(self.num_slots, *like.shape[1:])
        values = torch.empty_like(keys)
        values[SPARE_SLOT] = 0
        self.addresses[index] = torch.tensor([keys.data_ptr(), values.data_ptr()], device="cpu")
        self.layers[index] = (keys, values)
