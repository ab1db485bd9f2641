"""Computes log-probs and entropy from hidden states in chunks, so that memory never grows as tokens x vocabulary."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from surefoot.batch import ALL_TOKENS, Support
from surefoot.device import tuning_for
from surefoot.ops.truncation import BANNED_LOGIT, kept_tokens, renormalized


@dataclass(frozen=True)
class Softmax:
    """The settings that turn logits into a next-token distribution. The sampler and the trainer share them."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    banned: Tensor | None = None
    top_k: int = 0
    top_p: float = 1.0

    def logprobs(self, logits: Tensor, temperatures: Tensor | None = None, allowed: Tensor | None = None) -> Tensor:
        """Returns log-probs before top-k and top-p. `temperatures` [rows, 1] override the softmax's own."""
        logits = logits.float()
        temperature = self.temperature if temperatures is None else temperatures
        if self.softcap:
            logits = torch.tanh(logits * (self.scale / self.softcap)) * (self.softcap / temperature)
        elif temperatures is not None or self.scale != self.temperature:
            logits = logits * (self.scale / temperature)
        if self.banned is not None:
            logits = logits.index_fill(-1, self.banned, BANNED_LOGIT)
        if allowed is not None:  # [rows, vocab]
            logits = torch.where(allowed, logits, BANNED_LOGIT)
        return logits.log_softmax(-1)

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1

    def truncated(self, logprobs: Tensor, targets: Tensor, support: Support) -> Tensor:
        """Applies any grammar's masks, and then top-k and top-p. The target stays, for a finite ratio."""
        # logprobs: [tokens, vocab], targets: [tokens]
        allowed = support.allowed(logprobs.shape[1])
        if allowed is not None:
            logprobs = renormalized(logprobs, allowed)
        if not self.truncates:
            return logprobs
        top_k = torch.full_like(targets, self.top_k)
        top_p = logprobs.new_full(targets.shape, self.top_p)
        if support.num_kept is not None:
            top_k = support.num_kept
            top_p = torch.ones_like(top_p)
        is_kept = kept_tokens(logprobs, top_k, top_p).scatter_(1, targets[:, None], True)
        return renormalized(logprobs, is_kept)

    @property
    def slope(self) -> float:
        """The derivative of the softmax's input by the head's output. A cap multiplies it by `softcap_derivative`."""
        return self.scale / self.temperature

    def softcap_derivative(self, logits: Tensor) -> Tensor:
        return 1 - torch.tanh(logits.float() * (self.scale / (self.softcap or math.inf))) ** 2

    def score(self, logits: Tensor, targets: Tensor, support: Support = ALL_TOKENS) -> tuple[Tensor, Tensor]:
        """Returns the targets' log-probs and the entropy, each [tokens], from `logits` [tokens, vocab]."""
        logprobs = self.truncated(self.logprobs(logits), targets, support)
        target_logprobs = logprobs.gather(1, targets[:, None])[:, 0]
        entropy = -(logprobs.exp() * logprobs).sum(1)
        return target_logprobs, entropy


