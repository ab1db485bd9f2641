"""Samples tokens from logits, each row under the parameters of its own request."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.device import tuning_for
from surefoot.ops.compiled_draw import compiled_draw
from surefoot.ops.draw import draw
from surefoot.ops.head import Softmax
from surefoot.ops.truncation import kept_tokens, renormalized
from surefoot.sampling.base import SamplingParams


class RowParams(NamedTuple):
    """The sampling parameters of a batch, each as a tensor of [rows]."""

    seeds: Tensor
    temperatures: Tensor
    top_k: Tensor
    top_p: Tensor

    @classmethod
    def of(cls, params: Sequence[SamplingParams], device: torch.device) -> "RowParams":
        arrays = (
            np.array([row.seed for row in params], np.int64),
            np.array([row.temperature for row in params], np.float32),
            np.array([row.top_k for row in params], np.int64),
            np.array([row.top_p for row in params], np.float32),
        )
        return cls(*(torch.as_tensor(array, device=device) for array in arrays))

    def at(self, rows: slice) -> "RowParams":
        return RowParams(*(tensor[rows] for tensor in self))


class SamplerFeatures(NamedTuple):
    """The optional sampling steps that some row of a batch asks for."""

    greedy: bool
    truncation: bool
    most_kept: int
    """A power of two that bounds every `top_k`, or 0 if some row is truncated by `top_p` alone."""

    @classmethod
    def of(cls, params: Sequence[SamplingParams]) -> "SamplerFeatures":
        top_ks = [row.top_k for row in params if row.truncates]
        most_kept = 0
        if top_ks and min(top_ks) > 0:
            most_kept = 1 << (max(top_ks) - 1).bit_length()  # Each value needs CUDA graphs of its own.
        return cls(any(row.temperature == 0 for row in params), bool(top_ks), most_kept)


class Drawn(NamedTuple):
    """The sampled tokens, their log-probs and how many tokens were kept, each [rows]."""

    tokens: Tensor
    logprobs: Tensor
    num_kept: Tensor


def sample(
    logits: Tensor,
    softmax: Softmax,
    params: RowParams,
    positions: Tensor,
    features: SamplerFeatures,
    allowed: Tensor | None = None,
) -> Drawn:
    """Samples a token per row of `logits` [rows, vocab], among the `allowed`. `positions` count earlier draws."""
    strip_rows = max(1, tuning_for(logits.device).softmax_strip_logits // logits.shape[1])
    strips = []
    for start in range(0, len(logits), strip_rows):
        rows = slice(start, start + strip_rows)
        own = None if allowed is None else allowed[rows]
        strips.append(_sample_strip(logits[rows], softmax, params.at(rows), positions[rows], features, own))
    return Drawn(*map(torch.cat, zip(*strips, strict=True)))


def compiled_sample(
    logits: Tensor, softmax: Softmax, params: RowParams, positions: Tensor, features: SamplerFeatures
) -> Drawn:
    """Samples a token per row of logits with the compiled kernel, unless any row is greedy or uses top-k or top-p."""
    if features.greedy or features.truncation:
        return sample(logits, softmax, params, positions, features)
    tokens, logprobs = compiled_draw(logits, softmax, params.temperatures, params.seeds, positions)
    return Drawn(tokens, logprobs, torch.full_like(positions, logits.shape[1]))


def cpu_sample(
    logits: Tensor, softmax: Softmax, params: RowParams, positions: Tensor, features: SamplerFeatures
) -> Drawn:
    """Samples with the CPU's kernel, and falls back on `sample` if any row is truncated."""
    from surefoot.ops.cpu import softmax as kernels

    if features.truncation:
        return sample(logits, softmax, params, positions, features)
    tokens, logprobs = kernels.draw(logits, softmax, params.temperatures, params.seeds, positions)
    return Drawn(tokens, logprobs, torch.full_like(positions, logits.shape[1]))


def _sample_strip(
    logits: Tensor,
    softmax: Softmax,
    params: RowParams,
    positions: Tensor,
    features: SamplerFeatures,
    allowed: Tensor | None,
) -> Drawn:
    is_greedy = params.temperatures == 0
    logprobs = softmax.logprobs(logits, torch.where(is_greedy, 1.0, params.temperatures)[:, None], allowed)
    if features.truncation:
        partial_sorts = tuning_for(logits.device).sampler_partial_sorts
        is_kept = kept_tokens(logprobs, params.top_k, params.top_p, partial_sorts, features.most_kept)
        logprobs = renormalized(logprobs, is_kept)
        num_kept = is_kept.sum(1)
    else:
        num_kept = torch.full_like(positions, logits.shape[1])
    tokens = draw(logprobs, params.seeds, positions)
    if features.greedy:
        tokens = torch.where(is_greedy, logprobs.argmax(1), tokens)
    return Drawn(tokens, logprobs.gather(1, tokens[:, None])[:, 0], num_kept)
