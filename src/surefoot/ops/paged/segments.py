"""Divides a pass's attention into segments, so that keys which several sequences share are read once for all."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from surefoot.groups import common_prefix_len

MIN_SHARED_KEYS = 32
"""A shorter run saves less than one more segment costs, and is left to the segments below it."""


class Span(NamedTuple):
    """One sequence's part of a pass."""

    queries: range
    """Its tokens' places in the pass."""
    slots: np.ndarray
    """Where the key of each of its positions lies, up to that of its last query."""


class Segment(NamedTuple):
    """Consecutive keys, with queries that all have them in their own sequence. Positions say which they see."""

    queries: Sequence[int]
    slots: np.ndarray
    start: int
    """The position of its first key."""


def plan_segments(spans: Sequence[Span], max_queries: int) -> list[Segment]:
    """Each query meets each key of its sequence in exactly one segment."""
    segments = []
    short_spans = []
    for span in spans:
        if len(span.queries) < max_queries:
            short_spans.append(span)
            continue
        # It fills segments by itself, so it gains nothing from sharing.
        for first in range(0, len(span.queries), max_queries):
            later_queries = max(0, len(span.queries) - first - max_queries)
            slots = span.slots[: len(span.slots) - later_queries]
            segments.append(Segment(span.queries[first : first + max_queries], slots, 0))
    for queries, slots, start in _tree_segments(short_spans):
        for first in range(0, len(queries), max_queries):
            segments.append(Segment(queries[first : first + max_queries], slots, start))
    return segments


def _tree_segments(spans: list[Span]) -> Iterator[Segment]:
    """One segment for each edge of the tree that the spans' slots form."""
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