def score_in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    softmax: Softmax,
    dtype: torch.dtype,
    support: Support = ALL_TOKENS,
    kernel: Callable[..., tuple[Tensor, Tensor]] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probs and the entropy under the LM head, making few logits at a time, in `dtype`.

    A `kernel` takes the place of `score_chunk`.
    """
    all_targets = Targets(targets, support)
    score = kernel or score_chunk
    return _ChunkedHead.apply(hidden.to(dtype), weight, bias, all_targets, softmax, score, torch.is_grad_enabled())


def chunks(hidden: Tensor, weight: Tensor, copies: int = 1) -> list[slice]:
    """Splits the rows into equal chunks, each small enough for `copies` models to hold its logits at once."""
    num_tokens = len(hidden)
    chunk_bytes = tuning_for(hidden.device).head_chunk_bytes // copies
    max_rows = max(1, chunk_bytes // hidden.element_size() // len(weight))
    count = math.ceil(num_tokens / max_rows)
    return [slice(index * num_tokens // count, (index + 1) * num_tokens // count) for index in range(count)]


class VocabBlock(NamedTuple):
    """A slice of the LM head along the vocabulary, in the compute precision."""

    columns: slice
    weight: Tensor  # [block, hidden]
    bias: Tensor | None  # [block]


class Targets(NamedTuple):
    ids: Tensor  # [rows]
    support: Support

    def at(self, rows: slice) -> "Targets":
        return Targets(self.ids[rows], self.support[rows])


class OutputGrads(NamedTuple):
    logprobs: Tensor  # [rows]
    entropy: Tensor  # [rows]


def split_vocab(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> list[VocabBlock]:
    width = tuning_for(hidden.device).head_block_columns or len(weight)
    blocks = []
    for start in range(0, len(weight), width):
        columns = slice(start, start + width)
        block_weight = weight[columns].to(hidden.dtype)
        block_bias = None
        if bias is not None:
            block_bias = bias[columns].to(hidden.dtype)
        blocks.append(VocabBlock(columns, block_weight, block_bias))
    return blocks


def block_logits(hidden: Tensor, blocks: Sequence[VocabBlock]) -> list[Tensor]:
    return [linear(hidden, block.weight, block.bias) for block in blocks]  # Each is [rows, block].


def score_chunk(
    logits: list[Tensor],
    targets: Targets,
    softmax: Softmax,
    write_grad: bool,
    output_grads: OutputGrads | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probs and the entropy of one chunk, whose `logits` come in blocks of the vocabulary.

    With `write_grad`, `logits` are overwritten by the gradient of minus the log-probs, without `softmax.slope`. With
    `output_grads` too, it is the gradient of minus the sum of log-probs and entropy, weighted by those.
    """
    ids = targets.ids
    target_logprobs = ids.new_empty(len(ids), 1, dtype=torch.float32)
    entropy = ids.new_empty(len(ids), 1, dtype=torch.float32)
    widths = [block.shape[1] for block in logits]
    strip_rows = max(1, tuning_for(ids.device).softmax_strip_logits // sum(widths))
    for start in range(0, len(ids), strip_rows):
        rows = slice(start, start + strip_rows)
        strip = torch.cat([block[rows] for block in logits], 1)  # [strip_rows, vocab]
        target_ids = ids[rows, None]  # [strip_rows, 1]
        logprobs = softmax.truncated(softmax.logprobs(strip), *targets.at(rows))
        target_logprobs[rows] = logprobs.gather(1, target_ids)
        # To save memory, `grad` starts as the probabilities p, and `logprobs` is overwritten by p * log p.
        grad = logprobs.exp()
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
    """Scores the LM head in chunks. The backward pass reuses the last chunk's gradient and recomputes the others."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        softmax: Softmax,
        score: Callable[..., tuple[Tensor, Tensor]],
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        # hidden: [tokens, hidden], weight: [vocab, hidden], bias: [vocab]
        ctx.blocks = split_vocab(hidden, weight, bias)
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropy = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows in chunks(hidden, weight):
            ctx.last_chunk = None  # Freed before the next is allocated.
            ctx.last_chunk = block_logits(hidden[rows], ctx.blocks)
            write_grad = needs_grad and rows.stop == len(hidden)
            logprobs[rows], entropy[rows] = score(ctx.last_chunk, targets.at(rows), softmax, write_grad)
        ctx.save_for_backward(hidden, weight, bias)
        ctx.targets = targets
        ctx.softmax = softmax
        ctx.score = score
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        if grad_logprobs is None:
            grad_logprobs = hidden.new_zeros(len(hidden), dtype=torch.float32)
        # What `score_chunk` leaves out of each row's gradient: [tokens, 1]
        if grad_entropy is None:
            row_scale = -ctx.softmax.slope * grad_logprobs[:, None]
        else:
            row_scale = -ctx.softmax.slope * torch.ones_like(grad_logprobs)[:, None]
            ctx.last_chunk = None  # The saved gradient lacks the entropy's part.

        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        # A gradient that is already there is added to in place, which spares a second one of that size.
        in_place = weight.is_cpu and weight.is_leaf and weight.grad is not None
        if in_place:
            grad_weight = weight.grad
        else:
            grad_weight = zero_grad(weight, ctx.needs_input_grad[1])
        grad_bias = zero_grad(bias, ctx.needs_input_grad[2])

        for rows in reversed(chunks(hidden, weight)):
            grad_logits = ctx.last_chunk
            ctx.last_chunk = None
            if grad_logits is None:
                output_grads = None
                if grad_entropy is not None:
                    output_grads = OutputGrads(grad_logprobs[rows], grad_entropy[rows])
                grad_logits = block_logits(hidden[rows], ctx.blocks)
                ctx.score(grad_logits, ctx.targets.at(rows), ctx.softmax, write_grad=True, output_grads=output_grads)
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
        return grad_hidden.mul_(row_scale), grad_weight, grad_bias, None, None, None, None


def zero_grad(tensor: Tensor, needs_grad: bool) -> Tensor | None:
    if not needs_grad:
        return None
    return torch.zeros_like(tensor, dtype=torch.float32)
