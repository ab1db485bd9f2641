"""Hands out the slots for the states of recurrent layers, and remembers after which cached token each was taken."""

from collections import OrderedDict
from collections.abc import Container

import numpy as np

from surefoot.ops.recurrence import EMPTY_STATE


class StateSlots:
    """Allocates slots for recurrent states: one per decoding sequence, and the rest for snapshots in LRU order.

    A snapshot is known by the cache slot of the last token that went into it, so it is shared as that token is.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.high_water = EMPTY_STATE
        self._freed: list[int] = []
        self._snapshots: OrderedDict[int, int] = OrderedDict()

    def allocate(self) -> int:
        if self._freed:
            return self._freed.pop()
        if self.high_water < self.capacity:
            self.high_water += 1
            return self.high_water
        return self._snapshots.popitem(last=False)[1]

    def free(self, slot: int) -> None:
        self._freed.append(slot)

    def remember(self, token_slot: int, slot: int) -> None:
        if token_slot in self._snapshots:
            self.free(self._snapshots.pop(token_slot))
        self._snapshots[token_slot] = slot

    def forget(self, token_slots: np.ndarray) -> None:
        """Drops the snapshots taken at cache slots that are about to hold other tokens."""
        for token_slot in token_slots.tolist():
            if token_slot in self._snapshots:
                self.free(self._snapshots.pop(token_slot))

    def after(self, token_slot: int) -> int:
        self._snapshots.move_to_end(token_slot)
        return self._snapshots[token_slot]

    def known_length(self, token_slots: np.ndarray, in_this_pass: Container[int]) -> int:
        """Returns the length of the longest prefix whose state is in a snapshot or is computed in this pass."""
        slots = token_slots.tolist()
        for length in range(len(slots), 0, -1):
            if slots[length - 1] in in_this_pass or slots[length - 1] in self._snapshots:
                return length
        return 0
