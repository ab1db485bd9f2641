"""Scores and draws tokens straight from the head's logits, and stores no row of log-probs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.ops.cpu.launch import Kernel, empty
from surefoot.ops.cpu.simd import (
    LANES,
    LOG2_E,
    Pointer,
    Vector,
    exp2,
    full,
    helper,
    lane_numbers,
    largest,
    load,
    load_first,
    maximum,
    pointer_like,
    put,
    scratch,
    store,
    store_first,
    tanh,
    total,
    where_less,
)
from surefoot.ops.draw import BLOCK, SPLITMIX
from surefoot.ops.head import OutputGrads, Softmax, Targets
from surefoot.ops.truncation import BANNED_LOGIT


def _bans(softmax: Softmax, vocab_size: int) -> Tensor:
    """Returns -1 for each token that is banned, and 0 for the others and for a vector of padding."""
    bans = empty(vocab_size + LANES, dtype=torch.int8).zero_()
    if softmax.banned is not None:
        bans.index_fill_(0, softmax.banned, -1)
    return bans


@helper
def _inputs(logits: Pointer, count: int, bans: Pointer, settings: Any) -> Vector:
    """Returns the softmax's inputs for one vector of logits, of which `count` exist."""
    scale, softcap, temperature = settings
    raw = load_first(logits, count)
    if softcap:
        inputs = tanh(raw * (scale / softcap)) * (softcap / temperature)
    else:
        inputs = raw * (scale / temperature)
    if count < LANES:
        inputs = where_less(lane_numbers(), count, inputs, BANNED_LOGIT)
    return where_less(load(bans), 0, BANNED_LOGIT, inputs)


@helper
def _highest(logits: Pointer, count: int, bans: Pointer, settings: Any) -> float:
    highest = full(BANNED_LOGIT)
    for index in range(0, count, LANES):
        highest = maximum(highest, _inputs(logits + index, count - index, bans + index, settings))
    return largest(highest)


@helper
def _sums(logits: Pointer, count: int, bans: Pointer, settings: Any, highest: float) -> tuple[float, float]:
    """Returns the sums of `exp(x)` and of `x * exp(x)`, where `x` is an input less the highest."""
    mass = full(0)
    moment = full(0)
    for index in range(0, count, LANES):
        shifted = _inputs(logits + index, count - index, bans + index, settings) - highest
        weights = exp2(shifted * LOG2_E)
        mass += weights
        moment += weights * shifted
    return total(mass), total(moment)


