"""Splits a step's work over workers and micro-batches. It is a pure function of lengths, defined for every input."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from surefoot.groups import Group, Leaf


class GroupShape(NamedTuple):
    prompt_len: int
    trajectories: Sequence[Sequence[Leaf]]

    @classmethod
    def of(cls, group: Group) -> "GroupShape":
        return cls(len(group.prompt), [trajectory.leaves for trajectory in group.trajectories])


class WorkItem(NamedTuple):
    """Some trajectories of one group, with their prompt. Their loss is computed in one place."""

    group: int
    siblings: tuple[int, ...]
    num_tokens: int
    leaves_per_pass: tuple[int, ...] = ()
    """How many leaves each forward pass takes, in order, if the item is too large for one pass."""


MicroBatch = list[WorkItem]
Plan = list[list[MicroBatch]]
"""A step's plan: the micro-batches of each data-parallel rank."""


def num_passes(micro_batch: MicroBatch) -> int:
    return max((len(item.leaves_per_pass) for item in micro_batch), default=0) or 1


def plan_micro_batches(
    shapes: Sequence[GroupShape],
    workers: int,
    budget: int,
    *,
    paired: bool = False,
    packed: bool = True,
    prefix_len: int = 0,
) -> Plan:
    """Plans each worker's micro-batches. Each trajectory, or if `paired` each sibling pair, is in exactly one item.

    A forward pass goes over the token budget only if it is a single root-to-leaf sequence. All prompts begin with the
    same `prefix_len` tokens, which a packed pass holds once. Unless `packed`, sequences share no tokens, and each
    item is a micro-batch of its own.
    """
    if not packed:
        prefix_len = 0
    budget -= prefix_len
    sizer = _Sizer(packed)
    shapes = [GroupShape(shape.prompt_len - prefix_len, shape.trajectories) for shape in shapes]
    fair_share = sum(sizer.size(shape, range(len(shape.trajectories))) for shape in shapes) // workers
    items = []
    for index, shape in enumerate(shapes):
        limit = budget if packed else 0
        if workers > 1 and not paired:
            # Small items balance the workers, but each repeats the prompt.
            limit = min(limit, max(fair_share // 8, 4 * shape.prompt_len))
        split_group = _pairs if paired else _sibling_runs
        for siblings in split_group(shape, limit, sizer):
            items.append(sizer.item(index, shape, siblings, budget))
    return [_fill(own, budget if packed else 0) for own in _balance(items, workers)]


class _Sizer(NamedTuple):
    packed: bool

    def added_by(self, leaf: Leaf, prompt_len: int) -> int:
        """Returns how many tokens a prefix tree's branch adds to a forward pass that holds the branch before it."""
        if self.packed:
            return leaf.length - leaf.shared
        return prompt_len + leaf.length

    def size(self, shape: GroupShape, siblings: Sequence[int]) -> int:
        leaves = (leaf for sibling in siblings for leaf in shape.trajectories[sibling])
        own = sum(self.added_by(leaf, shape.prompt_len) for leaf in leaves)
        return shape.prompt_len + own if self.packed else own

    def item(self, index: int, shape: GroupShape, siblings: tuple[int, ...], budget: int) -> WorkItem:
        """Plans the forward passes for some of a group's trajectories. A tree over the token budget takes several."""
        size = self.size(shape, siblings)
        if size <= budget:
            return WorkItem(index, siblings, size)
        counts: list[int] = []
        sizes: list[int] = []
        for sibling in siblings:
            for leaf in shape.trajectories[sibling]:
                added = self.added_by(leaf, shape.prompt_len)
                if sizes and sizes[-1] + added <= budget:
                    counts[-1] += 1
                    sizes[-1] += added
                else:
                    counts.append(1)
                    sizes.append(shape.prompt_len + leaf.length)
        return WorkItem(index, siblings, sum(sizes), tuple(counts) if len(counts) > 1 else ())


def _sibling_runs(shape: GroupShape, limit: int, sizer: _Sizer) -> Iterator[tuple[int, ...]]:
    run: list[int] = []
    size = shape.prompt_len
    for sibling in range(len(shape.trajectories)):
        added = sizer.size(shape, [sibling]) - shape.prompt_len
        if run and size + added > limit:
            yield tuple(run)
            run = []
            size = shape.prompt_len
        run.append(sibling)
        size += added
    if run:
        yield tuple(run)


def _pairs(shape: GroupShape, limit: int, sizer: _Sizer) -> Iterator[tuple[int, ...]]:
    everyone = tuple(range(len(shape.trajectories)))
    if len(everyone) > 1 and sizer.size(shape, everyone) <= limit:
        yield everyone
    else:
        yield from combinations(everyone, 2)


def _balance(items: list[WorkItem], workers: int) -> list[list[WorkItem]]:
    """Balances trajectories' work items across workers: largest first, each to the worker with the fewest tokens."""
    assigned: list[list[WorkItem]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for item in sorted(items, key=lambda item: -item.num_tokens):
        load, worker = loads[0]
        assigned[worker].append(item)
        heapq.heapreplace(loads, (load + item.num_tokens, worker))
    return assigned


def _fill(items: list[WorkItem], budget: int) -> list[MicroBatch]:
    """Packs work items into micro-batches: each into the emptiest, or into a new one if over the token budget."""
    micro_batches: list[MicroBatch] = []
    loads: list[tuple[int, int]] = []
    for item in items:
        if loads and loads[0][0] + item.num_tokens <= budget:
            load, index = loads[0]
            micro_batches[index].append(item)
            heapq.heapreplace(loads, (load + item.num_tokens, index))
        else:
            heapq.heappush(loads, (item.num_tokens, len(micro_batches)))
            micro_batches.append([item])
    return micro_batches
