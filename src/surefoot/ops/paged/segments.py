"""Divides a pass's attention into segments, so that keys which several sequences share are read once for all."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from surefoot.groups import common_prefix_len

MIN_SHARED_KEYS = 32
"""The shortest shared prefix that gets its own segment. A shorter one saves less than a segment costs."""


class Span(NamedTuple):
    """One sequence's part of a forward pass."""

    queries: range
    """The indices of the sequence's tokens in the pass."""
    slots: np.ndarray
    """The cache slot of each position of the sequence, up to its last query."""


class Segment(NamedTuple):
    """Consecutive keys, with queries whose sequences all contain them. Positions decide which keys a query sees."""

    queries: Sequence[int]
    slots: np.ndarray
    start: int
    """The position of the segment's first key."""


def plan_segments(spans: Sequence[Span], max_queries: int) -> list[Segment]:
    """Splits attention into segments of shared keys, so that each query meets each of its keys in exactly one."""
    segments = []
    short_spans = []
    for span in spans:
        if len(span.queries) < max_queries:
            short_spans.append(span)
            continue
        # A long span fills segments by itself, so it gains nothing from sharing.
        for first in range(0, len(span.queries), max_queries):
            later_queries = max(0, len(span.queries) - first - max_queries)
            slots = span.slots[: len(span.slots) - later_queries]
            segments.append(Segment(span.queries[first : first + max_queries], slots, 0))
    for queries, slots, start in _tree_segments(short_spans):
        for first in range(0, len(queries), max_queries):
            segments.append(Segment(queries[first : first + max_queries], slots, start))
    return segments


def _tree_segments(spans: list[Span]) -> Iterator[Segment]:
    """Yields one segment for each edge of the prefix tree that the spans' slots form."""
    spans = sorted(spans, key=lambda span: span.slots.tobytes())
    shared = np.array([common_prefix_len(left.slots, right.slots) for left, right in pairwise(spans)])
    subtrees = []  # The spans from `first` up to `stop`, whose keys before `start` are already in segments.
    if spans:
        subtrees.append((0, len(spans), 0))
    while subtrees:
        first, stop, start = subtrees.pop()
        span = spans[first]
        if stop - first == 1:
            if start < len(span.slots):
                yield Segment(span.queries, span.slots[start:], start)
            continue
        neighbours = shared[first : stop - 1]
        depth = int(neighbours.min())
        if depth - start >= MIN_SHARED_KEYS:
            queries = [query for reader in spans[first:stop] for query in reader.queries]
            yield Segment(queries, span.slots[start:depth], start)
            start = depth
        forks = (first + 1 + np.flatnonzero(neighbours == depth)).tolist()
        for left, right in pairwise([first, *forks, stop]):
            subtrees.append((left, right, start))
