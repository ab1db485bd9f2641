"""Top-k and top-p: which tokens stay in a distribution. The samplers and the trainer share this."""

from collections.abc import Sequence

import torch
from torch import Tensor

BANNED_LOGIT = -1e30  # Finite, so that p * log p is 0 and not NaN.
PARTIAL_SORTS = (64, 2048)
"""The numbers of likeliest tokens to sort in turn. Most rows are settled long before a full sort."""


def kept_tokens(
    logprobs: Tensor, top_k: Tensor, top_p: Tensor, partial_sorts: Sequence[int] = PARTIAL_SORTS, most_kept: int = 0
) -> Tensor:
    """Returns a mask of the fewest tokens that hold `top_p` of the mass of the `top_k` likeliest, and any that tie.

    A `top_k` of 0 keeps all. Without `partial_sorts`, nothing is read back from the device. `most_kept`, unless it
    is 0, bounds the `top_k` of every row that is truncated, and no more tokens than that are sorted.
    """
    # logprobs: [rows, vocab], top_k and top_p: [rows]
    vocab_size = logprobs.shape[1]
    top_k = torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size)
    widest = min(most_kept or vocab_size, vocab_size)
    widths = [width for width in partial_sorts if width < widest]
    cutoffs = _cutoffs(logprobs.detach(), top_k[:, None], top_p[:, None], [*widths, widest])
    return ~(logprobs < cutoffs)  # A row that is not finite stays so.


def renormalized(logprobs: Tensor, is_kept: Tensor) -> Tensor:
    return torch.where(is_kept, logprobs, BANNED_LOGIT).log_softmax(1)


def _cutoffs(logprobs: Tensor, top_k: Tensor, top_p: Tensor, widths: Sequence[int]) -> Tensor:
    """Returns each row's lowest kept log-prob, as [rows, 1]."""
    vocab_size = logprobs.shape[1]
    width = widths[0]
    has_top_k = top_k < vocab_size
    likeliest = logprobs.topk(width, 1).values  # [rows, width]
    cumulative = likeliest.exp().cumsum(1)
    mass = torch.where(has_top_k, cumulative.gather(1, top_k.clamp(max=width) - 1), 1.0)
    nucleus = (cumulative < top_p * mass).sum(1, keepdim=True) + 1
    counts = torch.where(top_p < 1, torch.minimum(nucleus, top_k), top_k)
    is_truncated = has_top_k | (top_p < 1)
    cutoffs = torch.where(is_truncated, likeliest.gather(1, counts.clamp(max=width) - 1), -torch.inf)
    if len(widths) == 1:
        return cutoffs
    needs_more = is_truncated & (torch.where(has_top_k, top_k, counts) > width)
    rows = needs_more.nonzero()[:, 0]
    if len(rows):
        cutoffs[rows] = _cutoffs(logprobs[rows], top_k[rows], top_p[rows], widths[1:])
    return cutoffs
