"""The weights that the native engine samples from, in a copy of the model's modules that is its own."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from surefoot.device import tuning_for
from surefoot.models.backbone import Backbone
from surefoot.models.precision import unrounded_weights
from surefoot.ops.merged_linear import merge_in_place, prepacked
from surefoot.parallel.shard import full_tensor


class ServedWeights:
    """On a GPU each keeps its address for the whole run, as CUDA graphs need. On a CPU they go after each use."""

    def __init__(self, source: Backbone) -> None:
        self.source = source
        self.backbone = source.weightless_copy()
        self.backbone.capabilities = source.capabilities
        self.is_resident = tuning_for(source.device).static_sampler_memory
        self.copies: dict[str, nn.Parameter] = {}
        """The resident weights that cannot be the trainer's own, since those change, are sharded or are in fp32."""
        self.packed = ExitStack()
        if self.is_resident:
            self._allocate()

    def _allocate(self) -> None:
        source = self.source
        # These reach the trainer's computation in fp32, unless FSDP rounds them.
        unrounded = set() if source.sharded else unrounded_weights(source)
        for name, weight in source.weights.items():
            if source.sharded or weight.requires_grad:
                dtype = torch.float32 if name in unrounded else source.placement.dtype
                self.copies[name] = self.backbone.get_parameter(name)
                self.copies[name].data = torch.empty(weight.shape, dtype=dtype, device=source.device)
        merge_in_place(self.backbone.lm, set(self.copies.values()))

    def load(self, overrides: Mapping[str, Tensor]) -> None:
        """All workers call this together."""
        source = self.source
        gathered_dtype = source.placement.dtype if source.sharded else None
        for name, weight in source.weights.items():
            current = overrides.get(name, weight)
            if name in self.copies:
                self.copies[name].data.copy_(full_tensor(current, gathered_dtype))
            else:
                self.backbone.set_weight(name, current, gathered_dtype)
        if not self.is_resident:
            self.packed.enter_context(prepacked(self.backbone.lm, source.placement.dtype))

    def release(self) -> None:
        if not self.is_resident:
            self.packed.close()
            self.backbone.drop_weights()
