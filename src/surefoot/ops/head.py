"""From hidden states to log-probs and entropy, in chunks, so that memory never grows as tokens x vocabulary."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from surefoot.device import tuning_for

_BANNED_LOGIT = -1e30  # Finite, so that p * log p is 0 and not NaN.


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
            logits = logits.index_fill(-1, self.banned, _BANNED_LOGIT)
        return logits.log_softmax(-1)

    @property
    def slope(self) -> float:
        """The derivative of the softmax's input by the head's output. A cap multiplies it by `softcap_derivative`."""
        return self.scale / self.temperature

    def softcap_derivative(self, logits: Tensor) -> Tensor:
        return 1 - torch.tanh(logits.float() * (self.scale / (self.softcap or math.inf))) ** 2

    def score(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' log-probs and the entropy, each [tokens], from `logits` [tokens, vocab]."""
        logprobs = self.logprobs(logits)
        target_logprobs = logprobs.gather(1, targets[:, None])[:, 0]
        entropy = -(logprobs.exp() * logprobs).sum(1)
        return target_logprobs, entropy


def exp(logprobs: Tensor) -> Tensor:
    """On some CPUs `exp2` is four times as fast as `exp`."""
    if logprobs.is_cpu:
        return (logprobs * math.log2(math.e)).exp2_()
    return logprobs.exp()


