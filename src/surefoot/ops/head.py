"""From hidden states to log-probs and entropy, in chunks, so that memory never grows as tokens x vocabulary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}
_NEVER = -1e30  # Finite, so that p * log p is 0 and not NaN.


@dataclass(frozen=True)
class Softmax:
    """The distribution that the head's output stands for. The sampler and the trainer share one."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    banned: Tensor | None = None

    def logprobs(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self.softcap:
            logits = torch.tanh(logits * (self.scale / self.softcap)) * (self.softcap / self.temperature)
        elif self.scale != self.temperature:
            logits = logits * (self.scale / self.temperature)
        if self.banned is not None:
            logits = logits.index_fill(-1, self.banned, _NEVER)
        return logits.log_softmax(-1)

    def slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of the softmax's input by the head's output."""
        flattening = 1 - torch.tanh(logits.float() * (self.scale / self.softcap)) ** 2 if self.softcap else 1.0
        return flattening * (self.scale / self.temperature)

    def score(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = self.logprobs(logits)
        return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)


def score_in_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softmax: Softmax, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Equals `softmax.score(linear(hidden, weight, bias), targets)`, with the products in `dtype`."""
    return _ChunkedHead.apply(hidden.to(dtype), weight, bias, targets, softmax)


def logits_in_chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    step = max(1, CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cpu"]) // len(weight))
    for start in range(0, len(hidden), step):
        yield slice(start, start + step), linear(hidden[start : start + step], weight, bias)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softmax: Softmax
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for rows, logits in logits_in_chunks(hidden, weight, bias):
            chosen[rows], entropy[rows] = softmax.score(logits, targets[rows])
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.softmax = softmax
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, grad_chosen: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        grad_chosen = torch.zeros_like(entropy) if grad_chosen is None else grad_chosen
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        weight = weight.to(hidden.dtype)
        for rows, logits in logits_in_chunks(hidden, weight, bias):
            logprobs, pull = ctx.softmax.logprobs(logits), grad_chosen[rows, None]
            push = pull if grad_entropy is None else pull + grad_entropy[rows, None] * (logprobs + entropy[rows, None])
            grad = logprobs.exp_().mul_(-push).scatter_add_(1, targets[rows, None], pull)
            slope = ctx.softmax.slope(logits)
            grad = (grad.mul_(slope) if torch.is_tensor(slope) or slope != 1 else grad).to(hidden.dtype)
            grad_hidden[rows] = grad @ weight
            if grad_weight is not None and grad.dtype == torch.float32:
                grad_weight.addmm_(grad.T, hidden[rows])
            elif grad_weight is not None:
                grad_weight += grad.T @ hidden[rows]
            if grad_bias is not None:
                grad_bias += grad.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None
