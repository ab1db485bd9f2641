"""Samples tokens on a GPU with a compiled kernel that reads the raw logits once and stores no row of log-probs."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from surefoot.ops.compiled import run_per_token
from surefoot.ops.compiled_head import Transform, banned_mask
from surefoot.ops.draw import BLOCK, gumbel
from surefoot.ops.head import Softmax


def compiled_draw(
    logits: Tensor, softmax: Softmax, temperatures: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Samples a token for each row of logits with a compiled kernel, and returns the tokens and their log-probs."""
    # logits: [rows, vocab], all others and the results: [rows]
    vocab_size = logits.shape[1]
    # The generator stays uncompiled: it needs products that wrap, which a compiler's index arithmetic need not do.
    noise = gumbel(seeds, positions, BLOCK + math.ceil(vocab_size / BLOCK))  # [rows, BLOCK + blocks]
    is_banned = banned_mask(softmax, vocab_size, logits.device)
    return run_per_token(_draw, [logits, temperatures[:, None], noise], softmax.scale, softmax.softcap, is_banned)


def _draw(
    logits: Tensor, temperatures: Tensor, noise: Tensor, scale: float, softcap: float | None, is_banned: Tensor
) -> tuple[Tensor, Tensor]:
    last_id = logits.shape[1] - 1
    padding = (0, -logits.shape[1] % BLOCK)
    is_banned = pad(is_banned, padding, value=True)
    inputs = Transform(scale, softcap, temperatures, is_banned).apply(pad(logits, padding))
    block_lses = torch.unflatten(inputs, 1, (-1, BLOCK)).logsumexp(2)  # [rows, blocks]
    block = (block_lses + noise[:, BLOCK:]).argmax(1, keepdim=True)  # [rows, 1]

    # The chosen block is transformed again, since a second reader of `inputs` would have them stored.
    ids = block * BLOCK + torch.arange(BLOCK, device=logits.device)  # [rows, BLOCK]
    candidates = Transform(scale, softcap, temperatures, is_banned[ids]).apply(logits.gather(1, ids.clamp(max=last_id)))
    offset = (candidates + noise[:, :BLOCK]).argmax(1, keepdim=True)  # [rows, 1]
    tokens = (block * BLOCK + offset).clamp(max=last_id)
    return tokens[:, 0], candidates.gather(1, offset)[:, 0] - block_lses.logsumexp(1)