def score_in_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softmax: Softmax, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Equals `softmax.score(linear(hidden, weight, bias), targets)`, with the products in `dtype`."""
    return _ChunkedHead.apply(hidden.to(dtype), weight, bias, targets, softmax, torch.is_grad_enabled())


def chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Rows whose logits are made at once, in parts of equal size."""
    num_tokens = len(hidden)
    chunk_bytes = tuning_for(hidden.device).head_chunk_bytes
    max_rows = max(1, chunk_bytes // hidden.element_size() // len(weight))
    count = math.ceil(num_tokens / max_rows)
    return [slice(index * num_tokens // count, (index + 1) * num_tokens // count) for index in range(count)]


class _VocabBlock(NamedTuple):
    """A part of the output layer, in the compute precision."""

    columns: slice
    weight: Tensor  # [block, hidden]
    bias: Tensor | None  # [block]


class _OutputGrads(NamedTuple):
    logprobs: Tensor  # [rows]
    entropy: Tensor  # [rows]


def _split_vocab(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> list[_VocabBlock]:
    width = tuning_for(hidden.device).head_block_columns or len(weight)
    blocks = []
    for start in range(0, len(weight), width):
        columns = slice(start, start + width)
        block_weight = weight[columns].to(hidden.dtype)
        block_bias = None
        if bias is not None:
            block_bias = bias[columns].to(hidden.dtype)
        blocks.append(_VocabBlock(columns, block_weight, block_bias))
    return blocks


def _block_logits(hidden: Tensor, blocks: Sequence[_VocabBlock]) -> list[Tensor]:
    return [linear(hidden, block.weight, block.bias) for block in blocks]  # Each is [rows, block].


def _score_chunk(
    logits: list[Tensor], targets: Tensor, softmax: Softmax, write_grad: bool, output_grads: _OutputGrads | None = None
) -> tuple[Tensor, Tensor]:
    """The targets' log-probs and the entropy of one chunk, whose `logits` come in blocks of the vocabulary.

    With `write_grad`, `logits` are overwritten by the gradient of minus the log-probs, without `softmax.slope`. With
    `output_grads` too, it is the gradient of minus the sum of log-probs and entropy, weighted by those.
    """
    target_logprobs = targets.new_empty(len(targets), 1, dtype=torch.float32)
    entropy = targets.new_empty(len(targets), 1, dtype=torch.float32)
    widths = [block.shape[1] for block in logits]
    strip_rows = max(1, tuning_for(targets.device).softmax_strip_logits // sum(widths))
    for start in range(0, len(targets), strip_rows):
        rows = slice(start, start + strip_rows)
        strip = torch.cat([block[rows] for block in logits], 1)  # [strip_rows, vocab]
        target_ids = targets[rows, None]  # [strip_rows, 1]
        logprobs = softmax.logprobs(strip)
        target_logprobs[rows] = logprobs.gather(1, target_ids)
        # To save memory, `grad` starts as the probabilities p, and `logprobs` is overwritten by p * log p.
        grad = exp(logprobs)
        entropy[rows] = -logprobs.mul_(grad).sum(1, keepdim=True)
        if not write_grad:
            continue
        if output_grads is not None:
            # Now it becomes the entropy's part of the gradient: p * (log p + entropy), weighted.
            logprobs.addcmul_(grad, entropy[rows]).mul_(output_grads.entropy[rows, None])
        grad.scatter_(1, target_ids, target_logprobs[rows].expm1())  # p - one_hot(target)
        if output_grads is not None:
            grad = logprobs.addcmul_(grad, output_grads.logprobs[rows, None])
        if softmax.softcap:
            grad.mul_(softmax.softcap_derivative(strip))
        for block, block_grad in zip(logits, grad.split(widths, 1), strict=True):
            block[rows] = block_grad
    return target_logprobs[:, 0], entropy[:, 0]


class _ChunkedHead(torch.autograd.Function):
    """Keeps the gradient of one chunk, often the only one, and makes the others again in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softmax: Softmax,
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        # hidden: [tokens, hidden], weight: [vocab, hidden], bias: [vocab], targets: [tokens]
        ctx.blocks = _split_vocab(hidden, weight, bias)
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropy = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows in chunks(hidden, weight):
            ctx.last_chunk = None  # Freed before the next is allocated.
            ctx.last_chunk = _block_logits(hidden[rows], ctx.blocks)
            write_grad = needs_grad and rows.stop == len(hidden)
            logprobs[rows], entropy[rows] = _score_chunk(ctx.last_chunk, targets[rows], softmax, write_grad)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.softmax = softmax
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        if grad_logprobs is None:
            grad_logprobs = hidden.new_zeros(len(hidden), dtype=torch.float32)
        # What `_score_chunk` leaves out of each row's gradient: [tokens, 1]
        if grad_entropy is None:
            row_scale = -ctx.softmax.slope * grad_logprobs[:, None]
        else:
            row_scale = -ctx.softmax.slope * torch.ones_like(grad_logprobs)[:, None]
            ctx.last_chunk = None  # It lacks the entropy's part.

        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        # A gradient that is already there is added to in place, which spares a second one of that size.
        in_place = weight.is_cpu and weight.is_leaf and weight.grad is not None
        grad_weight = weight.grad
        if not in_place:
            grad_weight = _zero_grad(weight, ctx.needs_input_grad[1])
        grad_bias = _zero_grad(bias, ctx.needs_input_grad[2])

        for rows in reversed(chunks(hidden, weight)):
            grad_logits = ctx.last_chunk
            ctx.last_chunk = None
            if grad_logits is None:
                output_grads = None
                if grad_entropy is not None:
                    output_grads = _OutputGrads(grad_logprobs[rows], grad_entropy[rows])
                grad_logits = _block_logits(hidden[rows], ctx.blocks)
                _score_chunk(grad_logits, targets[rows], ctx.softmax, write_grad=True, output_grads=output_grads)
            scaled_hidden = (hidden[rows] * row_scale[rows]).to(hidden.dtype)  # [rows, hidden]
            for block, grad in zip(ctx.blocks, grad_logits, strict=True):
                grad_hidden[rows].add_(grad @ block.weight)
                if grad_weight is not None:
                    grad_weight[block.columns].add_(grad.T @ scaled_hidden)
                if grad_bias is not None:
                    grad_bias[block.columns].add_(grad.T @ row_scale[rows, 0].to(grad.dtype))
        ctx.blocks = None
        if in_place:
            grad_weight = None  # Or autograd would add it a second time.
        return grad_hidden.mul_(row_scale), grad_weight, grad_bias, None, None, None


def _zero_grad(tensor: Tensor, needs_grad: bool) -> Tensor | None:
    if not needs_grad:
        return None
    return torch.zeros_like(tensor, dtype=torch.float32)
