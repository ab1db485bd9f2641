"""A student's divergence from a teacher over the whole vocabulary, in chunks, so that no [tokens, vocab] is kept."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from surefoot.batch import Support
from surefoot.device import tuning_for
from surefoot.ops.head import Softmax, VocabBlock, block_logits, chunks, split_vocab, zero_grad
from surefoot.ops.truncation import BANNED_LOGIT

STRIP_SHARE = 4
"""How many times as much memory autograd holds for a strip of logits as the plain head does, roughly."""


class TeacherOutput(NamedTuple):
    """The inputs from which a teacher's next-token distributions are computed. None has a gradient."""

    states: Tensor  # [tokens, teacher's hidden size], or its logits if there is no `weight`
    weight: Tensor | None  # [teacher's vocab, teacher's hidden size]
    bias: Tensor | None
    softmax: Softmax
    divergence: str
    """The kind of divergence: `reverse`, `forward` or `js`."""
    ends: Tensor | None = None  # [end tokens]
    """End-of-turn tokens, which count as one token in both distributions."""


def with_one_end(logprobs: Tensor, ends: Tensor | None) -> Tensor:
    """Moves the probability of all `ends` tokens to the first of them, in log-probs [tokens, vocab]."""
    if ends is None:
        return logprobs
    ending = logprobs[:, ends].logsumexp(1, keepdim=True)  # [tokens, 1]
    return logprobs.index_copy(1, ends, pad(ending, (0, len(ends) - 1), value=BANNED_LOGIT))


def divergence(student: Tensor, teacher: Tensor, kind: str) -> Tensor:
    """Returns each token's reverse KL, forward KL or Jensen-Shannon divergence, from log-probs [tokens, vocab].

    Parts of the gradient that sum to 0 over the vocabulary are left out, so it is exactly 0 where the two are equal.
    """
    probs = student.exp()
    gap = teacher - student.detach()
    if kind == "reverse":
        return -(probs * gap).sum(1)
    teacher_probs = teacher.exp()
    if kind == "forward":
        return (teacher_probs * (teacher - student) + (probs - teacher_probs)).sum(1)
    # The log of the two distributions' mean over the larger of them, which cannot overflow.
    below_larger = torch.log1p(torch.expm1(-gap.abs()) / 2)
    student_part = probs * (below_larger + gap.clamp(min=0))
    teacher_part = teacher_probs * (below_larger - gap.clamp(max=0))
    return -(student_part + teacher_part).sum(1) / 2


