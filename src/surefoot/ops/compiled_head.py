"""The chunked head on a GPU. One kernel scores a chunk's logits, and another overwrites them with their gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from surefoot.device import is_gpu
from surefoot.ops.compiled import run_per_token
from surefoot.ops.head import Softmax, chunks
from surefoot.ops.truncation import BANNED_LOGIT


def compiled_score_in_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softmax: Softmax, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probs and the entropy under the LM head, by compiled kernels, with no top-k or top-p."""
    is_banned = banned_mask(softmax, len(weight), hidden.device)
    transform = Transform(softmax.scale, softmax.softcap, softmax.temperature, is_banned)
    return _CompiledHead.apply(hidden.to(dtype), weight, bias, targets, transform)


def banned_mask(softmax: Softmax, vocab_size: int, device: torch.device) -> Tensor:
    is_banned = torch.zeros(vocab_size, dtype=torch.bool, device=device)
    if softmax.banned is not None:
        is_banned.index_fill_(0, softmax.banned, True)
    return is_banned


class Transform(NamedTuple):
    """The scale, soft cap, temperature and token bans that turn raw logits into the softmax's input."""

    scale: float
    softcap: float | None
    temperature: float | Tensor
    is_banned: Tensor  # [vocab]

    def apply(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self.softcap:
            logits = torch.tanh(logits * (self.scale / self.softcap)) * (self.softcap / self.temperature)
        else:
            logits = logits * (self.scale / self.temperature)
        return logits.masked_fill(self.is_banned, BANNED_LOGIT)

    def backward(self, grad: Tensor, logits: Tensor) -> Tensor:
        if self.softcap:
            grad = grad * (1 - torch.tanh(logits.float() * (self.scale / self.softcap)).square())
        return grad * (self.scale / self.temperature)


def _score(logits: Tensor, targets: Tensor, transform: Transform) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the targets' log-probs, the entropy and the log-sum-exp, each [rows], from `logits` [rows, vocab]."""
    inputs = transform.apply(logits)
    largest = inputs.amax(1)
    shifted = inputs - largest[:, None]
    weights = shifted.exp()
    total = weights.sum(1)
    entropy = total.log() - (weights * shifted).sum(1) / total
    logprobs = inputs.gather(1, targets[:, None])[:, 0] - largest - total.log()
    return logprobs, entropy, largest + total.log()


def _write_grad(
    logits: Tensor,
    targets: Tensor,
    target_logprobs: Tensor,
    entropy: Tensor,
    logsumexp: Tensor,
    grad_logprobs: Tensor,
    grad_entropy: Tensor,
    transform: Transform,
) -> None:
    """Overwrites `logits` [rows, vocab] with their gradient. The other tensors are [rows, 1]."""
    logprobs = transform.apply(logits) - logsumexp
    probs = logprobs.exp()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    excess = torch.where(is_target, target_logprobs.expm1(), probs)  # p - one_hot(target)
    grad = -(grad_logprobs * excess + grad_entropy * (probs * (logprobs + entropy)))
    logits.copy_(transform.backward(grad, logits))


class _CompiledHead(torch.autograd.Function):
    """Scores the LM head in chunks. The backward pass reuses the last chunk's logits and recomputes the others."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: Transform
    ) -> tuple[Tensor, Tensor]:
        # hidden: [tokens, hidden], weight: [vocab, hidden], bias: [vocab], targets: [tokens]
        ctx.cast_weight = weight.to(hidden.dtype)
        ctx.cast_bias = None
        if bias is not None:
            ctx.cast_bias = bias.to(hidden.dtype)
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropy = torch.empty_like(logprobs)
        logsumexp = torch.empty_like(logprobs)
        for rows in chunks(hidden, weight):
            ctx.last_chunk = None  # Freed before the next is allocated.
            ctx.last_chunk = linear(hidden[rows], ctx.cast_weight, ctx.cast_bias)
            scores = run_per_token(_score, [ctx.last_chunk, targets[rows]], transform)
            logprobs[rows], entropy[rows], logsumexp[rows] = scores
        ctx.save_for_backward(hidden, weight, targets, logprobs, entropy, logsumexp)
        ctx.transform = transform
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, *per_token = ctx.saved_tensors
        per_token += [grad_logprobs, grad_entropy]
        grad_hidden = torch.empty_like(hidden)
        # A gradient that is already there is added to in place, which spares a second one of that size.
        in_place = weight.is_leaf and weight.grad is not None and weight.grad.dtype == torch.float32
        grad_weight = None
        if in_place:
            grad_weight = weight.grad
        elif ctx.needs_input_grad[1]:
            grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        grad_bias = None
        if ctx.needs_input_grad[2]:
            grad_bias = hidden.new_zeros(len(weight), dtype=torch.float32)

        for rows in reversed(chunks(hidden, weight)):
            chunk = ctx.last_chunk  # [rows, vocab]
            ctx.last_chunk = None
            if chunk is None:
                chunk = linear(hidden[rows], ctx.cast_weight, ctx.cast_bias)
            run_per_token(_write_grad, [chunk, *(tensor[rows, None] for tensor in per_token)], ctx.transform)
            torch.mm(chunk, ctx.cast_weight, out=grad_hidden[rows])
            if grad_weight is not None:
                _add_product(grad_weight, chunk.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += chunk.sum(0, dtype=torch.float32)
        ctx.cast_weight = None
        if in_place:
            grad_weight = None  # Or autograd would add it a second time.
        return grad_hidden, grad_weight, grad_bias, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the fp32 `total` in place. Only a GPU can do so from bf16 factors with no temporary."""
    if left.dtype != total.dtype and is_gpu(total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.float(), right.float())
