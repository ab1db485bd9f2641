"""Draws tokens with randomness that depends on a key and a position alone, never on the batch or the device."""

import hashlib

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 256
SPLITMIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
"""The multipliers of the SplitMix64 generator."""


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


def draw(logprobs: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Samples one token per row. Even a row that is not finite gives a valid id.

    Gumbel-max picks a block of the vocabulary by its mass, then a token inside it. Rounding flips the result only
    when the two best candidates all but tie, and a row needs a few hundred random numbers instead of one per token.
    """
    # logprobs: [rows, vocab], seeds and positions: [rows]
    rows, vocab_size = logprobs.shape
    padding = -vocab_size % BLOCK
    if padding:
        logprobs = pad(logprobs, (0, padding), value=-torch.inf)
    blocks = logprobs.unflatten(1, (-1, BLOCK))  # [rows, blocks, BLOCK]
    noise = gumbel(seeds, positions, BLOCK + blocks.shape[1])  # [rows, BLOCK + blocks]
    token_noise = noise[:, :BLOCK]
    block_noise = noise[:, BLOCK:]
    block = (blocks.exp().sum(2).log() + block_noise).argmax(1)  # [rows]
    offset = (blocks[torch.arange(rows, device=block.device), block] + token_noise).argmax(1)  # [rows]
    return (block * BLOCK + offset).clamp(max=vocab_size - 1)


def gumbel(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    counters = positions[:, None] * count + torch.arange(1, count + 1, device=seeds.device)
    uniform = (random_bits(seeds[:, None], counters).double() + 0.5) / 2**52
    return -(-uniform.log()).log()


def random_bits(seeds: Tensor | int, counters: Tensor) -> Tensor:
    """Returns 52 random bits for each counter, from SplitMix64. int64 products wrap as its unsigned ones do."""
    state = seeds + counters * _signed(SPLITMIX[0])
    state = (state ^ _logical_right_shift(state, 30)) * _signed(SPLITMIX[1])
    state = (state ^ _logical_right_shift(state, 27)) * _signed(SPLITMIX[2])
    return _logical_right_shift(state ^ _logical_right_shift(state, 31), 12)


def _signed(constant: int) -> int:
    return constant - 2**64


def _logical_right_shift(state: Tensor, bits: int) -> Tensor:
    return (state >> bits) & (2 ** (64 - bits) - 1)