def score_against(
    logits: Tensor, targets: Tensor, support: Support, softmax: Softmax, teacher: TeacherOutput
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the targets' log-probs, the entropy and the divergence, each [tokens], from `logits` [tokens, vocab]."""
    teacher_logits = teacher.states
    if teacher.weight is not None:
        teacher_logits = linear(teacher.states, teacher.weight, teacher.bias)
    # Two sizes of one family may pad their embeddings differently.
    teacher_logits = pad(teacher_logits.float(), (0, logits.shape[1] - teacher_logits.shape[1]), value=BANNED_LOGIT)
    logprobs = softmax.logprobs(logits)
    teacher_logprobs = with_one_end(teacher.softmax.logprobs(teacher_logits), teacher.ends)
    distance = divergence(with_one_end(logprobs, teacher.ends), teacher_logprobs, teacher.divergence)
    logprobs = softmax.truncated(logprobs, targets, support)
    entropy = -(logprobs.exp() * logprobs).sum(1)
    return logprobs.gather(1, targets[:, None])[:, 0], entropy, distance


def score_against_in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    support: Support,
    softmax: Softmax,
    teacher: TeacherOutput,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the targets' log-probs, the entropy and the divergence from a teacher, making few logits at a time."""
    teacher_blocks = []
    if teacher.weight is not None:
        states = teacher.states.to(dtype)
        teacher_blocks = split_vocab(states, teacher.weight, teacher.bias)
        teacher = teacher._replace(states=states)
    scorer = _StripScorer(targets, support, softmax, teacher._replace(weight=None, bias=None), teacher_blocks)
    return _ChunkedDivergence.apply(hidden.to(dtype), weight, bias, scorer)


class _Strip(NamedTuple):
    in_chunk: slice
    rows: slice
    logits: Tensor  # [rows, vocab]
    teacher_logits: Tensor  # [rows, teacher's vocab]


class _StripScorer(NamedTuple):
    targets: Tensor
    support: Support
    softmax: Softmax
    teacher: TeacherOutput
    teacher_blocks: Sequence[VocabBlock]

    def strips(self, rows: slice, logits: Sequence[Tensor]) -> Iterator[_Strip]:
        """Yields both models' logits for the chunk `rows`, a few rows at a time. `logits` come in vocabulary blocks."""
        teacher_logits = block_logits(self.teacher.states[rows], self.teacher_blocks) or [self.teacher.states[rows]]
        vocab = sum(block.shape[1] for block in logits)
        height = max(1, tuning_for(self.targets.device).softmax_strip_logits // STRIP_SHARE // vocab)
        for start in range(rows.start, rows.stop, height):
            stop = min(start + height, rows.stop)
            in_chunk = slice(start - rows.start, stop - rows.start)
            own = torch.cat([block[in_chunk] for block in logits], 1)
            teachers = torch.cat([block[in_chunk] for block in teacher_logits], 1)
            yield _Strip(in_chunk, slice(start, stop), own, teachers)

    def score(self, strip: _Strip) -> tuple[Tensor, Tensor, Tensor]:
        teacher = self.teacher._replace(states=strip.teacher_logits)
        return score_against(strip.logits, self.targets[strip.rows], self.support[strip.rows], self.softmax, teacher)


class _ChunkedDivergence(torch.autograd.Function):
    """Computes the divergence in chunks, and recomputes both models' logits in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, scorer: _StripScorer
    ) -> tuple[Tensor, ...]:
        # hidden: [tokens, hidden], weight: [vocab, hidden], bias: [vocab]
        ctx.blocks = split_vocab(hidden, weight, bias)
        scores = [hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3)]
        for rows in chunks(hidden, weight, copies=2):
            for strip in scorer.strips(rows, block_logits(hidden[rows], ctx.blocks)):
                for score, part in zip(scores, scorer.score(strip), strict=True):
                    score[strip.rows] = part
        ctx.save_for_backward(hidden, weight, bias)
        ctx.scorer = scorer
        ctx.set_materialize_grads(False)
        return tuple(scores)

    @staticmethod
    def backward(ctx: Any, *grad_scores: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = zero_grad(weight, ctx.needs_input_grad[1])
        grad_bias = zero_grad(bias, ctx.needs_input_grad[2])
        for rows in chunks(hidden, weight, copies=2):
            logits = block_logits(hidden[rows], ctx.blocks)
            _overwrite_with_gradient(logits, rows, ctx.scorer, grad_scores)
            for block, grad in zip(ctx.blocks, logits, strict=True):
                grad_hidden[rows].add_(grad @ block.weight)
                if grad_weight is not None:
                    grad_weight[block.columns].add_(grad.T @ hidden[rows])
                if grad_bias is not None:
                    grad_bias[block.columns].add_(grad.sum(0, dtype=torch.float32))
        ctx.blocks = None
        ctx.scorer = None
        return grad_hidden, grad_weight, grad_bias, None


def _overwrite_with_gradient(
    logits: Sequence[Tensor], rows: slice, scorer: _StripScorer, grad_scores: Sequence[Tensor | None]
) -> None:
    widths = [block.shape[1] for block in logits]
    for strip in scorer.strips(rows, logits):
        with torch.enable_grad():
            strip.logits.requires_grad_()
            objective = strip.logits.new_zeros((), dtype=torch.float32)
            for score, grad in zip(scorer.score(strip), grad_scores, strict=True):
                if grad is not None:
                    objective = objective + (score * grad[strip.rows]).sum()
        (grad_logits,) = torch.autograd.grad(objective, strip.logits)
        for block, block_grad in zip(logits, grad_logits.split(widths, 1), strict=True):
            block[strip.in_chunk] = block_grad
