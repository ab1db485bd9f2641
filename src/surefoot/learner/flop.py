"""Counts the least floating-point operations of a model's passes: shared prefixes once, and no image encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from surefoot.groups import Group, loss_tokens_of, trajectories_of
from surefoot.models.classifier import Classifier
from surefoot.models.lora.own_weights import unwrapped
from surefoot.models.model import Model
from surefoot.models.patches.vision import decoder_of
from surefoot.models.shapes import attending_width, experts_per_token, is_fused_experts
from surefoot.packing.tree import shared_prompt_len


@dataclass(frozen=True)
class PassCost:
    """The FLOP of a forward pass, in its three parts."""

    per_token: int
    per_target: int
    """The head's, for each token that is sampled or scored."""
    per_key: int
    """Attention's, for each query and each earlier token."""
    trains_all: bool = False

    @classmethod
    def of(cls, model: Model | Classifier) -> Self:
        if isinstance(model, Classifier):
            return cls(2 * active_weights(model.lm, model.lm.config), 0, 0)
        config = model.backbone.text_config
        body = active_weights(decoder_of(model.backbone.lm), config)
        head = 0 if model.head else config.hidden_size * config.vocab_size
        return cls(2 * body, 2 * head, 4 * attending_width(config), trains_all=not model.adapter)

    def forward(self, groups: Sequence[Group]) -> int:
        return self._linear(groups) + self.per_key * _keys_seen(groups)

    def forward_backward(self, groups: Sequence[Group]) -> int:
        """A backward pass costs twice the forward one, or once where a weight needs no gradient."""
        return (2 + self.trains_all) * self._linear(groups) + 3 * self.per_key * _keys_seen(groups)

    def _linear(self, groups: Sequence[Group]) -> int:
        return self.per_token * tokens_of(groups) + self.per_target * loss_tokens_of(groups)


def tokens_of(groups: Sequence[Group]) -> int:
    """Counts the groups' tokens, with each prompt once, and once what all prompts begin with."""
    prompts = sum(len(group.prompt) for group in groups) - shared_prompt_len(groups) * (len(groups) - 1)
    return prompts + sum(trajectory.num_tokens for trajectory in trajectories_of(groups))


def _keys_seen(groups: Sequence[Group]) -> int:
    """Counts the pairs of a token and one at or before it in its sequence."""

    def between(start: int, stop: int) -> int:
        return (stop * (stop + 1) - start * (start + 1)) // 2

    shared = shared_prompt_len(groups)
    count = between(0, shared)
    for group in groups:
        prompt = len(group.prompt)
        count += between(shared, prompt)
        for trajectory in group.trajectories:
            count += sum(between(prompt + leaf.shared, prompt + leaf.length) for leaf in trajectory.leaves)
    return count


def active_weights(module: nn.Module, config: Any) -> int:
    """Counts the weights in the matrices that a token passes through, without adapters and embeddings."""
    module = unwrapped(module)
    if isinstance(module, nn.Embedding):
        return 0
    if isinstance(module, nn.Linear):  # Its weight may be packed in 4 bits.
        return module.in_features * module.out_features
    count = 0
    for weight in module.parameters(recurse=False):
        if weight.ndim == 3 and is_fused_experts(module):
            count += weight.numel() // len(weight) * experts_per_token(config)
        elif weight.ndim == 2:
            count += weight.numel()
    return count + sum(active_weights(child, config) for child in module.children())
