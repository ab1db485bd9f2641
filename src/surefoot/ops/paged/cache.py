"""The paged KV cache. A page, or slot, holds one token, so sequences can diverge at any position."""

import torch
from torch import Tensor

SPARE_SLOT = 0
"""The KV cache slot that belongs to no sequence. Padding is written to it and read from it."""
CACHE_DTYPES = {None: None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
"""The type of the cache, by `rollout.precision`. FP8 has no scale, and holds numbers up to 448."""
SCALE_BYTES = 4
"""The room after each head in int8, for its scale in fp32."""


class KVCache:
    """Keys and values by slot. Each layer's memory is allocated when the layer first writes."""

    def __init__(self, num_layers: int, device: torch.device) -> None:
        self.dtype: torch.dtype | None = None
        """One of `CACHE_DTYPES`, where None is the keys' own. It may change while the cache is empty."""
        self.num_slots = 0
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # Keys and values: [slots, kv heads, head size]
        self.addresses = torch.zeros(num_layers, 2, dtype=torch.int64, device=device)
        """Each layer's key and value pointers. Kernels read them here, so CUDA graphs survive a reallocation."""

    def layer(self, index: int, key: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a layer's keys and values, first allocated to match `key` [1, kv heads, tokens, head size]."""
        if index not in self.layers:
            _, kv_heads, _, size = key.shape
            if self.dtype == torch.int8:
                size += SCALE_BYTES
            self._allocate(index, key.new_empty(0, kv_heads, size, dtype=self.dtype))
        return self.layers[index]

    def grow(self, capacity: int) -> None:
        """Grows the cache to `capacity` slots besides the spare one, and keeps what is stored."""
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
        keys[SPARE_SLOT].zero_()
        values[SPARE_SLOT].zero_()
        self.addresses[index] = torch.tensor([keys.data_ptr(), values.data_ptr()], device="cpu")
        self.layers[index] = (keys, values)
