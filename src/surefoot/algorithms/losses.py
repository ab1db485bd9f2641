"""Per-token losses, as free functions on tensors."""

import torch
from torch import Tensor

from surefoot.batch import Batch

LARGEST_LOG_RATIO = 20.0
"""The bound to which log-ratios are clamped before `exp`, so that the loss and its gradient stay finite."""


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp()


def clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def cispo(ratio: Tensor, advantages: Tensor, logprobs: Tensor, high: float) -> Tensor:
    return -ratio.detach().clamp(max=1 + high) * advantages * logprobs


def dppo(ratio: Tensor, advantages: Tensor, moved: Tensor, low: float, high: float) -> Tensor:
    """Returns DPPO's loss, which masks a token once its probability has `moved` too far the advantage's way."""
    is_masked = torch.where(advantages > 0, moved > high, moved < -low)
    return -ratio * advantages * ~is_masked


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    gap = (reference - logprobs).clamp(max=LARGEST_LOG_RATIO)
    return gap.exp() - gap - 1


def clipped_value(values: Tensor, old: Tensor, targets: Tensor, clip: float) -> Tensor:
    return 0.5 * torch.maximum((values - targets) ** 2, (values.clamp(old - clip, old + clip) - targets) ** 2)


def load_balancing(batch: Batch, router_probs: Tensor, experts_per_token: int) -> Tensor:
    """Returns Switch Transformer's balancing loss per trajectory, so that micro-batching cannot change it."""
    num_experts = router_probs.shape[2]  # `router_probs` is [loss tokens, layers, experts].
    is_chosen = torch.zeros_like(router_probs).scatter(2, router_probs.topk(experts_per_token).indices, 1.0)
    loads = batch.sum_by_completion(is_chosen)  # [trajectories, layers, experts]
    probs = batch.sum_by_completion(router_probs)
    return num_experts * (loads * probs).sum(2).mean(1) / batch.lengths**2
