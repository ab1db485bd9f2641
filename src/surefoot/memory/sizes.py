"""What a memory estimate starts from: the sizes of a model, and of one worker's work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from surefoot.config import Config
from surefoot.device import Tuning, is_gpu, tuning_for
from surefoot.internals import is_grouped
from surefoot.learner.flop import active_weights
from surefoot.models.patches.recurrent import convolved_width, state_bytes
from surefoot.models.patches.vision import decoder_of, tower_of
from surefoot.models.precision import unrounded_weights
from surefoot.models.shapes import (
    cached_width,
    experts_per_token,
    fused_expert_weights,
    is_fused_experts,
    key_width,
    layer_configs,
    query_width,
)
from surefoot.models.spec import ModelSpec
from surefoot.models.weights import skeleton_of
from surefoot.parallel.world import group_size


@dataclass(frozen=True)
class ModelSizes:
    weights: int
    tower: int
    layers: int
    width: int
    vocabulary: int
    key_width: int
    """The width of one layer's keys, for one token."""
    linear_widths: int
    """The input and output widths of one layer's matrices, summed, for one token."""
    unrounded: int = 0
    """The number of decoder weights outside linear layers, which are mostly embeddings and norms."""
    experts: int = 0
    """The number of weights in fused experts, which cannot be held in 4 bits."""
    untied_head: int = 0
    """The number of weights in the LM head, or 0 if it is tied to the embeddings."""
    state_bytes: int = 0
    """The bytes of one sequence's recurrent state, over all layers that have one."""
    convolved_width: int = 0
    """The width of one token's inputs to the recurrent layers, summed over them."""
    query_width: int = 0
    routed_width: int = 0
    """The width of what one token sends to its experts, summed over the layers."""
    active: int = 0
    """The number of weights in the decoder's matrices that a token is multiplied by."""
    routed_share: float = 0.0
    """The share of a layer's experts that a token goes to."""
    by_name: tuple[tuple[str, int], ...] = ()
    """The number of elements in each weight, by name. A tied weight appears under both of its names."""

    @classmethod
    def of(cls, spec: ModelSpec) -> "ModelSizes":
        """Measures a model's sizes for memory estimates, on the meta device. Where layers differ, widths are means."""
        lm = skeleton_of(spec)
        config = decoder_of(lm).config
        layers = layer_configs(config)
        tower = 0
        for _, module in tower_of(lm):
            tower += sum(weight.numel() for weight in module.parameters())
            module.requires_grad_(False)
        head = lm.get_output_embeddings()
        stacks = [weight for module in filter(is_fused_experts, lm.modules()) for weight in module.parameters()]
        untied_head = 0
        if head is not None and not getattr(lm.config, "tie_word_embeddings", False):
            untied_head = head.weight.numel()
        return cls(
            weights=lm.num_parameters(),
            tower=tower,
            layers=len(layers),
            width=config.hidden_size,
            vocabulary=config.vocab_size,
            key_width=cached_width(config) // len(layers),
            linear_widths=sum(map(_linear_widths, layers)) // len(layers),
            unrounded=sum(lm.get_parameter(name).numel() for name in unrounded_weights(lm)),
            experts=fused_expert_weights(lm),
            untied_head=untied_head,
            state_bytes=state_bytes(decoder_of(lm)),
            convolved_width=convolved_width(decoder_of(lm)),
            query_width=sum(map(query_width, layers)) // len(layers),
            routed_width=sum(map(is_grouped, lm.modules())) * experts_per_token(layers[-1]) * config.hidden_size,
            active=active_weights(decoder_of(lm), config),
            routed_share=experts_per_token(layers[-1]) / len(stacks[0]) if stacks else 0.0,
            by_name=tuple((name, weight.numel()) for name, weight in lm.named_parameters(remove_duplicate=False)),
        )


def _linear_widths(layer: Any) -> int:
    width = layer.hidden_size
    inner = int(np.max(getattr(layer, "intermediate_size", None) or 2 * width))
    experts = experts_per_token(layer)
    if experts:
        expert_inner = getattr(layer, "moe_intermediate_size", None) or inner
        inner = experts * (expert_inner + width)
    return 7 * width + 2 * query_width(layer) + 2 * key_width(layer) + 3 * inner


@dataclass(frozen=True)
class Workload:
    """One worker's device and work."""

    device: str
    """The device's type, such as `cuda` or `cpu`."""
    device_bytes: float
    workers: int
    tokens: int
    """The tokens in the worker's largest forward pass."""
    longest: int
    """The length of the longest sequence or pair, which must fit one pass."""
    prompt: int = 0
    """The length of the longest prompt."""
    sampled_rows: int = 1
    """How many completions the worker samples at once, in a step or an evaluation."""
    scorer_weights: Sequence[int] = ()
    """The number of weights in each reward model or teacher that does not share the policy's base."""
    trains: bool = True
    """Whether the worker trains, and does not only evaluate."""
    accumulates: bool = True
    """Whether an update takes several passes, so that a pass begins with the gradients of those before it."""

    @property
    def on_gpu(self) -> bool:
        return is_gpu(torch.device(self.device))

    @property
    def tuning(self) -> Tuning:
        return tuning_for(torch.device(self.device))

    def in_passes_of(self, budget: int) -> "Workload":
        """Splits a workload whose `tokens` are a whole update's into passes of at most `budget` tokens."""
        return replace(self, tokens=min(self.tokens, budget), accumulates=self.tokens > budget)


def element_size(config: Config) -> int:
    """Returns the bytes of one number in the compute precision."""
    if config.precision == "bf16":
        return 2
    return 4


def expert_workers(config: Config, workload: Workload) -> int:
    return group_size(workload.workers, config.parallel.experts)


def truncates(config: Config) -> bool:
    """Whether sampling uses top-k or top-p, which sort the logits in the sampler and in the trainer."""
    return config.online and (config.rollout.top_k > 0 or config.rollout.top_p < 1)


def frozen_tower_weights(config: Config, sizes: ModelSizes) -> int:
    if config.images.train_tower:
        return 0
    return sizes.tower


def trained_weights(config: Config, sizes: ModelSizes) -> int:
    """Returns the number of trainable weights in one trained model."""
    if config.lora.rank:
        whole = [f".{module}." for module in config.lora.modules_to_save]
        in_full = sum(size for name, size in sizes.by_name if any(module in f".{name}" for module in whole))
        return config.lora.rank * sizes.layers * sizes.linear_widths + in_full
    weights = sizes.weights - frozen_tower_weights(config, sizes)
    if config.algorithm == "reward":  # It has a scalar head instead.
        weights -= sizes.untied_head
    return weights
