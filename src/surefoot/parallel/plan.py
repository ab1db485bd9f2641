"""Splits a step's work over workers and micro-batches. A pure function of lengths, defined for every input."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple


class Shape(NamedTuple):
    prompt: int
    completions: Sequence[int]


class Piece(NamedTuple):
    """Some siblings of one group, with their prompt."""

    group: int
    siblings: tuple[int, ...]
    tokens: int


MicroBatch = list[Piece]
"""Empty for filler, which a worker runs so as to join the others' collectives."""


def plan(
    shapes: Sequence[Shape], workers: int, budget: int, *, paired: bool = False, packed: bool = True, opening: int = 0
) -> list[list[MicroBatch]]:
    """The same number of micro-batches for each worker.

    Each completion is in exactly one piece; if `paired`, each two siblings meet in exactly one piece. Only a
    sequence (or pair) that exceeds the budget by itself goes over it, alone. Unless `packed`, every sequence (or
    pair) is alone. All prompts begin with the same `opening` tokens, which a micro-batch holds once.
    """
    shapes, budget = [Shape(shape.prompt - opening, shape.completions) for shape in shapes], budget - opening
    share = sum(shape.prompt + sum(shape.completions) for shape in shapes) // workers
    pieces: list[Piece] = []
    for index, shape in enumerate(shapes):
        # Small pieces balance the workers, but each repeats the prompt.
        limit = budget if workers == 1 or paired else min(budget, max(share // 8, 4 * shape.prompt))
        pieces += (_pairs if paired else _runs)(index, shape, limit if packed else 0)
    plans = [_fill(own, budget if packed else 0) for own in _deal(pieces, workers)]
    rounds = max(map(len, plans))
    return [own + [[] for _ in range(rounds - len(own))] for own in plans]


def _runs(index: int, shape: Shape, limit: int) -> Iterator[Piece]:
    siblings: list[int] = []
    tokens = shape.prompt
    for sibling, length in enumerate(shape.completions):
        if siblings and tokens + length > limit:
            yield Piece(index, tuple(siblings), tokens)
            siblings, tokens = [], shape.prompt
        siblings.append(sibling)
        tokens += length
    if siblings:
        yield Piece(index, tuple(siblings), tokens)


def _pairs(index: int, shape: Shape, limit: int) -> Iterator[Piece]:
    everyone = tuple(range(len(shape.completions)))
    fits = len(everyone) > 1 and shape.prompt + sum(shape.completions) <= limit
    for siblings in [everyone] if fits else combinations(everyone, 2):
        yield Piece(index, siblings, shape.prompt + sum(shape.completions[sibling] for sibling in siblings))


def _deal(pieces: list[Piece], workers: int) -> list[list[Piece]]:
    """Largest piece first, each to the worker with the fewest tokens."""
    hands: list[list[Piece]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        load, worker = loads[0]
        hands[worker].append(piece)
        heapq.heapreplace(loads, (load + piece.tokens, worker))
    return hands


def _fill(pieces: list[Piece], budget: int) -> list[MicroBatch]:
    """Each piece into the emptiest micro-batch, or a new one if it does not fit there."""
    batches: list[MicroBatch] = []
    loads: list[tuple[int, int]] = []
    for piece in pieces:
        if loads and loads[0][0] + piece.tokens <= budget:
            load, index = loads[0]
            batches[index].append(piece)
            heapq.heapreplace(loads, (load + piece.tokens, index))
        else:
            heapq.heappush(loads, (piece.tokens, len(batches)))
            batches.append([piece])
    return batches
