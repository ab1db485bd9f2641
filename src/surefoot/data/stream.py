"""The order in which rows are trained on. Its whole state is one number."""

import math
from collections.abc import Sequence

import numpy as np

from surefoot.groups import Group


class Stream:
    def __init__(self, sets: Sequence[tuple[Sequence[Group], float]], size: int, seed: int, shuffle: bool) -> None:
        """Orders training rows from `sets` of (groups, weight). An epoch passes over each set `weight` times."""
        self.sets: list[Sequence[Group]] = []
        self.counts: list[int] = []
        """How many groups each set gives to an epoch."""
        for groups, weight in sets:
            self.sets.append(groups)
            self.counts.append(max(1, round(len(groups) * weight)))
        self.size = size
        self.seed = seed
        self.shuffle = shuffle
        self.position = 0
        self._epoch = -1
        self._epoch_rows = np.empty((0, 2), int)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(sum(self.counts) / self.size)

    def next_batch(self) -> dict[int, Group]:
        """Returns the next batch of groups, keyed by position in the data order. An epoch's last may be short."""
        left_in_epoch = sum(self.counts) - self.position % sum(self.counts)
        positions = range(self.position, self.position + min(self.size, left_in_epoch))
        batch = {position: self.at(position) for position in positions}
        self.position += len(batch)
        return batch

    def at(self, position: int) -> Group:
        """Returns the group at a position in the data order."""
        epoch, place = divmod(position, sum(self.counts))
        if self._epoch != epoch:
            self._epoch_rows = self._order(epoch)
            self._epoch = epoch
        number, index = self._epoch_rows[place].tolist()
        return self.sets[number][index]

    def _order(self, epoch: int) -> np.ndarray:
        """Returns an epoch's rows in training order, as [rows, 2]: the data set's index, and the row's index in it."""
        parts = []
        for number, (groups, count) in enumerate(zip(self.sets, self.counts, strict=True)):
            cycle = self._permutation(len(groups), 0)
            places = cycle[np.arange(epoch * count, (epoch + 1) * count) % len(groups)]
            parts.append(np.stack([np.full(count, number), places], 1))
        rows = np.concatenate(parts)
        return rows[self._permutation(len(rows), epoch + 1)]

    def _permutation(self, count: int, number: int) -> np.ndarray:
        if not self.shuffle:
            return np.arange(count)
        # RandomState's sequence is frozen across numpy versions, which a resumed run relies on.
        return np.random.RandomState([self.seed % 2**32, number]).permutation(count)
