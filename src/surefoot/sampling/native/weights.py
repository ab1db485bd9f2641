"""The weights that the native engine samples from, in a copy of the model's modules that is its own."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from surefoot.device import tuning_for
from surefoot.models.backbone import Backbone
from surefoot.models.moe.experts import expert_weights
from surefoot.models.precision import unrounded_weights
from surefoot.ops.merged_linear import merge_in_place
from surefoot.ops.merged_lora import merge_lora_in_place
from surefoot.parallel.shard import full_tensor
from surefoot.sampling.native.packed_layers import PackedLayers


class ServedWeights:
    """The sampler's weights. On a GPU they keep their addresses, for CUDA graphs. On a CPU they are freed after use."""

    def __init__(self, source: Backbone, adapter: str | None) -> None:
        """Copies the trainer's modules for sampling. They may be used only in passes that apply `adapter`."""
        self.source = source
        self.backbone = source.weightless_copy()
        self.backbone.capabilities = source.capabilities
        self.is_resident = tuning_for(source.device).static_sampler_memory
        self.copies: dict[str, nn.Parameter] = {}
        """The resident weights that cannot be the trainer's own, since those change, are sharded or are in fp32."""
        self.tied_weight: Tensor | None = None
        """The embeddings' copy in fp32, if the head is to follow it in the compute precision."""
        self.packed: PackedLayers | None = None
        if source.capabilities.eight_bits or (source.capabilities.cpu_kernels and not self.is_resident):
            self.packed = PackedLayers(self.backbone.lm, adapter, source.placement.dtype)
        if self.is_resident:
            self._allocate()
            self._untie_head()
        if self.is_resident and not self.packed:
            self._merge(adapter)

    def _allocate(self) -> None:
        source = self.source
        # These reach the trainer's computation in fp32, unless FSDP rounds them.
        unrounded = set() if source.sharded else unrounded_weights(source)
        for name, weight in source.weights.items():
            if not weight.requires_grad and weight.dtype == torch.float32 != source.placement.dtype:
                unrounded.add(name)  # An evaluation keeps it so, as the run did.
            if source.sharded or weight.requires_grad or name in unrounded:
                dtype = torch.float32 if name in unrounded else source.placement.dtype
                self.copies[name] = self.backbone.get_parameter(name)
                self.copies[name].data = torch.empty(weight.shape, dtype=dtype, device=source.device)

    def _untie_head(self) -> None:
        """Gives a tied head its own copy in the compute precision, which autocast would else cast for each token."""
        head = self.backbone.lm.get_output_embeddings()
        dtype = self.source.placement.dtype
        if head.weight in set(self.copies.values()) and head.weight.dtype != dtype:
            self.tied_weight = head.weight
            head.weight = nn.Parameter(torch.empty_like(head.weight, dtype=dtype), requires_grad=False)

    def _merge(self, adapter: str | None) -> None:
        copies = set(self.copies.values())
        merge_in_place(self.backbone.lm, copies)
        if adapter is None:
            return
        shared: dict[Tensor, Tensor] = {}
        for name, weight in self.source.weights.items():
            if name not in self.copies:
                shared[self.backbone.get_parameter(name)] = weight
        merge_lora_in_place(self.backbone.lm, adapter, shared)

    def load(self, overrides: Mapping[str, Tensor], in_8_bits: bool = False) -> None:
        """Copies in the trainer's current weights, or their overrides. All workers call this together."""
        source = self.source
        gathered_dtype = source.placement.dtype if source.sharded else None
        experts = expert_weights(self.backbone)
        for name, weight in source.weights.items():
            current = overrides.get(name, weight)
            if name in self.copies:
                self.copies[name].data.copy_(full_tensor(current, gathered_dtype))
            elif name in experts:  # Or each pass would round them again.
                self.backbone.set_weight(name, current, source.placement.dtype)
            else:
                self.backbone.set_weight(name, current, gathered_dtype)
        if self.tied_weight is not None:
            self.backbone.lm.get_output_embeddings().weight.data.copy_(self.tied_weight)
        if self.packed:
            self.packed.load(in_8_bits)

    def release(self) -> None:
        if self.packed:
            self.packed.release()
        if not self.is_resident:
            self.backbone.drop_weights()
