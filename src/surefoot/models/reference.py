"""Tells whether the policy still has the weights of its reference."""

import torch
from torch import Tensor

from surefoot.models.model import Model
from surefoot.parallel.shard import is_sharded, local_tensor, shard_like


def equals_reference(policy: Model, reference: Model) -> bool:
    """Returns whether the policy's weights equal the reference model's, in its precision. All workers call this."""
    same = True
    for name, weight in policy.trained_weights().items():
        if not _is_unchanged(name, weight, policy, reference):
            same = False
            break
    return not policy.backbone.placement.world.any(not same)


def _is_unchanged(name: str, weight: Tensor, policy: Model, reference: Model) -> bool:
    own = local_tensor(weight)
    parts = name.split(".")
    if policy.adapter and not reference.adapter:
        # A new adapter adds nothing, since one of its two factors starts at zero.
        starts_at_zero = "lora_B" in parts or "lora_embedding_A" in parts
        return not (starts_at_zero and own.any())
    if policy.adapter and reference.adapter:
        parts[parts.index(policy.adapter)] = reference.adapter
    frozen: Tensor | None = reference.backbone.weights.get(".".join(parts))
    if frozen is None:
        return False
    if not is_sharded(frozen):
        frozen = shard_like(frozen.detach(), weight)
    return torch.equal(own.to(frozen.dtype), local_tensor(frozen))
