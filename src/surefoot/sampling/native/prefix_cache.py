"""Hands out the cache's slots, and remembers whose keys and values they hold, in a radix tree of token runs."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from surefoot.groups import common_prefix_len
from surefoot.ops.paged.cache import SPARE_SLOT


@dataclass(eq=False, slots=True)
class Node:
    """A node of the radix tree: a run of tokens that follows its parent's."""

    tokens: np.ndarray
    slots: np.ndarray
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)
    """The child nodes, by their first token."""
    users: int = 0
    """How many running sequences pass through the node."""

    def path(self) -> Iterator["Node"]:
        """Yields this node and its ancestors, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def prefix_slots(self) -> np.ndarray:
        """Returns the slots of all tokens from the root to the end of this node."""
        runs = [node.slots for node in self.path()]
        return np.concatenate([self.slots[:0], *reversed(runs)])


class PrefixCache:
    """A radix tree of cached prefixes. Unused ones stay until their slots are needed, and are evicted in LRU order."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.root = Node(np.empty(0, np.int64), np.empty(0, np.int64))
        self.high_water = SPARE_SLOT
        """The highest slot that has been handed out."""
        self._freed: list[int] = []
        self._unused: OrderedDict[Node, None] = OrderedDict()
        """Evictable nodes, oldest first. A node is used whenever a child is, so it comes after its children."""
        self._num_unused_slots = 0

    @property
    def _num_free(self) -> int:
        return len(self._freed) + self.capacity - self.high_water

    @property
    def available(self) -> int:
        return self._num_free + self._num_unused_slots

    def allocate(self, count: int) -> np.ndarray:
        """Returns `count` slots, evicting unused prefixes if need be. `count` must not exceed `available`."""
        while self._num_free < count:
            self._evict(count - self._num_free)
        left = max(0, len(self._freed) - count)
        slots = self._freed[left:]
        del self._freed[left:]
        fresh = range(self.high_water + 1, self.high_water + 1 + count - len(slots))
        self.high_water += len(fresh)
        return np.array([*slots, *fresh], np.int64)

    def free(self, slots: np.ndarray) -> None:
        self._freed += slots.tolist()

    def acquire(self, tokens: np.ndarray) -> Node:
        """Pins the longest cached prefix of `tokens` until it is released, and returns its last node."""
        node = self.root
        matched = 0
        while matched < len(tokens) and int(tokens[matched]) in node.children:
            child = node.children[int(tokens[matched])]
            length = common_prefix_len(child.tokens, tokens[matched:])
            matched += length
            if child.users == 0:
                self._num_unused_slots -= length
            if length < len(child.tokens):
                child = _split(node, child, length)
            self._unused.pop(child, None)
            child.users += 1
            node = child
        return node

    def extend(self, node: Node, tokens: np.ndarray, slots: np.ndarray) -> Node:
        """Adds tokens that are not yet cached under an acquired node. Release the result in its place."""
        if not len(tokens):
            return node
        child = Node(tokens, slots, node, users=1)
        node.children[int(tokens[0])] = child
        return child

    def release(self, last: Node) -> None:
        for node in last.path():
            node.users -= 1
            if node.users == 0:
                self._unused[node] = None
                self._num_unused_slots += len(node.slots)

    def _evict(self, wanted: int) -> None:
        """Frees up to `wanted` slots from the end of the least recently used leaf."""
        leaf = next(iter(self._unused))
        kept = max(0, len(leaf.slots) - wanted)
        self.free(leaf.slots[kept:])
        self._num_unused_slots -= len(leaf.slots) - kept
        if kept == 0:
            assert leaf.parent
            del leaf.parent.children[int(leaf.tokens[0])]
            del self._unused[leaf]
        leaf.tokens = leaf.tokens[:kept]
        leaf.slots = leaf.slots[:kept]


def _split(parent: Node, node: Node, length: int) -> Node:
    """Moves the node's first tokens into a new one above it, and returns that."""
    upper = Node(node.tokens[:length], node.slots[:length], parent, {int(node.tokens[length]): node}, node.users)
    parent.children[int(node.tokens[0])] = upper
    node.tokens = node.tokens[length:]
    node.slots = node.slots[length:]
    node.parent = upper
    return upper