def score_chunk(
    logits: Sequence[Tensor],
    targets: Targets,
    softmax: Softmax,
    write_grad: bool,
    output_grads: OutputGrads | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probs and the entropy from blocks of logits, and may overwrite those with a gradient."""
    rows, block_width = logits[0].shape
    vocab_size = sum(block.shape[1] for block in logits)
    if not 0 <= targets.ids.min() <= targets.ids.max() < vocab_size:
        raise IndexError(f"A target is outside the head's {vocab_size} tokens.")
    addresses = torch.tensor([block.data_ptr() for block in logits], device="cpu")
    grads = torch.stack(output_grads or OutputGrads(empty(rows).fill_(1), empty(rows).zero_()), 1).float()  # [rows, 2]
    scores = (empty(rows), empty(rows))
    settings = (float(softmax.scale), float(softmax.softcap or 0), float(softmax.temperature))
    given = (logits[0], addresses, block_width, vocab_size, _bans(softmax, vocab_size), targets.ids.contiguous(), grads)
    _score_kernel(rows, rows * vocab_size, *given, *scores, *settings, write_grad)
    return scores


@helper
def _block_at(blocks: Any, row: int, start: int) -> tuple[Pointer, int]:
    """Returns a row's logits in the block that begins at token `start`, and their number."""
    like, addresses, block_width, vocab_size = blocks
    width = min(block_width, vocab_size - start)
    return pointer_like(addresses[start // block_width], like) + row * width, width


@Kernel
def _score_kernel(
    tasks: range,
    like: Pointer,
    addresses: Pointer,  # [blocks]
    block_width: int,
    vocab_size: int,
    bans: Pointer,
    targets: Pointer,  # [rows]
    grads: Pointer,  # [rows, 2]
    target_logprobs: Pointer,
    entropies: Pointer,
    scale: float,
    softcap: float,
    temperature: float,
    write_grad: bool,
) -> None:
    blocks = (like, addresses, block_width, vocab_size)
    settings = (scale, softcap, temperature)
    lanes = scratch(LANES, np.float32)
    for row in tasks:
        highest = BANNED_LOGIT
        for start in range(0, vocab_size, block_width):
            logits, width = _block_at(blocks, row, start)
            highest = max(highest, _highest(logits, width, bans + start, settings))
        mass = 0.0
        moment = 0.0
        for start in range(0, vocab_size, block_width):
            logits, width = _block_at(blocks, row, start)
            block_mass, block_moment = _sums(logits, width, bans + start, settings, highest)
            mass += block_mass
            moment += block_moment
        target = targets[row]
        logits, _ = _block_at(blocks, row, target - target % block_width)
        store(lanes, _inputs(logits + target % block_width, 1, bans + target, settings))
        log_mass = math.log(mass)
        target_logprob = lanes[0] - highest - log_mass
        entropy = log_mass - moment / mass
        put(target_logprobs + row, target_logprob)
        put(entropies + row, entropy)
        if not write_grad:
            continue
        target_excess = math.expm1(target_logprob)
        for start in range(0, vocab_size, block_width):
            logits, width = _block_at(blocks, row, start)
            for index in range(0, width, LANES):
                inputs = _inputs(logits + index, width - index, bans + (start + index), settings)
                logprobs = inputs - highest - log_mass
                probs = exp2(logprobs * LOG2_E)
                distance = lane_numbers() + (start + index - target)
                excess = where_less(distance * distance, 1, target_excess, probs)  # p - one_hot(target)
                grad = excess * grads[2 * row] + probs * (logprobs + entropy) * grads[2 * row + 1]
                if softcap:
                    capped = tanh(load_first(logits + index, width - index) * (scale / softcap))
                    grad *= 1 - capped * capped
                store_first(logits + index, grad, width - index)


def draw(
    logits: Tensor, softmax: Softmax, temperatures: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Samples a token for each row of logits, and returns the tokens and their log-probs. Temperature 0 is greedy."""
    # logits: [rows, vocab], all others and the results: [rows]
    rows, vocab_size = logits.shape
    drawn = (empty(rows, dtype=torch.int64), empty(rows))
    per_row = (temperatures.contiguous(), seeds.contiguous(), positions.contiguous())
    settings = (float(softmax.scale), float(softmax.softcap or 0))
    _draw_kernel(
        rows, logits.numel(), logits.contiguous(), vocab_size, _bans(softmax, vocab_size), *per_row, *drawn, *settings
    )
    return drawn


@helper
def _gumbel(seed: int, counter: int) -> float:
    state = np.uint64(seed) + np.uint64(counter) * np.uint64(SPLITMIX[0])
    state = (state ^ (state >> np.uint64(30))) * np.uint64(SPLITMIX[1])
    state = (state ^ (state >> np.uint64(27))) * np.uint64(SPLITMIX[2])
    bits = (state ^ (state >> np.uint64(31))) >> np.uint64(12)
    return -math.log(-math.log((bits + 0.5) / 2.0**52))


@Kernel
def _draw_kernel(
    tasks: range,
    all_logits: Pointer,
    vocab_size: int,
    bans: Pointer,
    temperatures: Pointer,
    seeds: Pointer,
    positions: Pointer,
    tokens: Pointer,
    logprobs: Pointer,
    scale: float,
    softcap: float,
) -> None:
    candidates = scratch(BLOCK, np.float32)
    for row in tasks:
        logits = all_logits + row * vocab_size
        is_greedy = temperatures[row] == 0
        settings = (scale, softcap, 1.0 if is_greedy else float(temperatures[row]))
        first_counter = positions[row] * (BLOCK + (vocab_size + BLOCK - 1) // BLOCK) + 1
        highest = _highest(logits, vocab_size, bans, settings)
        mass = 0.0
        best = -math.inf
        chosen = 0
        for start in range(0, vocab_size, BLOCK):
            width = min(BLOCK, vocab_size - start)
            block_mass = _sums(logits + start, width, bans + start, settings, highest)[0]
            mass += block_mass
            if is_greedy:
                score = _highest(logits + start, width, bans + start, settings)
            else:
                score = math.log(block_mass) + _gumbel(seeds[row], first_counter + BLOCK + start // BLOCK)
            if score > best:
                best = score
                chosen = start
        width = min(BLOCK, vocab_size - chosen)
        for index in range(0, width, LANES):
            store(
                candidates + index, _inputs(logits + (chosen + index), width - index, bans + (chosen + index), settings)
            )
        best = -math.inf
        offset = 0
        for index in range(width):
            score = float(candidates[index])
            if not is_greedy:
                score += _gumbel(seeds[row], first_counter + index)
            if score > best:
                best = score
                offset = index
        tokens[row] = chosen + offset
        put(logprobs + row, candidates[offset] - highest - math.log(mass))
