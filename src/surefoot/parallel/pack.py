"""Turns a planned micro-batch into tensors. The next-token shift lives here alone."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations

import numpy as np
import torch

from surefoot.batch import Batch, Placed, Span
from surefoot.groups import Group, common_opening
from surefoot.parallel.plan import MicroBatch, Shape


def shape_of(group: Group) -> Shape:
    return Shape(len(group.prompt), [len(completion.tokens) for completion in group.completions])


def pack(groups: Sequence[Group], pieces: MicroBatch, device: torch.device, paired: bool = False) -> Batch:
    parts: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    columns: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    spans: list[Span] = []
    keys: list[tuple[int, int]] = []
    pairs: list[tuple[int, int]] = []
    pictures: list[Placed] = []
    size = 0

    def feed(tokens: np.ndarray, position: int) -> np.ndarray:
        nonlocal size
        parts["tokens"].append(tokens)
        parts["positions"].append(np.arange(position, position + len(tokens)))
        size += len(tokens)
        return np.arange(size - len(tokens), size)

    for piece in pieces:
        group = groups[piece.group]
        prompt, completions = group.prompt, [group.completions[sibling] for sibling in piece.siblings]
        opening = common_opening(groups[pieces[0].group], group) if size else 0
        start, tails = size - opening, [len(each.tokens) - 1 for each in completions]
        pictures += [Placed(each, start + each.start, start + len(prompt) + sum(tails)) for each in group.pictures]
        # The prompt's last place predicts every sibling's first token. With no prompt, that token is never trained.
        last = feed(prompt[opening:], opening)[-1] if len(prompt) else -1
        for number, completion in enumerate(completions, len(keys)):
            places = feed(completion.tokens[:-1], len(prompt))
            pictures += [Placed(each, places[each.start - len(prompt)], size) for each in completion.pictures]
            parts["sources"].append(np.append(last, places)[completion.trained])
            parts["targets"].append(completion.tokens[completion.trained])
            parts["owners"].append(np.full(completion.actions, number))
            parts["lengths"].append(np.array([completion.actions]))
            for name, column in completion.columns.items():
                columns[name].append(column)
        if paired:
            ranks = enumerate((completion.reward or 0.0 for completion in completions), len(keys))
            pairs += [(first, second) for (first, high), (second, low) in permutations(ranks, 2) if high > low]
        keys += [(piece.group, sibling) for sibling in piece.siblings]
        spans += _spans(len(prompt) - opening, tuple(filter(None, tails)), opening)
    if not pieces:
        feed(np.zeros(1, np.int64), 0)
        spans.append(Span(1))

    def join(arrays: list[np.ndarray], dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.as_tensor(np.concatenate(arrays or [np.zeros(0)]), dtype=dtype, device=device)

    return Batch(
        **{name: join(parts[name]) for name in ("tokens", "positions", "sources", "targets", "owners", "lengths")},
        spans=tuple(spans),
        columns={name: join(column, torch.float32) for name, column in columns.items()},
        pairs=torch.tensor(pairs, dtype=torch.int64, device=device).view(-1, 2),
        keys=tuple(keys),
        pictures=tuple(pictures),
    )


def _spans(prompt: int, tails: tuple[int, ...], opening: int) -> list[Span]:
    if not prompt:
        return [Span(tail) for tail in tails]
    return [Span(prompt, tails, opening) if len(tails) > 1 else Span(prompt + sum(tails), (), opening)]
