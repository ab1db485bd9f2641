"""From hidden states to log-probs and entropy, in chunks, so that memory never grows as tokens x vocabulary."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

CHUNK_BYTES = {"cpu": 2**27, "cuda": 2**29}
STRIP_LOGITS = {"cpu": 2**20, "cuda": 2**26}
"""A chunk goes through the fp32 softmax in strips, which on a CPU stay in the cache."""
BLOCK_COLUMNS = 4096
"""On a CPU the vocabulary is held in blocks, since each very large tensor costs fresh pages from the system."""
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

    @property
    def slope(self) -> float:
        """The derivative of the softmax's input by the head's output is this, times `flattening` under a cap."""
        return self.scale / self.temperature

    def flattening(self, logits: Tensor) -> Tensor:
        return 1 - torch.tanh(logits.float() * (self.scale / (self.softcap or math.inf))) ** 2

    def score(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = self.logprobs(logits)
        return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)


def exp(logprobs: Tensor) -> Tensor:
    """On some CPUs `exp2` is four times as fast as `exp`."""
    return (logprobs * math.log2(math.e)).exp2_() if logprobs.is_cpu else logprobs.exp()


def score_in_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softmax: Softmax, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Equals `softmax.score(linear(hidden, weight, bias), targets)`, with the products in `dtype`."""
    return _ChunkedHead.apply(hidden.to(dtype), weight, bias, targets, softmax, torch.is_grad_enabled())


def chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Rows whose logits are made at once, in parts of equal size."""
    most = max(1, CHUNK_BYTES[hidden.device.type] // hidden.element_size() // len(weight))
    count = -(-len(hidden) // most)
    return [slice(index * len(hidden) // count, (index + 1) * len(hidden) // count) for index in range(count)]


def _sweep(
    logits: list[Tensor], targets: Tensor, softmax: Softmax, overwrite: bool, pulls: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """Log-probs and entropy. If asked, `logits` become the gradient of minus the log-probs, without `softmax.slope`.

    With `pulls` on the log-probs and on the entropy, they become that of minus the weighted sum.
    """
    chosen, entropy = (targets.new_empty(len(targets), 1, dtype=torch.float32) for _ in range(2))
    widths = [block.shape[1] for block in logits]
    step = max(1, STRIP_LOGITS[targets.device.type] // sum(widths))
    for rows in (slice(start, start + step) for start in range(0, len(targets), step)):
        strip, places = torch.cat([block[rows] for block in logits], 1), targets[rows, None]
        logprobs = softmax.logprobs(strip)
        chosen[rows], grad = logprobs.gather(1, places), exp(logprobs)
        entropy[rows] = -logprobs.mul_(grad).sum(1, keepdim=True)
        if not overwrite:
            continue
        of_entropy = logprobs.addcmul_(grad, entropy[rows]).mul_(pulls[1][rows, None]) if pulls else None
        grad.scatter_(1, places, chosen[rows].expm1())
        if of_entropy is not None:
            grad = of_entropy.addcmul_(grad, pulls[0][rows, None])
        if softmax.softcap:
            grad.mul_(softmax.flattening(strip))
        for block, part in zip(logits, grad.split(widths, 1), strict=True):
            block[rows] = part
    return chosen[:, 0], entropy[:, 0]


class _ChunkedHead(torch.autograd.Function):
    """Keeps the gradient of one chunk, often the only one, and makes the others again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softmax: Softmax, trains: bool
    ) -> tuple[Tensor, Tensor]:
        width = BLOCK_COLUMNS if hidden.is_cpu else len(weight)
        ctx.blocks = [slice(start, start + width) for start in range(0, len(weight), width)]
        ctx.layer = [
            [None if each is None else each[block].to(hidden.dtype) for each in (weight, bias)] for block in ctx.blocks
        ]
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for rows in chunks(hidden, weight):
            ctx.kept = None
            ctx.kept = [linear(hidden[rows], *block) for block in ctx.layer]
            chosen[rows], entropy[rows] = _sweep(ctx.kept, targets[rows], softmax, trains and rows.stop == len(hidden))
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.softmax = softmax
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, grad_chosen: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        pull = hidden.new_zeros(len(hidden), dtype=torch.float32) if grad_chosen is None else grad_chosen
        factor = -ctx.softmax.slope * (pull if grad_entropy is None else torch.ones_like(pull))[:, None]
        # A gradient that is already there is added to in place, which spares a second one of that size.
        in_place = weight.is_cpu and weight.is_leaf and weight.grad is not None
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = weight.grad if in_place else _zeros_like(weight, ctx.needs_input_grad[1])
        grad_bias = _zeros_like(bias, ctx.needs_input_grad[2])
        for rows in reversed(chunks(hidden, weight)):
            grads, ctx.kept = ctx.kept if grad_entropy is None else None, None
            if grads is None:
                grads = [linear(hidden[rows], *block) for block in ctx.layer]
                _sweep(
                    grads,
                    targets[rows],
                    ctx.softmax,
                    True,
                    () if grad_entropy is None else (pull[rows], grad_entropy[rows]),
                )
            scaled = (hidden[rows] * factor[rows]).to(hidden.dtype)
            for block, grad, (rows_of_weight, _) in zip(ctx.blocks, grads, ctx.layer, strict=True):
                grad_hidden[rows].add_(grad @ rows_of_weight)
                if grad_weight is not None:
                    grad_weight[block].add_(grad.T @ scaled)
                if grad_bias is not None:
                    grad_bias[block].add_(grad.T @ factor[rows, 0].to(grad.dtype))
        ctx.layer = None
        return grad_hidden.mul_(factor), None if in_place else grad_weight, grad_bias, None, None, None


def _zeros_like(tensor: Tensor, wanted: bool) -> Tensor | None:
    return torch.zeros_like(tensor, dtype=torch.float32) if wanted else None
